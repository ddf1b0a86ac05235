#include <ATen/functorch/BatchRulesHelperLinalg.h>

namespace at::functorch {
namespace {

// The operator broadcasts, so a matrix that all samples share is inverted once.
std::tuple<Tensor, std::optional<int64_t>> cofactor_batch_rule(
    const Tensor& A,
    std::optional<int64_t> A_bdim,
    const Tensor& directions,
    std::optional<int64_t> directions_bdim) {
  const MatrixOperand a{A, A_bdim, 2};
  const MatrixOperand e{directions, directions_bdim, 3};
  TORCH_CHECK(
      a.batch_rank() >= 0 && e.batch_rank() >= 0,
      "_linalg_cofactor: A must have at least 2 dimensions, and directions at least 3");
  const auto rank = std::max(a.batch_rank(), e.batch_rank());
  return {at::_linalg_cofactor(a.aligned(rank), e.aligned(rank)), 0};
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  VMAP_SUPPORT(_linalg_cofactor, cofactor_batch_rule);
}

} // namespace at::functorch
