// Shows the forward Laplacian what a write into a view has done, which Python cannot see.
//
// Such a write leaves a CopySlices in the autograd graph. That node holds the place of the view in
// its base, and the node of the in-place operator, whose edges lead to the view's earlier value.

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/BuiltInGraphs.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/library.h>

#include <unordered_set>
#include <vector>

namespace torch::autograd {
namespace {

// Returns a tensor without memory, which has that geometry and that grad_fn.
at::Tensor described(const at::TensorGeometry& geometry, const Edge& edge) {
  const at::Tensor result = at::detail::empty_meta({0}, at::kFloat);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(
      geometry.sym_sizes(), geometry.sym_strides(), geometry.sym_storage_offset());
  impl::set_gradient_edge(result, edge);
  return result;
}

// Returns the base and then the view, for each write into a view that `output` depends on.
std::vector<at::Tensor> view_writes(const at::Tensor& output) {
  std::vector<at::Tensor> found;
  std::unordered_set<const Node*> seen;
  const auto visit = [&](const Edge& edge) {
    const auto* write = dynamic_cast<const CopySlices*>(edge.function.get());
    if (write && write->fn && seen.insert(write).second) {
      found.push_back(described(write->base, edge));
      found.push_back(described(write->view, Edge(write->fn, 0)));
    }
  };
  visit(Edge(output.grad_fn(), 0));
  for (const auto* node : nodes_behind(output)) {
    for (const auto& edge : node->next_edges()) {
      visit(edge);
    }
  }
  return found;
}

} // namespace

TORCH_LIBRARY_FRAGMENT(_vmap, m) {
  m.def("view_writes(Tensor output) -> Tensor[]");
  // At this key the kernel gets the wrapper of the innermost transform, and so that level's graph.
  m.impl(
      "view_writes",
      torch::dispatch(c10::DispatchKey::FuncTorchDynamicLayerFrontMode, view_writes));
}

} // namespace torch::autograd
