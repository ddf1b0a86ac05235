#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// Derivatives whose closed forms are 0 / 0 at zero, and cancel near it. There they are power
// series, which are exact at zero up to the derivative of order 17.

at::Tensor sinc_vjp(const at::Tensor& grad, const at::Tensor& x);

at::Tensor bessel_i1_vjp(const at::Tensor& grad, const at::Tensor& x, const at::Tensor& i1);

} // namespace torch::autograd::generated::details
