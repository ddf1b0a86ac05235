#include <ATen/ExpandUtils.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/native/TypeProperties.h>

// Arithmetic and comparisons, above all in place.

namespace at::functorch {
namespace {

// An operand, lined up with the stacked samples of self. A 0-D tensor has less say in the `type` of
// the result than others, and stacking makes it one of those others.
Tensor lined_up(const Tensor& operand, const Tensor& self, ScalarType type) {
  TORCH_CHECK(
      is_expandable_to(operand.sym_sizes(), self.sym_sizes()), "output with shape ",
      self.sym_sizes(), " doesn't match the broadcast shape of ", operand.sym_sizes());
  if (operand.dim() > 0 || operand.unsafeGetTensorImpl()->is_wrapped_number()) {
    return is_mapped(operand) ? pad_rank(operand, self.dim()) : operand;
  }
  if (self.dim() == 0) {
    return is_mapped(operand) ? operand.to(self.device()) : operand.to(self.device()).unsqueeze(0);
  }
  return is_mapped(operand) ? pad_rank(operand.to(self.device(), type), self.dim()) : operand;
}

// Some operators refuse mixed types, which lined_up would hide. So they first meet stand-ins.
void check_types(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
  for (auto& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      const auto t = argument.toTensor();
      argument = at::ones(DimVector(t.dim() > 0, 0), t.options());
    }
  }
  op.callBoxed(&arguments);
}

void pointwise_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto tensors = tensors_among(arguments);
  const Tensor& self = tensors[0];
  check_updatable(op.schema().name().c_str(), self, tensors);
  const auto type = native::result_type(tensors);
  if (std::any_of(tensors.begin(), tensors.end(), [&](const Tensor& t) {
        return t.dim() == 0 && t.scalar_type() != type && is_mapped(t);
      })) {
    check_types(op, arguments);
  }
  for (auto& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined() &&
        !argument.toTensor().is_same(self)) {
      argument = lined_up(argument.toTensor(), self, type);
    }
  }
  const Samples samples(self);
  for (auto& argument : arguments) {
    if (argument.isTensor() && is_mapped(argument.toTensor())) {
      argument = samples.stacked(argument.toTensor());
    }
  }
  op.callBoxed(&arguments);
  stack->emplace_back(self);
}

// For an operator that has no derivative. Its node, which says so, is lost if it updates a view, as
// the stacked samples may be. So a call that is differentiated updates a copy.
void in_place_without_derivative(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto count = op.schema().arguments().size();
  const auto tensors = tensors_among(torch::jit::last(*stack, count));
  if (!is_mapped(tensors[0]) || std::none_of(tensors.begin(), tensors.end(), is_tracked)) {
    return pointwise_in_place(op, stack);
  }
  const auto copy = [](const Tensor& all) { return all.clone(); };
  torch::jit::peek(*stack, 0, count) = with_batch_dim(copy, tensors[0]);
  pointwise_in_place(op, stack);
  stack->back() = tensors[0].copy_(stack->back().toTensor());
}

// In half precision eager keeps a divisor of one element in float32, and so does the rule for
// floor_divide. lined_up would round it, and the quotient could be off by 1.
void floor_divide_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor self = torch::jit::peek(*stack, 0, 2).toTensor();
  const Tensor divisor = torch::jit::peek(*stack, 1, 2).toTensor();
  if (!isReducedFloatingType(self.scalar_type()) || !is_mapped(self) || !is_mapped(divisor) ||
      divisor.dim() > self.dim()) {
    return in_place_without_derivative(op, stack);
  }
  self.copy_(at::floor_divide(self, divisor));
  stack->pop_back();
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  UNARY_POINTWISE(_conj_physical);
  for (const char* name :
       {"eq_.Scalar", "eq_.Tensor", "ge_.Scalar", "ge_.Tensor", "gt_.Scalar", "gt_.Tensor",
        "le_.Scalar", "le_.Tensor", "lt_.Scalar", "lt_.Tensor", "ne_.Scalar", "ne_.Tensor"}) {
    m.impl(name, like_eager(pointwise_in_place));
  }
  for (const char* name :
       {"div_.Scalar_mode", "fmod_.Scalar", "fmod_.Tensor", "remainder_.Scalar",
        "remainder_.Tensor"}) {
    m.impl(name, like_eager(pointwise_in_place));
  }
  for (const char* name :
       {"addcdiv_", "addcmul_", "clamp_", "clamp_.Tensor", "conj_physical_", "gelu_", "hypot_",
        "igamma_", "igammac_", "lerp_.Scalar", "lerp_.Tensor", "pow_.Tensor", "xlogy_.Scalar_Other",
        "xlogy_.Tensor"}) {
    m.impl(name, like_eager(pointwise_in_place));
  }
  for (const char* name : {"floor_divide_.Scalar", "heaviside_", "nextafter_"}) {
    m.impl(name, like_eager(in_place_without_derivative));
  }
  m.impl("floor_divide_.Tensor", like_eager(floor_divide_in_place));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  register_composites(
      m,
      {"greater_.Scalar", "greater_.Tensor", "greater_equal_.Scalar", "greater_equal_.Tensor",
       "less_.Scalar", "less_.Tensor", "less_equal_.Scalar", "less_equal_.Tensor",
       "not_equal_.Scalar", "not_equal_.Tensor", "isclose"});
  register_composites(
      m,
      {"clip_", "clip_.Tensor", "divide_.Scalar", "fix_", "float_power_.Scalar",
       "float_power_.Tensor", "negative_", "square_", "subtract.Scalar", "subtract_.Scalar",
       "subtract_.Tensor"});
  // A composite in some releases only.
  m.impl("ldexp_", like_eager(pointwise_in_place));
}

} // namespace at::functorch
