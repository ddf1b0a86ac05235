#pragma once

// The formulas of derivatives.yaml in this folder.

#include <ATen/core/Tensor.h>

#include <string_view>

namespace torch::autograd::generated::details {

at::Tensor cholesky_solution_tangent(
    const at::Tensor& X,
    const at::Tensor& F,
    const at::Tensor& dF,
    const at::Tensor& dB,
    bool upper);

at::Tensor gelu_curvature(const at::Tensor& x, std::string_view approximate);

at::Tensor logit_vjp(const at::Tensor& grad, const at::Tensor& x, std::optional<double> eps);

at::Tensor mish_vjp(const at::Tensor& grad, const at::Tensor& x);

at::Tensor power_of_number_vjp(
    const at::Tensor& grad,
    const at::Scalar& base,
    const at::Tensor& exponent,
    const at::Tensor& power);

// An integer exponent gives a result in the precision of `like`.
at::Tensor power_of_two(const at::Tensor& exponent, const at::Tensor& like);

} // namespace torch::autograd::generated::details
