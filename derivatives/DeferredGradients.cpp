#include <ATen/Functions.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/native/RNNScanBackward.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/BuiltInGraphs.h>
#include <torch/csrc/autograd/GradientFactors.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include <limits>
#include <map>
#include <unordered_map>

// NOTE [ Deferred gradients ]
// The gradient of a weight in one matrix product is left^T right, for two factors that are often
// far smaller than it: under vmap, each sample has a product of the weight's size. Likewise the
// gradient of x[t] is one slice, in a tensor of zeros. A loop over time would form such a gradient
// in each step, and add it to the sum.
//
// So for one backward pass inside a transform, hooks on those nodes set the factors aside. They cut
// the node's edge to the operand while the node runs, which tells its formula to skip that
// gradient. Then either
//
//   - the last node that uses the operand returns one product of all the factors, or
//   - the factors of a weight are handed to clipped_grad, which never needs the product.
//
// The graph is as before once the pass is over. A gradient bypasses only views that have no hook
// and are no input of the pass, so users and other transforms see ordinary tensors alone.

namespace torch::autograd::deferred {
namespace {

using at::Tensor;
using at::native::rnn::WeightFactors;

// With fewer uses of an operand smaller than this, joining the factors costs more than it saves.
constexpr size_t kFewUses = 4;
constexpr int64_t kSmall = 4096;

// Whether cat and mm can be trusted to take it: it is strided, and no subclass is in its wrappers.
bool is_ordinary(const Tensor& tensor) {
  if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor)) {
    return is_ordinary(wrapper->value());
  }
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) {
    return is_ordinary(batched->value());
  }
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor._is_zerotensor() &&
      !tensor.key_set().has(c10::DispatchKey::Python);
}

// The uses of one operand whose gradients can be formed together.
struct Sum {
  OperandView view;
  std::vector<Use> uses;
  // If the factors are handed out: the place of the view's base among the inputs.
  std::optional<int64_t> weight;
  std::vector<Factors> terms;
  size_t finished = 0;
  int64_t waiting_numel = 0;
};

// A use, and its edge while that is cut.
struct Tap {
  const Use* use;
  Sum* sum;
  Edge cut;
};

// What clipped_grad gets for each use: see Term in torch/_functorch/autograd/deferred_gradients.py.
using Handed =
    std::tuple<std::vector<std::vector<int64_t>>, std::vector<Tensor>, std::vector<Tensor>>;

class Pass {
 public:
  Pass(at::TensorList outputs, at::TensorList inputs, bool hands_out)
      : outputs_(outputs.vec()), hands_out_(hands_out) {
    for (const auto i : c10::irange(inputs.size())) {
      if (inputs[i].requires_grad()) {
        inputs_.emplace(impl::gradient_edge(inputs[i]).function.get(), i);
      }
    }
    uint64_t lowest = inputs_.empty() ? 0 : std::numeric_limits<uint64_t>::max();
    for (const auto& [input, place] : inputs_) {
      lowest = std::min(lowest, input->topological_nr());
    }
    const auto nodes = nodes_behind(outputs, lowest);
    for (Node* node : nodes) {
      for (const Use& use :
           node->post_hooks().empty() ? uses_in(*node) : decltype(uses_in(*node))()) {
        add(use);
      }
    }
    for (auto& [key, sum] : sums_) {
      if (sum.weight || sum.uses.size() >= (sum.view.numel() < kSmall ? kFewUses : 2)) {
        for (const Use& use : sum.uses) {
          taps_[use.node].push_back({&use, &sum, {}});
        }
      }
    }
    if (has_taps()) {
      copies_ = !std::all_of(nodes.begin(), nodes.end(), [](Node* n) { return is_built_in(*n); });
      add_hooks();
    }
  }

  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

  // After an error, a node's edge may still be cut.
  ~Pass() {
    if (!has_taps()) {
      return;
    }
    WeightFactors::collect_into(nullptr);
    for (auto& [node, taps] : taps_) {
      mend_edges(taps);
      remove_own(node->pre_hooks());
      remove_own(node->post_hooks());
    }
    for (const auto& output : outputs_) {
      if (output.grad_fn()) {
        remove_own(output.grad_fn()->tensor_pre_hooks());
      }
    }
  }

  bool has_taps() const {
    return !taps_.empty();
  }

  Handed handed_out() const {
    Handed result;
    auto& [places, lefts, rights] = result;
    for (const auto& [key, sum] : sums_) {
      for (const auto& term : sum.weight ? sum.terms : std::vector<Factors>()) {
        places.push_back({*sum.weight, sum.view.offset});
        places.back().insert(places.back().end(), sum.view.sizes.begin(), sum.view.sizes.end());
        places.back().insert(places.back().end(), sum.view.strides.begin(), sum.view.strides.end());
        lefts.push_back(term.left);
        rights.push_back(term.right);
      }
    }
    return result;
  }

 private:
  // A hook of this pass. A pass that a user's hook starts over the same nodes is left alone.
  struct Hook : FunctionPreHook, FunctionPostHook {
    Hook(Pass& pass, std::vector<Tap>* taps) : pass(pass), taps(taps) {}

    variable_list operator()(const variable_list& cotangents) override {
      if (!taps) {
        pass.task_ = pass.task_.value_or(get_current_graph_task_id());
      } else if (pass.task_ == get_current_graph_task_id()) {
        pass.before_node(*taps, cotangents);
      }
      return cotangents;
    }

    variable_list operator()(const variable_list& gradients, const variable_list&) override {
      return pass.task_ == get_current_graph_task_id() ? pass.after_node(*taps, gradients)
                                                       : gradients;
    }

    Pass& pass;
    // Null for the first hook on an output, which learns the number of the engine's task.
    std::vector<Tap>* taps;
  };

  void add_hooks() {
    for (auto& [node, taps] : taps_) {
      node->add_pre_hook(std::make_unique<Hook>(*this, &taps));
      node->add_post_hook(std::make_unique<Hook>(*this, &taps));
    }
    for (const auto& output : outputs_) {
      if (output.grad_fn()) {
        auto& hooks = output.grad_fn()->tensor_pre_hooks();
        hooks.insert(hooks.begin(), std::make_unique<Hook>(*this, nullptr));
      }
    }
  }

  template <typename Hooks>
  void remove_own(Hooks& hooks) const {
    const auto is_own = [&](const auto& hook) {
      const auto* found = dynamic_cast<const Hook*>(hook.get());
      return found && &found->pass == this;
    };
    hooks.erase(std::remove_if(hooks.begin(), hooks.end(), is_own), hooks.end());
  }

  void add(const Use& use) {
    const auto is_watched = [&](Node& node) { return has_hooks(node) || inputs_.count(&node); };
    const Edge& edge = use.node->next_edge(use.edge);
    const auto view = view_behind(edge, is_watched);
    if (!view || use.numel >= view->numel() || use.numel == 0) {
      return;
    }
    const auto dim = use.form == Form::Slice ? range_taken_by(*use.node)->dim : 0;
    const auto matrices = as_matrices_of_a_weight(use, *view, dim);
    // Each term is cast from float16 by itself, and their sum might overflow it.
    if (!matrices && (view->narrowest == at::kHalf || use.is_only_for_clipping)) {
      return;
    }
    const auto stream = use.node->stream();
    Sum& sum = sums_[{
        matrices.value_or(*view), matrices.has_value(), use.form, dim, use.matrices,
        stream ? stream->id() : 0}];
    sum.view = matrices.value_or(*view);
    sum.weight = matrices ? std::optional(inputs_.at(view->base)) : std::nullopt;
    sum.uses.push_back(use);
  }

  // If the use's factors are to be handed out, returns the operand's view as [G, m, n].
  std::optional<OperandView>
  as_matrices_of_a_weight(const Use& use, const OperandView& view, int64_t dim) const {
    if (!hands_out_ || !inputs_.count(view.base) || has_hooks(const_cast<Node&>(*view.base))) {
      return std::nullopt;
    }
    if (use.form != Form::Slice) {
      return view.reshaped(use.matrices);
    }
    // A slice along the first dimension that counts is a run of rows.
    const at::IntArrayRef sizes = view.sizes;
    const auto width = c10::multiply_integers(sizes.slice(dim + 1));
    const bool is_rows = sizes[dim] * width == view.numel() && width > 1;
    return is_rows ? view.reshaped({1, sizes[dim], width}) : std::nullopt;
  }

  void before_node(std::vector<Tap>& taps, const variable_list& cotangents) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto is_usable = [](const Tensor& t) { return !t.defined() || is_ordinary(t); };
    if (!std::all_of(cotangents.begin(), cotangents.end(), is_usable)) {
      return;
    }
    scan_ = {};
    for (Tap& tap : taps) {
      Node& node = *tap.use->node;
      if (!node.task_should_compute_output(tap.use->edge)) {
        continue;
      }
      if (is_recurrent(node)) {
        // With all of its edges cut, the node would not call the formula that makes the factors.
        scan_.wanted[tap.use->edge] = true;
        WeightFactors::collect_into(&scan_);
        continue;
      }
      // A custom Function or a hook may get the same cotangent later, and write into it.
      const Tensor& g = cotangents[0];
      const auto factors = g.defined() ? factors_of(*tap.use, copies_ ? g.clone() : g) : Factors();
      if (!factors.right.defined() || !is_ordinary(factors.right) || !is_usable(factors.left)) {
        continue;
      }
      set_aside(tap, factors);
      // set_next_edge would refuse a node that is in a graph.
      tap.cut = std::exchange(node.next_edges()[tap.use->edge], Edge());
    }
  }

  static void set_aside(const Tap& tap, Factors factors) {
    if (tap.sum->weight && tap.use->form == Form::Slice) {
      const auto [dim, start, length] = factors.range;
      factors.left = at::arange(start, start + length, factors.right.options().dtype(at::kLong));
      factors.right = factors.right.reshape({1, length, -1});
    }
    tap.sum->terms.push_back(std::move(factors));
    tap.sum->waiting_numel += tap.use->numel;
  }

  static void mend_edges(std::vector<Tap>& taps) {
    for (Tap& tap : taps) {
      if (tap.cut.is_valid()) {
        tap.use->node->next_edges()[tap.use->edge] = std::exchange(tap.cut, Edge());
      }
    }
  }

  variable_list after_node(std::vector<Tap>& taps, variable_list gradients) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    WeightFactors::collect_into(nullptr);
    mend_edges(taps);
    const auto scan = std::exchange(scan_, {});
    for (const Tap& tap : taps) {
      if (const auto& [left, right] = scan.found[tap.use->edge]; left.defined()) {
        set_aside(tap, {left, right});
      }
      Sum& sum = *tap.sum;
      // Factors that have outgrown their product are multiplied early, which bounds the memory.
      const bool is_due =
          ++sum.finished == sum.uses.size() || sum.waiting_numel >= 2 * sum.view.numel();
      if (is_due && !sum.weight && !sum.terms.empty()) {
        sum.waiting_numel = 0;
        const Tensor total = written_out(*tap.use, sum.view.sizes, std::exchange(sum.terms, {}));
        Tensor& own = gradients[tap.use->edge];
        own = own.defined() ? own + total : total;
      }
    }
    return gradients;
  }

  // They keep the nodes alive.
  std::vector<Tensor> outputs_;
  bool hands_out_, copies_ = false;
  std::unordered_map<const Node*, int64_t> inputs_;
  std::map<std::tuple<OperandView, bool, Form, int64_t, at::DimVector, c10::StreamId>, Sum> sums_;
  std::unordered_map<Node*, std::vector<Tap>> taps_;
  std::optional<int> task_;
  WeightFactors scan_;
};

thread_local std::unique_ptr<Pass> running;

// Prepares the backward pass that this thread runs next. If it returns true, the caller must call
// end_deferring afterwards. A compiler's tensors are not ordinary; it has a pass of its own.
bool begin_deferring(at::TensorList outputs, at::TensorList inputs, bool hands_out) {
  const auto is_inside = [](const Tensor& t) {
    return at::functorch::maybeGetTensorWrapper(t) && is_ordinary(t);
  };
  if (running || get_current_graph_task_id() != -1 ||
      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY) ||
      !std::all_of(outputs.begin(), outputs.end(), is_inside) ||
      !std::all_of(inputs.begin(), inputs.end(), is_inside)) {
    return false;
  }
  auto pass = std::make_unique<Pass>(outputs, inputs, hands_out);
  running = pass->has_taps() ? std::move(pass) : nullptr;
  return running != nullptr;
}

Handed end_deferring() {
  const auto pass = std::move(running);
  return pass ? pass->handed_out() : Handed();
}

} // namespace

// Python calls these kernels by their key, so that no transform and no mode sees the calls.
TORCH_LIBRARY_FRAGMENT(_vmap, m) {
  m.def(
      "begin_deferring(Tensor[] outputs, Tensor[] inputs, bool hands_out) -> bool",
      torch::dispatch(c10::DispatchKey::CPU, begin_deferring));
  m.def(
      "end_deferring() -> (int[][], Tensor[], Tensor[])",
      torch::dispatch(c10::DispatchKey::CPU, end_deferring));
}

} // namespace torch::autograd::deferred
