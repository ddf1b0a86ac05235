#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/FunctionsOrders.h>

namespace torch::autograd::generated::details {

// The derivatives of layer and batch norm's backward, in a form that can be differentiated again;
// see NOTE [ Saved statistics ].

struct NormBackwardCall {
  at::Tensor grad_out, input;
  std::optional<at::Tensor> weight, mean, rstd;
};

// `grads` are those of the backward's three results. Returns those of input, weight and grad_out.
std::tuple<at::Tensor, at::Tensor, at::Tensor> layer_norm_backward_vjp(
    const NormBackwardCall& call,
    at::TensorList grads,
    c10::SymIntArrayRef normalized_shape);

std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm_backward_vjp(
    const NormBackwardCall& call,
    at::TensorList grads,
    const std::optional<at::Tensor>& running_mean,
    const std::optional<at::Tensor>& running_var,
    bool training,
    double eps);

} // namespace torch::autograd::generated::details
