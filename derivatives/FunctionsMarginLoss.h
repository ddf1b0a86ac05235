#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// A loss's backward is grad_output times `slopes`. This is its gradient in grad_output.
at::Tensor
margin_scale_vjp(const at::Tensor& grad, const at::Tensor& slopes, const at::Tensor& grad_output);

// The gradient of multi_margin_loss_backward in the scores.
at::Tensor margin_scores_vjp(
    const at::Tensor& grad,
    const at::Tensor& grad_output,
    const at::Tensor& scores,
    const at::Tensor& target,
    const at::Scalar& p,
    const at::Scalar& margin,
    const std::optional<at::Tensor>& weight,
    int64_t reduction);

} // namespace torch::autograd::generated::details
