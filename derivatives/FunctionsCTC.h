#pragma once

#include <ATen/ATen.h>

namespace torch::autograd::generated::details {

// Whether a second derivative in `log_probs` may be asked for. Under torch.func only another
// transform counts, so that a model's parameters do not make a first derivative slow.
bool ctc_needs_graph(const at::Tensor& log_probs);

// The gradient of each sequence's loss, in differentiable operations.
at::Tensor ctc_slopes(
    const at::Tensor& log_probs,
    const at::Tensor& targets,
    const at::Tensor& input_lengths,
    const at::Tensor& target_lengths,
    int64_t blank);
at::Tensor ctc_slopes(
    const at::Tensor& log_probs,
    const at::Tensor& targets,
    at::IntArrayRef input_lengths,
    at::IntArrayRef target_lengths,
    int64_t blank);

// _ctc_loss_backward, in a form that can be differentiated.
template <typename Lengths>
at::Tensor ctc_vjp(
    const at::Tensor& grad,
    const at::Tensor& log_probs,
    const at::Tensor& targets,
    const Lengths& input_lengths,
    const Lengths& target_lengths,
    const at::Tensor& losses,
    const at::Tensor& log_alpha,
    int64_t blank,
    bool zero_infinity) {
  const bool with_graph = ctc_needs_graph(log_probs);
  const auto seen = [&](const at::Tensor& t) { return with_graph ? t.detach() : t; };
  at::Tensor slopes = at::_ctc_loss_backward(
      at::ones_like(losses), seen(log_probs), targets, input_lengths, target_lengths, seen(losses),
      log_alpha.detach(), blank, zero_infinity);
  if (with_graph) {
    // The kernel's values, with the derivatives of the formula.
    const auto formula = ctc_slopes(log_probs, targets, input_lengths, target_lengths, blank);
    slopes = slopes + at::where(losses.isfinite().unsqueeze(1), formula - formula.detach(), 0);
  }
  return slopes * grad.unsqueeze(1);
}

} // namespace torch::autograd::generated::details
