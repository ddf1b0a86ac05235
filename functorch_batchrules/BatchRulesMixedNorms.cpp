#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/DynamicLayer.h>

namespace at::functorch {

// All three operators begin with the output's gradient and the input, and return the input's first.
void front_mode::norm_backward_in_float(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<int64_t>(op.schema().arguments().size());
  const auto has_type = [](ScalarType type) {
    return [type](const IValue& x) {
      return x.isTensor() && x.toTensor().defined() && x.toTensor().scalar_type() == type;
    };
  };
  const auto narrow = first[1].toTensor().scalar_type();
  const auto& layers = getDynamicLayerStack();
  const auto maps = [](const DynamicLayer& layer) { return layer.key() == TransformType::Vmap; };
  if (!isReducedFloatingType(narrow) || std::none_of(first, stack->end(), has_type(kFloat)) ||
      std::none_of(layers.begin(), layers.end(), maps)) {
    return dynamicLayerFrontFallback(op, stack);
  }
  for (auto x = first; x != stack->end(); ++x) {
    *x = has_type(narrow)(*x) ? IValue(x->toTensor().to(kFloat)) : *x;
  }
  dynamicLayerFrontFallback(op, stack);
  auto& gradient = torch::jit::peek(*stack, 0, op.schema().returns().size());
  gradient = has_type(kFloat)(gradient) ? IValue(gradient.toTensor().to(narrow)) : gradient;
}

} // namespace at::functorch
