#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <tuple>

// Derivatives of the operators in NOTE [ Small matrices ], which take real matrices only.

namespace torch::autograd::generated::details {

at::Tensor small_solution(const at::Tensor& A, const at::Tensor& B);
at::Tensor small_inverse_transposed(const at::Tensor& A);

std::tuple<at::Tensor, at::Tensor> small_solve_vjp(
    const at::Tensor& grad,
    const at::Tensor& A,
    const at::Tensor& X,
    std::array<bool, 2> wanted);

at::Tensor small_lu_jvp(const at::Tensor& dA, const at::Tensor& LU, const at::Tensor& pivots);
at::Tensor small_lu_vjp(const at::Tensor& grad, const at::Tensor& LU, const at::Tensor& pivots);

} // namespace torch::autograd::generated::details
