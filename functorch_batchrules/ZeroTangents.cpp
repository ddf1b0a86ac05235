#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/functorch/ZeroTangents.h>
#include <ATen/native/Differentiation.h>

namespace at::functorch {

void drop_zero_tangents(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& returns = op.schema().returns();
  if (returns.size() != 1 || returns[0].alias_info() || !stack->back().isTensor()) {
    return;
  }
  const Tensor& result = stack->back().toTensor();
  const auto* wrapper = result.defined() ? maybeGetTensorWrapper(result) : nullptr;
  // A new wrapper has no history either, and is no longer the tensor that anything else holds.
  if (!wrapper || result.requires_grad() || result.is_view() || result.use_count() > 1) {
    return;
  }
  const Tensor& tangent = result._fw_grad(/*level=*/0);
  if (tangent.defined() && native::is_absent_tangent(tangent)) {
    stack->back() =
        makeTensorWrapper(wrapper->value(), getDynamicLayerStack().back().interpreter());
  }
}

} // namespace at::functorch
