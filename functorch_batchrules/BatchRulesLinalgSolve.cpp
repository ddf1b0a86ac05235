#include <ATen/functorch/BatchRulesHelperAutocast.h>
#include <ATen/functorch/BatchRulesHelperLinalg.h>
#include <ATen/native/LinearAlgebraUtils.h>

// NOTE [ Vector right-hand sides under vmap ]
// solve and lstsq read B as a stack of vectors if its shape is A.shape[:-1]. The mapped dimension
// must have no say in that, so the rules decide on logical shapes, and always pass on a matrix of
// A's own rank, which is never mistaken.

namespace at::functorch {
namespace {

using BatchDim = std::optional<int64_t>;
using FourResults =
    std::tuple<Tensor, BatchDim, Tensor, BatchDim, Tensor, BatchDim, Tensor, BatchDim>;

// Undoes the padding of batch dimensions after the mapped one.
Tensor drop_padding(Tensor t, int64_t count) {
  for (; count > 0; --count) {
    t = t.squeeze(1);
  }
  return t;
}

FourResults solve_ex_batch_rule(
    const Tensor& A,
    BatchDim A_bdim,
    const Tensor& B,
    BatchDim B_bdim,
    bool left,
    bool check_errors) {
  const MatrixOperand a{A, A_bdim, 2};
  const Tensor logical_A = a.logical();
  const Tensor logical_B = MatrixOperand{B, B_bdim, 2}.logical();
  native::squareCheckInputs(logical_A, "linalg.solve");
  const bool vector = native::linalg_solve_is_vector_rhs(logical_A, logical_B);
  native::checkIsMatrix(vector ? logical_B.unsqueeze(-1) : logical_B, "linalg.solve", "B");
  const int64_t shared_dim = left ? -2 : -1;
  if (logical_A.sym_size(-1) !=
          (vector ? logical_B.unsqueeze(-1) : logical_B).sym_size(shared_dim) ||
      (vector && !left)) {
    // Raises, in logical shapes.
    at::_linalg_solve_ex(
        at::empty_like(logical_A, A.options()), at::empty_like(logical_B, B.options()), left);
  }

  const Tensor columns =
      vector ? moveBatchDimToFront(B, B_bdim).unsqueeze(-1) : moveBatchDimToFront(B, B_bdim);
  const MatrixOperand b{columns, B_bdim ? BatchDim(0) : std::nullopt, 2};
  const auto rank = std::max(a.batch_rank(), b.batch_rank());
  const auto as_given = [&](const Tensor& X) { return vector ? X.squeeze(-1) : X; };
  if (!A_bdim) {
    Tensor LU, pivots, info;
    const auto [X, bdim] = solve_as_one_system(b.aligned(rank), 0, left, [&](const Tensor& wide) {
      Tensor result;
      std::tie(result, LU, pivots, info) = at::_linalg_solve_ex(A, wide, left, check_errors);
      return result;
    });
    return {as_given(X), bdim, LU, std::nullopt, pivots, std::nullopt, info, std::nullopt};
  }
  const auto [X, LU, pivots, info] =
      at::_linalg_solve_ex(a.aligned(rank), b.aligned(rank), left, check_errors);
  const auto padding = rank - a.batch_rank();
  return {
      as_given(X),
      0,
      drop_padding(LU, padding),
      0,
      drop_padding(pivots, padding),
      0,
      drop_padding(info, padding),
      0};
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  VMAP_SUPPORT(_linalg_solve_ex, solve_ex_batch_rule);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("linalg_tensorsolve", as_kernel(with_autocast(run_composite, Autocast::Parts)));
}

} // namespace at::functorch
