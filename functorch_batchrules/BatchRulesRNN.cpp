#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/native/RNNLayers.h>

// Recurrent layers and cells under any transform. See NOTE [ Front-mode overrides ].

namespace at::functorch {
namespace {

using namespace at::native::rnn;

// Calls the operator outside of all transforms, on zeros of the logical shapes, so that bad
// arguments raise what they raise in eager. `options` overrides those of the floating point ones.
void raise_as_eager(const c10::OperatorHandle& op, torch::jit::Stack stack, TensorOptions options) {
  const c10::impl::ExcludeDispatchKeyGuard outside(DispatchKeySet(
      {DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode}));
  const auto stand_in = [&](const Tensor& t) {
    const bool inexact = t.is_floating_point() || t.is_complex();
    return at::zeros_symint(t.sym_sizes(), inexact ? t.options().merge_in(options) : t.options());
  };
  for (auto& argument : stack) {
    if (argument.isTensorList()) {
      argument = c10::fmap(argument.toTensorVector(), stand_in);
    } else if (argument.isTensor() && argument.toTensor().defined()) {
      argument = stand_in(argument.toTensor());
    }
  }
  op.callBoxed(&stack);
}

// The arguments of one call, taken off the stack.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : op_(op),
        stack_(stack),
        arguments_(torch::jit::pop(*stack, op.schema().arguments().size())) {}

  bool has(const char* name) const {
    return op_.schema().argumentIndexWithName(name).has_value();
  }
  const IValue& operator[](const char* name) const {
    return arguments_[op_.schema().argumentIndexWithName(name).value()];
  }
  Tensor tensor(const char* name) const {
    return or_undefined((*this)[name].toOptional<Tensor>());
  }

  LayerData with_states(Tensor sequence) const {
    if (!(*this)["hx"].isTensorList()) {
      return {std::move(sequence), tensor("hx"), {}};
    }
    const auto states = (*this)["hx"].toTensorVector();
    TORCH_CHECK(
        states.size() == 2, has("params") ? "lstm" : "lstm_cell", " expects two hidden states");
    return {std::move(sequence), states[0], states[1]};
  }

  // Eager's composites also take a few arguments that the scans do not: sparse or integer tensors,
  // biases that broadcast, and no hidden units. Its fused backends are not trusted with those.
  bool is_left_to_the_composite(Mode mode) const {
    const auto tensors = tensors_among(arguments_);
    const auto any = [&](auto test) { return std::any_of(tensors.begin(), tensors.end(), test); };
    if (has("batch_sizes") || tensors.size() < 2 ||
        any([](const Tensor& t) { return !t.is_cpu(); }) ||
        (mode == Mode::Lstm && has("params") && tensors[0].scalar_type() != kDouble)) {
      return false;
    }
    const auto width = [&](const Tensor& t) { return t.dim() > 0 ? t.sym_size(-1) : 1; };
    const auto hidden = width(tensors[1]);
    return hidden == 0 || any([&](const Tensor& t) {
             return t.layout() != kStrided ||
                 isIntegralType(t.scalar_type(), /*includeBool=*/true) ||
                 (t.dim() <= 1 && width(t) == 1 && hidden != 1);
           });
  }

  void run_composite() const {
    stack_->insert(stack_->end(), arguments_.begin(), arguments_.end());
    functorch::run_composite(op_, stack_);
  }

  void check(const Layers& layers, const LayerData& x) const {
    // Eager trusts batch_sizes, and oneDNN and cuDNN trust shapes: neither is tried with bad ones.
    const auto explain = [&](const auto& check, TensorOptions options) {
      try {
        check();
      } catch (const c10::Error&) {
        if (layers.batch_sizes.empty()) {
          raise_as_eager(op_, arguments_, options);
        }
        throw;
      }
    };
    explain([&] { layers.check_shapes(x); }, TensorOptions(kCPU).dtype(kDouble));
    explain([&] { layers.check_types(x); }, TensorOptions());
  }

  void push(std::initializer_list<Tensor> results) const {
    for (const auto& result : results) {
      if (result.defined()) {
        stack_->emplace_back(result);
      }
    }
  }

 private:
  const c10::OperatorHandle& op_;
  torch::jit::Stack* stack_;
  torch::jit::Stack arguments_;
};

Mode mode_of(const c10::OperatorHandle& op) {
  const auto is = [&](const char* family) { return op.schema().name().rfind(family, 0) == 0; };
  if (is("aten::rnn_")) {
    return is("aten::rnn_relu") ? Mode::Relu : Mode::Tanh;
  }
  return is("aten::gru") ? Mode::Gru : Mode::Lstm;
}

} // namespace

void front_mode::recurrent_layers(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  if (call.is_left_to_the_composite(mode_of(op))) {
    call.run_composite();
    return;
  }
  const bool packed = call.has("batch_sizes");
  const auto by_time = [&](const Tensor& t) {
    return !packed && call["batch_first"].toBool() ? t.transpose(0, 1) : t;
  };
  const LayerData x = call.with_states(by_time(call.tensor(packed ? "data" : "input")));
  const Layers layers{
      mode_of(op),
      unpack_parameters(
          call["params"].toTensorVector(), call["has_biases"].toBool(), has_projection(x)),
      call["num_layers"].toInt(),
      directions(call["bidirectional"].toBool()),
      call["train"].toBool() ? call["dropout"].toDouble() : 0,
      packed ? read_batch_sizes(call.tensor("batch_sizes")) : std::vector<int64_t>()};
  call.check(layers, x);
  const LayerData y = layers.forward(x);
  call.push({by_time(y.sequence), y.h, y.c});
}

// A cell is one layer over one step.
void front_mode::recurrent_cell(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  if (call.is_left_to_the_composite(mode_of(op))) {
    call.run_composite();
    return;
  }
  const LayerData x = one_step(call.with_states(call.tensor("input")));
  const Layers layers{
      mode_of(op),
      {{call.tensor("w_ih"), call.tensor("w_hh"), call.tensor("b_ih"), call.tensor("b_hh"), {}}}};
  call.check(layers, x);
  const LayerData y = layers.forward(x, /*is_cell=*/true);
  call.push({y.h.squeeze(0), y.c.defined() ? y.c.squeeze(0) : y.c});
}

} // namespace at::functorch
