#include <torch/csrc/autograd/FunctionsLinalgSmall.h>

#include <ATen/ATen.h>

namespace torch::autograd::generated::details {

using at::Tensor;

Tensor small_solution(const Tensor& A, const Tensor& B) {
  return std::get<0>(at::_linalg_small_solve(A, B));
}

Tensor small_inverse_transposed(const Tensor& A) {
  return small_solution(A, at::eye_symint(A.sym_size(-1), A.options()).expand_symint(A.sym_sizes()))
      .mT();
}

std::tuple<Tensor, Tensor>
small_solve_vjp(const Tensor& grad, const Tensor& A, const Tensor& X, std::array<bool, 2> wanted) {
  if (!grad.defined()) {
    return {};
  }
  const Tensor grad_B = small_solution(A.mT(), grad);
  return {wanted[0] ? grad_B.neg().matmul(X.mT()) : Tensor(), grad_B};
}

// A = P L U gives M = L^-1 P^T dA U^-1 = L^-1 dL + dU U^-1, strictly lower plus upper triangular.
Tensor small_lu_jvp(const Tensor& dA, const Tensor& LU, const Tensor& pivots) {
  const auto [P, L, U] = at::lu_unpack(LU, pivots);
  Tensor M = at::linalg_solve_triangular(
      L, P.mT().matmul(dA), /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
  M = at::linalg_solve_triangular(U, M, /*upper=*/true, /*left=*/false);
  return L.matmul(M.tril(-1)) + M.triu().matmul(U);
}

Tensor small_lu_vjp(const Tensor& grad, const Tensor& LU, const Tensor& pivots) {
  const auto [P, L, U] = at::lu_unpack(LU, pivots);
  Tensor M = L.mT().matmul(grad).tril(-1) + grad.matmul(U.mT()).triu();
  M = at::linalg_solve_triangular(U.mT(), M, /*upper=*/false, /*left=*/false);
  return P.matmul(at::linalg_solve_triangular(
      L.mT(), M, /*upper=*/true, /*left=*/true, /*unitriangular=*/true));
}

} // namespace torch::autograd::generated::details
