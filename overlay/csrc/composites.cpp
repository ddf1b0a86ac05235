// Stands in for the series' edits to composite operators, around the stock ones.

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/functorch/TensorOfList.h>

namespace at::functorch {
namespace {

// Stirling's term is masked up to a target of 1, and its logarithm must not see those targets.
Tensor poisson_loss(
    const Tensor& input,
    const Tensor& target,
    bool log_input,
    bool full,
    double eps,
    int64_t reduction) {
  if (!full || !target.is_floating_point()) {
    return native::poisson_nll_loss(input, target, log_input, full, eps, reduction);
  }
  auto loss = native::poisson_nll_loss(input, target, log_input, false, eps, Reduction::None);
  const auto small = target.le(1), k = target.masked_fill(small, 1);
  loss += (k * k.log() - k + (k * (2 * M_PI)).log() * 0.5).masked_fill(small, 0);
  return reduction == Reduction::Mean ? loss.mean()
      : reduction == Reduction::Sum   ? loss.sum()
                                      : loss;
}

// For the mean, stock writes the lengths into a new tensor through a pointer. A transform's wrapper
// has none, and a tracer does not see the write.
Tensor ctc_loss_with_lists(
    const Tensor& scores,
    const Tensor& targets,
    IntArrayRef input_lengths,
    IntArrayRef target_lengths,
    int64_t blank,
    int64_t reduction,
    bool zero_infinity) {
  const bool divides_here = reduction == Reduction::Mean && isTensorSubclassLike(scores);
  const Tensor losses = native::ctc_loss(
      scores, targets, input_lengths, target_lengths, blank,
      divides_here ? Reduction::None : reduction, zero_infinity);
  if (!divides_here) {
    return losses;
  }
  return (losses / tensor_of_list(target_lengths, losses.options()).clamp_min(1)).mean();
}

// Stock's rule calls the stock function directly.
void composite(const RuleCall& call) {
  run_composite(call.op, call.stack);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, CompositeImplicitAutograd, m) {
  m.impl("ctc_loss.IntList", ctc_loss_with_lists);
  m.impl("poisson_nll_loss", poisson_loss);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  m.impl("poisson_nll_loss", before_rule<composite>());
}

} // namespace at::functorch
