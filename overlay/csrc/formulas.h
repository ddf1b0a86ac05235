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

inline bool is_extreme(std::string_view reduce) {
  return reduce == "amax" || reduce == "amin";
}

std::tuple<at::Tensor, at::Tensor> indexed_extreme_vjp(
    const at::Tensor& grad,
    const at::Tensor& self,
    int64_t dim,
    const at::Tensor& index,
    const at::Tensor& source,
    bool include_self,
    const at::Tensor& result);

at::Tensor logit_vjp(const at::Tensor& grad, const at::Tensor& x, std::optional<double> eps);

at::Tensor mish_vjp(const at::Tensor& grad, const at::Tensor& x);

at::Tensor power_of_number_vjp(
    const at::Tensor& grad,
    const at::Scalar& base,
    const at::Tensor& exponent,
    const at::Tensor& power);

// An integer exponent gives a result in the precision of `like`.
at::Tensor power_of_two(const at::Tensor& exponent, const at::Tensor& like);

at::Tensor ldexp_tangent(
    const at::Tensor& exponent,
    const at::Tensor& self_t,
    const at::Tensor& exponent_t,
    const at::Tensor& result);

} // namespace torch::autograd::generated::details
