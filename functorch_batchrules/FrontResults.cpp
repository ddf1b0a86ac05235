#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/FrontResults.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/native/Differentiation.h>
#include <c10/util/ScopeExit.h>

namespace at::functorch {
namespace {

void drop_zero_tangent(IValue& value, const TensorWrapper& wrapper) {
  const Tensor& result = value.toTensor();
  // A new wrapper has no history either, and is no longer the tensor that anything else holds.
  if (result.requires_grad() || result.is_view() || result.use_count() > 1) {
    return;
  }
  const Tensor& tangent = result._fw_grad(/*level=*/0);
  if (tangent.defined() && native::is_absent_tangent(tangent)) {
    value = makeTensorWrapper(wrapper.value(), getDynamicLayerStack().back().interpreter());
  }
}

void detach_inside(const TensorWrapper& wrapper) {
  auto layer = popDynamicLayer();
  const auto restore = c10::make_scope_exit([&] { pushDynamicLayer(std::move(layer)); });
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  const_cast<Tensor&>(wrapper.value()) = wrapper.value().detach();
}

} // namespace

void finish_results(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const auto detach_ = Dispatcher::singleton().findSchemaOrThrow("aten::detach_", "");
  const auto& layer = getDynamicLayerStack().back();
  const auto& returns = op.schema().returns();
  if ((layer.key() != TransformType::Jvp && op != detach_) || returns.size() != 1 ||
      !stack->back().isTensor() || !stack->back().toTensor().defined()) {
    return;
  }
  const auto* wrapper = maybeGetTensorWrapper(stack->back().toTensor());
  if (!wrapper || wrapper->level() != layer.layerId()) {
    return;
  }
  if (op == detach_) {
    detach_inside(*wrapper);
  } else if (!returns[0].alias_info()) {
    drop_zero_tangent(stack->back(), *wrapper);
  }
}

} // namespace at::functorch
