#pragma once

#include <ATen/core/Tensor.h>

// pdist's forward and higher derivatives are cdist's, for a set of points against itself.

namespace torch::autograd::generated::details {

at::Tensor pdist_jvp(const at::Tensor& x, double p, const at::Tensor& x_t);

at::Tensor
pdist_vjp(const at::Tensor& grad, const at::Tensor& x, double p, const at::Tensor& result);

} // namespace torch::autograd::generated::details
