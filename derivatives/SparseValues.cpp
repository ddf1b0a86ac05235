#include <ATen/ATen.h>
#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/native/Differentiation.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

// The backward of sparse_coo_tensor is `grad.sparse_mask(result)._values()`. But `_values` has no
// derivative, so a second derivative in the values would be zero, with no error. Under a transform
// this kernel gives that one call its derivative.

namespace torch::autograd {
namespace {

bool is_in_backward_of_constructor() {
  const auto node = get_current_node();
  return node && node->name() == "SparseCooTensorWithDimsAndTensorsBackward0";
}

// Numbers each entry of a COO tensor by its place, in the order in which coalesce sorts them.
at::Tensor flat_places(const at::Tensor& sparse) {
  const at::Tensor indices = sparse._indices();
  at::Tensor places = indices.new_zeros_symint({indices.sym_size(1)});
  for (const auto dim : c10::irange(indices.size(0))) {
    places = places * sparse.size(dim) + indices[dim];
  }
  return places;
}

void values_with_derivative(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor masked = stack->back().toTensor();
  if (!is_in_backward_of_constructor() || !at::native::is_differentiated(masked)) {
    return at::functorch::dynamicLayerFrontFallback(op, stack);
  }
  // Only a coalesced tensor has differentiable values. Where k entries share a place, each holds
  // the whole gradient, and coalesce adds those k copies up.
  const at::Tensor merged = masked.coalesce();
  const at::Tensor rows = at::searchsorted(flat_places(merged), flat_places(masked));
  const at::Tensor sums = merged.values().index_select(0, rows);
  const at::Tensor copies = at::zeros_like(rows).index_add(0, rows, at::ones_like(rows));
  std::vector<int64_t> column(sums.dim(), 1);
  column[0] = rows.size(0);
  stack->back() = sums / copies.index_select(0, rows).view(column);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("_values", torch::CppFunction::makeFromBoxedFunction<values_with_derivative>());
}

} // namespace torch::autograd
