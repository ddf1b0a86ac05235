#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// The tangents of the eigenvalues L and of the unit eigenvectors V.
std::tuple<at::Tensor, at::Tensor>
eigenpairs_jvp(const at::Tensor& dA, const at::Tensor& L, const at::Tensor& V, bool hermitian);

} // namespace torch::autograd::generated::details
