// Stands in for the series' short edits to stock rules, by giving those only what they get right.

#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/native/TypeProperties.h>
#include "differences.h"

namespace at::functorch {
namespace {

// The rule updates a copy of the running statistics unless the samples' lie end to end.
void batch_norm(const RuleCall& call) {
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (auto* argument : {call.find("running_mean"), call.find("running_var")}) {
    const auto given = argument->toOptional<Tensor>().value_or(Tensor());
    if (call.find("training")->toBool() && is_mapped(given) &&
        !Samples(given).stacked(given).is_contiguous()) {
      *argument = copies.emplace_back(given, given.clone(MemoryFormat::Contiguous)).second;
    }
  }
  call.run_rule();
  for (const auto& [given, updated] : copies) {
    // Like the kernel's own write, this is one that grad and jvp do not see.
    at::_unsafe_view_symint(given, given.sym_sizes()).copy_(updated);
  }
}

// The rule takes both operands to be mapped along the same dimension.
void grid_sampler(const RuleCall& call) {
  for (auto* argument : {&call[0], &call[1]}) {
    if (is_mapped(argument->toTensor())) {
      *argument = with_batch_dim([](const Tensor& all) { return all; }, argument->toTensor());
    }
  }
  call.run_rule();
}

// These rules count the mapped dimension as one of a matrix.
void of_matrices(const RuleCall& call) {
  TORCH_CHECK(
      call[0].toTensor().dim() >= 2, call.op.schema().name(),
      ": input tensor must have at least 2 dimensions");
  call.run_rule();
}

// The rule also maps the empty vectors that stand for factors which were not asked for.
void lu_unpack(const RuleCall& call) {
  const bool data = call[2].toBool(), pivots = call[3].toBool();
  const auto options = call[0].toTensor().options();
  of_matrices(call);
  for (const auto i : c10::irange(3)) {
    if (!(i == 0 ? pivots : data)) {
      torch::jit::peek(*call.stack, i, 3) = at::empty({0}, options);
    }
  }
}

// The rule rolls samples that have no dimensions into each other.
void roll(const RuleCall& call) {
  const bool is_number = call[0].toTensor().dim() == 0 && call[2].toListRef().empty();
  if (is_number) {
    call[0] = call[0].toTensor().unsqueeze(0);
  }
  call.run_rule();
  if (is_number) {
    call.stack->back() = call.stack->back().toTensor().squeeze(0);
  }
}

// In older releases the rule raises unless the input's gradient is wanted too.
void grid_sampler_backward(const RuleCall& call) {
  auto wanted = call.find("output_mask")->toBoolList().copy();
  const bool wants_input = wanted[0];
  wanted[0] = true;
  *call.find("output_mask") = wanted;
  call.run_rule();
  if (!wants_input) {
    torch::jit::peek(*call.stack, 0, 2) = Tensor();
  }
}

// In newer releases the rules of fill and fill_ read their operands' storage. That raises inside
// another transform, whose wrappers have none.
bool fills_with_a_mapped_number(const RuleCall& call) {
  const Tensor& value = call[1].toTensor();
  return is_mapped(value) && value.dim() == 0;
}

void fill_in_place(const RuleCall& call) {
  if (!is_mapped(call[0].toTensor()) || !fills_with_a_mapped_number(call)) {
    return call.run_rule();
  }
  // The value may be one of the elements that it fills.
  call[0].toTensor().copy_(call[1].toTensor().clone());
  call.stack->pop_back();
}

void fill_out_of_place(const RuleCall& call) {
  if (!fills_with_a_mapped_number(call)) {
    return call.run_rule();
  }
  const Tensor value = torch::jit::pop(*call.stack).toTensor();
  const Tensor self = torch::jit::pop(*call.stack).toTensor();
  call.stack->emplace_back(
      value.to(self.options()).expand_as(self).clone(MemoryFormat::Contiguous));
}

// NOTE [ Scalars beside half precision ]
// In float16 and bfloat16, eager's mul and div convert an operand of one element, the scalar, to
// float32. So x / 70000 is right, though 70000 is infinite in float16. The stock rules round the
// scalar to the half type if the samples have no dimensions, or if the scalar is mapped.

// Whether `scalar` has one element, and the result has the half type of `samples`.
bool is_kept_in_float32(const Tensor& samples, const Tensor& scalar) {
  const auto type = samples.scalar_type();
  return isReducedFloatingType(type) && scalar.sym_numel().maybe_as_int() == 1 &&
      native::result_type(native::update_result_type_state(
          scalar, native::update_result_type_state(samples, {}))) == type;
}

void with_a_shared_scalar(const RuleCall& call) {
  for (const auto i : c10::irange(2)) {
    const Tensor samples = call[i].toTensor(), scalar = call[1 - i].toTensor();
    if (samples.dim() == 0 && !is_mapped(scalar) && scalar.scalar_type() != samples.scalar_type() &&
        is_kept_in_float32(samples, scalar)) {
      call[i] = samples.unsqueeze(0);
      call.run_rule();
      if (scalar.dim() == 0) {
        call.stack->back() = call.stack->back().toTensor().squeeze(0);
      }
      return;
    }
  }
  call.run_rule();
}

// Whether to compute in float32 because the second operand is a mapped scalar. On a GPU eager
// rounds a scalar that lies there, so this is for the CPU. Rounding matters where it can overflow,
// in float16, and where the operator may round its quotient to a whole number, which can be off
// by 1.
bool needs_float32(const RuleCall& call) {
  const Tensor &samples = call[0].toTensor(), &scalar = call[1].toTensor();
  if (!is_kept_in_float32(samples, scalar) || !samples.is_cpu() || !is_mapped(scalar)) {
    return false;
  }
  return (samples.scalar_type() == kHalf && scalar.scalar_type() != kHalf) ||
      call.find("rounding_mode") || call.op.schema().name() == "aten::floor_divide";
}

void with_a_scalar(const RuleCall& call) {
  if (!needs_float32(call)) {
    return with_a_shared_scalar(call);
  }
  const auto type = call[0].toTensor().scalar_type();
  for (const auto i : c10::irange(2)) {
    call[i] = call[i].toTensor().to(kFloat);
  }
  call.run_rule();
  call.stack->back() = call.stack->back().toTensor().to(type);
}

// An in-place kernel computes in the widest type among the operands that have dimensions.
void with_a_scalar_in_place(const RuleCall& call) {
  const Tensor samples = call[0].toTensor(), scalar = call[1].toTensor();
  if (needs_float32(call)) {
    call[1] = scalar.to(kFloat);
  } else if (
      samples.dim() == 0 && scalar.dim() == 0 && samples.is_cpu() && is_mapped(samples) &&
      isReducedFloatingType(samples.scalar_type()) && scalar.scalar_type() == kDouble &&
      !scalar.unsafeGetTensorImpl()->is_wrapped_number()) {
    // Eager computes in float64 here. The stacked samples have a dimension, so the scalar needs
    // one.
    call[1] = scalar.unsqueeze(0);
  }
  call.run_rule();
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  for (const char* name : {"cudnn_batch_norm", "miopen_batch_norm", "native_batch_norm"}) {
    m.impl(name, before_rule<batch_norm>());
  }
  for (const char* name : {"cudnn_grid_sampler", "grid_sampler_2d", "grid_sampler_3d"}) {
    m.impl(name, before_rule<grid_sampler>());
  }
  if (torch_batchrules::releases::kFillReadsStorage) {
    m.impl("fill.Tensor", before_rule<fill_out_of_place>());
    m.impl("fill_.Tensor", before_rule<fill_in_place>());
  }
  if (torch_batchrules::releases::kGridSamplerNeedsBothGradients) {
    m.impl("grid_sampler_2d_backward", before_rule<grid_sampler_backward>());
    m.impl("grid_sampler_3d_backward", before_rule<grid_sampler_backward>());
  }
  for (const char* name : {"div.Tensor", "div.Tensor_mode", "floor_divide", "mul.Tensor"}) {
    m.impl(name, before_rule<with_a_scalar>());
  }
  for (const char* name : {"div_.Tensor", "div_.Tensor_mode", "mul_.Tensor"}) {
    m.impl(name, before_rule<with_a_scalar_in_place>());
  }
  m.impl("lu_unpack", before_rule<lu_unpack>());
  m.impl("roll", before_rule<roll>());
  m.impl("tril", before_rule<of_matrices>());
  m.impl("triu", before_rule<of_matrices>());
}

} // namespace at::functorch
