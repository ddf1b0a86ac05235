// Stands in for the series' edits to three composite operators, around the stock ones.

#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/native/LinalgRepeatedValues.h>

namespace at::functorch {
namespace {

Tensor svdvals(const Tensor& A, std::optional<std::string_view> driver) {
  return native::linalg_svdvals(native::with_distinct_singular_values(A), driver);
}

Tensor eigvalsh(const Tensor& A, std::string_view uplo) {
  return native::linalg_eigvalsh(native::with_distinct_eigenvalues(A, uplo), uplo);
}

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

// Stock's rules call the stock functions directly.
void composite(const RuleCall& call) {
  run_composite(call.op, call.stack);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, CompositeImplicitAutograd, m) {
  m.impl("linalg_eigvalsh", eigvalsh);
  m.impl("linalg_svdvals", svdvals);
  m.impl("poisson_nll_loss", poisson_loss);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  for (const char* name : {"linalg_eigvalsh", "linalg_svdvals", "poisson_nll_loss"}) {
    m.impl(name, before_rule<composite>());
  }
}

} // namespace at::functorch
