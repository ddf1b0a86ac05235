#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

at::Tensor pow_base_vjp(const at::Tensor& grad, const at::Tensor& base, const at::Tensor& exponent);

at::Tensor pow_exponent_vjp(
    const at::Tensor& grad,
    const at::Tensor& base,
    const at::Tensor& exponent,
    const at::Tensor& power);

at::Tensor pow_tangent(
    const at::Tensor& base,
    const at::Tensor& exponent,
    const at::Tensor& base_t,
    const at::Tensor& exponent_t,
    const at::Tensor& power);

} // namespace torch::autograd::generated::details
