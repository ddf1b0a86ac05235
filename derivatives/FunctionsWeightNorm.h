#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// The saved `norms` have no derivative. Both formulas give them that of v's norms.
struct WeightNormCall {
  at::Tensor v, g, norms;
  int64_t dim;
};

std::tuple<at::Tensor, at::Tensor> weight_norm_vjp(
    const WeightNormCall& call,
    const at::Tensor& grad);

at::Tensor
weight_norm_tangent(const WeightNormCall& call, const at::Tensor& v_t, const at::Tensor& g_t);

} // namespace torch::autograd::generated::details
