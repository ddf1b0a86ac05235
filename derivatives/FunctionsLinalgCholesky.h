#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// X is the inverse of F F^H, or with `upper` of F^H F.
at::Tensor
inverse_of_cholesky_jvp(const at::Tensor& F, const at::Tensor& dF, const at::Tensor& X, bool upper);

} // namespace torch::autograd::generated::details
