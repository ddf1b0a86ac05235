#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// X solves A X = B, or with `transpose` A^T X = B.
at::Tensor triangular_solution_jvp(
    const at::Tensor& X,
    const at::Tensor& A,
    const at::Tensor& dA,
    const at::Tensor& dB,
    bool upper,
    bool transpose,
    bool unitriangular);

} // namespace torch::autograd::generated::details
