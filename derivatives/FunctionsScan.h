#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// Solves y[i] = a[i] y[i - 1] + b[i] along `dim`, in a logarithmic number of steps and with no
// division. a[0] is ignored.
at::Tensor linear_recurrence(at::Tensor a, at::Tensor b, int64_t dim);

// `t` moved one step along `dim`, with `first` in the place that falls empty.
at::Tensor shifted(const at::Tensor& t, int64_t dim, const at::Scalar& first);

at::Tensor cumprod_tangent(
    const at::Tensor& self,
    const at::Tensor& self_t,
    const at::Tensor& result,
    int64_t dim);

at::Tensor logcumsumexp_tangent(
    const at::Tensor& self,
    const at::Tensor& self_t,
    const at::Tensor& result,
    int64_t dim);

} // namespace torch::autograd::generated::details
