// Tells torch.func.grad whether a backward pass will run only PyTorch's own formulas.
//
// Those read nothing but what the forward pass has saved. A hook or a custom Function can read any
// tensor, so its result may need a history even where the forward result has none.

#include <torch/csrc/autograd/BuiltInGraphs.h>

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <string_view>
#include <typeinfo>
#include <vector>

namespace torch::autograd {

bool has_hooks(Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() ||
      !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty();
}

// The nodes that derivatives.yaml generates have no base class of their own, only a namespace.
// An unknown way of mangling names makes this false, which costs time and nothing else.
bool is_generated(const Node& node) {
  constexpr std::string_view kNamespace = "N5torch8autograd9generated";
  return std::string_view(typeid(node).name()).substr(0, kNamespace.size()) == kNamespace;
}

bool is_built_in(Node& node) {
  if (has_hooks(node)) {
    return false;
  }
  if (is_generated(node) || typeid(node) == typeid(AccumulateGrad) ||
      typeid(node) == typeid(CopyBackwards)) {
    return true;
  }
  // A write into a view keeps its operator's node inside a CopySlices.
  const auto* write = dynamic_cast<const CopySlices*>(&node);
  return write && write->fn && is_built_in(*write->fn);
}

std::vector<Node*> nodes_behind(at::TensorList outputs, uint64_t lowest_number) {
  ska::flat_hash_set<const Node*> seen;
  std::vector<Node*> nodes;
  const auto add = [&](Node* node) {
    if (node && node->topological_nr() >= lowest_number && seen.insert(node).second) {
      nodes.push_back(node);
    }
  };
  for (const auto& output : outputs) {
    add(output.grad_fn().get());
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const auto& edge : nodes[i]->next_edges()) {
      add(edge.function.get());
    }
  }
  return nodes;
}

namespace {

bool has_built_in_graph(const at::Tensor& output) {
  const auto nodes = nodes_behind(output);
  const auto is_ours = [](Node* node) { return is_built_in(*node); };
  return !nodes.empty() && std::all_of(nodes.begin(), nodes.end(), is_ours);
}

bool has_hooked_graph(const at::Tensor& output) {
  const auto nodes = nodes_behind(output);
  return std::any_of(nodes.begin(), nodes.end(), [](Node* node) { return has_hooks(*node); });
}

} // namespace

TORCH_LIBRARY_FRAGMENT(_vmap, m) {
  m.def("has_built_in_graph(Tensor output) -> bool");
  // At this key the kernel gets the wrapper of the innermost transform, and so that level's graph.
  m.impl(
      "has_built_in_graph",
      torch::dispatch(c10::DispatchKey::FuncTorchDynamicLayerFrontMode, has_built_in_graph));
  m.def("has_hooked_graph(Tensor output) -> bool");
  m.impl(
      "has_hooked_graph",
      torch::dispatch(c10::DispatchKey::FuncTorchDynamicLayerFrontMode, has_hooked_graph));
}

} // namespace torch::autograd
