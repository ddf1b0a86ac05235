#include <ATen/ATen.h>
#include <ATen/functorch/BatchRulesFrontMode.h>

// A tangent must be laid out like its primal, down to the flags of a conjugate or negative view.
// Autograd copies one that is not, and sets those flags on the copy. Under a transform that sets
// them on the wrapper alone, and the next view of the dual fails an internal assert.

namespace at::functorch {
namespace {

void make_dual(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor primal = torch::jit::peek(*stack, 0, 3).toTensor();
  IValue& given = torch::jit::peek(*stack, 1, 3);
  if ((primal.is_conj() || primal.is_neg()) && primal.sym_sizes() == given.toTensor().sym_sizes()) {
    Tensor tangent = at::_new_zeros_with_same_feature_meta(given.toTensor(), primal);
    tangent = primal.is_conj() ? tangent._conj() : tangent;
    tangent = primal.is_neg() ? tangent._neg_view() : tangent;
    given = Tensor(tangent.copy_(given.toTensor()));
  }
  dynamicLayerFrontFallback(op, stack);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("_make_dual", as_kernel(with_autocast(make_dual, Autocast::ByRule)));
}

} // namespace at::functorch
