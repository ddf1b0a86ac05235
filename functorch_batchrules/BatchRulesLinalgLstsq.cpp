#include <ATen/ExpandUtils.h>
#include <ATen/functorch/BatchRulesHelperLinalg.h>
#include <ATen/native/LinearAlgebraUtils.h>

namespace at::functorch {
namespace {

using BatchDim = std::optional<int64_t>;

// The samples of B, its first dimension, become further columns, so that A is factored once.
std::tuple<Tensor, Tensor, Tensor, Tensor> with_shared_matrix(
    const Tensor& A,
    const Tensor& B,
    std::optional<double> rcond,
    std::optional<std::string_view> driver) {
  const auto apart = [&](const Tensor& t) {
    return t.unflatten_symint(-1, {B.sym_size(0), B.sym_size(-1)}).movedim(-2, 0);
  };
  // LAPACK scales all columns by their largest element, which one sample must not spoil for all.
  const auto wide = B.movedim(0, -2).flatten(-2);
  const auto finite = wide.isfinite().all(-2, /*keepdim=*/true);
  const auto [X, residuals, rank, singular_values] =
      at::linalg_lstsq(A, at::where(finite, wide, 0), rcond, driver);
  return {
      apart(at::where(finite, X, NAN)),
      residuals.sym_numel() > 0 ? apart(at::where(finite.squeeze(-2), residuals, NAN)) : residuals,
      rank, singular_values};
}

// See NOTE [ Vector right-hand sides under vmap ]
std::tuple<Tensor, BatchDim, Tensor, BatchDim, Tensor, BatchDim, Tensor, BatchDim> lstsq_batch_rule(
    const Tensor& A,
    BatchDim A_bdim,
    const Tensor& B,
    BatchDim B_bdim,
    std::optional<double> rcond,
    std::optional<std::string_view> driver) {
  const MatrixOperand a{A, A_bdim, 2};
  const Tensor logical_B = MatrixOperand{B, B_bdim, 2}.logical();
  TORCH_CHECK(a.batch_rank() >= 0, "torch.linalg.lstsq: input must have at least 2 dimensions.");
  TORCH_CHECK(logical_B.dim() >= 1, "torch.linalg.lstsq: other must have at least 1 dimension.");
  const auto missing = a.batch_rank() + 2 - logical_B.dim();
  TORCH_CHECK(
      missing == 0 || missing == 1,
      "torch.linalg.lstsq: input.dim() must be greater or equal to other.dim() and "
      "(input.dim() - other.dim()) <= 1");

  const bool vector = native::linalg_solve_is_vector_rhs(a.logical(), logical_B);
  // Eager lines the batch dimensions up from the left.
  const auto batch = [&](const Tensor& t) { return t.sym_sizes().slice(0, a.batch_rank()).vec(); };
  infer_size_symint(batch(a.logical()), batch(logical_B));
  const Tensor columns =
      vector ? moveBatchDimToFront(B, B_bdim).unsqueeze(-1) : moveBatchDimToFront(B, B_bdim);
  const MatrixOperand b{columns, B_bdim ? BatchDim(0) : std::nullopt, 2};
  const auto rank = a.batch_rank();
  const auto samples = sample_count({a, b});
  if (!A_bdim && samples > 0 && columns.sym_size(-1) > 0) {
    const auto [X, residuals, matrix_rank, singular_values] =
        with_shared_matrix(A, b.aligned(rank), rcond, driver);
    return {
        vector ? X.squeeze(-1) : X,
        0,
        residuals,
        residuals.dim() > 1 ? BatchDim(0) : std::nullopt,
        matrix_rank,
        std::nullopt,
        singular_values,
        std::nullopt};
  }
  const auto [X, residuals, matrix_rank, singular_values] =
      at::linalg_lstsq(a.expanded(rank, samples), b.expanded(rank, samples), rcond, driver);

  // What a driver does not compute is an empty vector, the same for all samples.
  const auto bdim = [](bool computed) { return computed ? BatchDim(0) : std::nullopt; };
  const bool has_rank =
      matrix_rank.dim() > 1 || (matrix_rank.sym_size(0) == samples && driver != "gels");
  return {
      vector ? X.squeeze(-1) : X,
      0,
      residuals,
      bdim(residuals.dim() > 1),
      matrix_rank,
      bdim(has_rank),
      singular_values,
      bdim(singular_values.dim() > 1)};
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  VMAP_SUPPORT(linalg_lstsq, lstsq_batch_rule);
}

} // namespace at::functorch
