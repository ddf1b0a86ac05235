#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

struct ScatterReduceCall {
  at::Tensor self;
  int64_t dim;
  at::Tensor index, src;
  std::string_view reduce;
  bool include_self;
  at::Tensor result;
};

std::tuple<at::Tensor, at::Tensor> scatter_reduce_vjp(
    const ScatterReduceCall& call,
    const at::Tensor& grad);

at::Tensor scatter_reduce_tangent(
    const ScatterReduceCall& call,
    const at::Tensor& self_t,
    const at::Tensor& src_t);

} // namespace torch::autograd::generated::details
