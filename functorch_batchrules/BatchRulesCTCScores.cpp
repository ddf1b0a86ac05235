#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/functorch/TensorOfList.h>
#include <ATen/native/Differentiation.h>

// The backward of ctc_loss adds exp(log_probs) to the true gradient, since the backward of a
// log_softmax cancels that term. For scores that are not log-probabilities nothing cancels it, so
// that eager autograd and finite differences disagree, and no derivative can equal both. A
// transform refuses to differentiate such scores.

namespace at::functorch {
namespace {

// How far the logarithm of a frame's total probability may be from zero. Rounding the frame to
// bfloat16 can move it by half of this.
constexpr double kTolerance = 0.0625;

constexpr const char* kNotNormalized =
    "ctc_loss: torch.func cannot differentiate scores that are not log-probabilities, because the "
    "backward of ctc_loss assumes that a log_softmax has made them. Apply log_softmax last.";

// Whether each frame lies within its sequence. Undefined if the lengths do not fit the scores.
Tensor frames_in_use(const Tensor& scores, const IValue& input_lengths) {
  const auto whole = scores.options().dtype(kLong);
  const Tensor lengths = input_lengths.isTensor()
      ? input_lengths.toTensor().flatten().to(whole)
      : tensor_of_list(input_lengths.toIntVector(), whole);
  const bool fits = lengths.sym_size(0) == scores.sym_size(1);
  return fits ? at::arange(scores.sym_size(0), whole).unsqueeze(1).lt(lengths) : Tensor();
}

} // namespace

// The arguments begin with log_probs, targets and input_lengths.
void front_mode::ctc_loss(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RuleCall call{op, {}, stack};
  const auto given = call[0].toTensor();
  // Eager accepts lengths on any device, but its route for wrapped tensors does not move them.
  for (auto* lengths : {call.find("input_lengths"), call.find("target_lengths")}) {
    if (lengths->isTensor() && lengths->toTensor().device() != given.device()) {
      *lengths = lengths->toTensor().to(given.device());
    }
  }
  // The operator itself refuses the other shapes and types.
  if (native::transform_order(given) == 0 || (given.dim() != 2 && given.dim() != 3) ||
      !given.is_floating_point()) {
    return dynamicLayerFrontFallback(op, stack);
  }
  const auto scores = given.dim() == 2 ? given.detach().unsqueeze(1) : given.detach();
  const auto is_off = scores.to(kFloat).logsumexp(2).abs().gt(kTolerance);
  // Frames behind the end of a sequence may hold anything. The lengths are consulted only if some
  // frame is not normalized, or if a trace hides the values.
  if (native::read_any(is_off).value_or(true)) {
    if (const auto in_use = frames_in_use(scores, call[2]); in_use.defined()) {
      const auto is_wrong = is_off & in_use;
      const auto any_is_wrong = native::read_any(is_wrong);
      TORCH_CHECK(!any_is_wrong.value_or(false), kNotNormalized);
      if (!any_is_wrong) {
        // A traced assertion can be caught only on the CPU. Elsewhere the results become NaN.
        if (given.is_cpu()) {
          at::_assert_async(is_wrong._is_any_true().logical_not(), kNotNormalized);
        }
        const auto factor = at::where(is_wrong.any(), NAN, at::ones({}, given.options()));
        call[0] = given * factor;
      }
    }
  }
  dynamicLayerFrontFallback(op, stack);
}

} // namespace at::functorch
