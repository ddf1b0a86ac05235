#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/FunctionsOrders.h>

namespace torch::autograd::generated::details {

// The running products of `x` along `dim`, which begin anew wherever `continues` is false.
at::Tensor running_products(const at::Tensor& x, const at::Tensor& continues, int64_t dim);

// `t` moved one step along `dim`, with `first` in the place that falls empty.
at::Tensor shifted(const at::Tensor& t, int64_t dim, const at::Scalar& first);

at::Tensor cumprod_tangent(
    const at::Tensor& self,
    const at::Tensor& self_t,
    const at::Tensor& result,
    int64_t dim);

at::Tensor logcumsumexp_tangent(const at::Tensor& self, const at::Tensor& self_t, int64_t dim);

// Linear in `grad`, so it has its derivatives where that is zero too.
at::Tensor logcumsumexp_vjp(const at::Tensor& grad, const at::Tensor& self, int64_t dim);

} // namespace torch::autograd::generated::details
