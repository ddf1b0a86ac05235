#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// Two sets of points, and the order of the norm between them.
struct PointPairs {
  at::Tensor x1, x2;
  double p;
};

at::Tensor cdist_jvp(const PointPairs& pairs, const at::Tensor& x1_t, const at::Tensor& x2_t);

at::Tensor cdist_backward_jvp(
    const PointPairs& pairs,
    const at::Tensor& grad,
    const at::Tensor& grad_t,
    const at::Tensor& x1_t,
    const at::Tensor& x2_t);

// The gradients of grad, x1 and x2.
std::tuple<at::Tensor, at::Tensor, at::Tensor>
cdist_backward_vjp(const PointPairs& pairs, const at::Tensor& grad, const at::Tensor& cotangent);

// Like the operator, this uses matrix products and never forms the differences.
at::Tensor euclidean_dist_jvp(
    const at::Tensor& x1,
    const at::Tensor& x2,
    const at::Tensor& x1_t,
    const at::Tensor& x2_t,
    const at::Tensor& result);

} // namespace torch::autograd::generated::details
