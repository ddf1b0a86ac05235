#pragma once

#include <torch/csrc/autograd/FunctionsLinalgSolve.h>

namespace torch::autograd::generated::details {

// Right at every matrix, singular or not; see NOTE [ Derivatives of det ].
at::Tensor cofactor_matrix(const at::Tensor& A);

at::Tensor det_jvp(const SavedLU& saved, const at::Tensor& dA, const at::Tensor& det);
at::Tensor det_vjp(const SavedLU& saved, const at::Tensor& grad, const at::Tensor& det);

at::Tensor cofactor_jvp(
    const at::Tensor& A,
    const at::Tensor& directions,
    const at::Tensor& dA,
    const at::Tensor& ddirections);
std::tuple<at::Tensor, at::Tensor> cofactor_vjp(
    const at::Tensor& grad,
    const at::Tensor& A,
    const at::Tensor& directions,
    std::array<bool, 2> wanted);

} // namespace torch::autograd::generated::details
