#include <torch/csrc/autograd/FunctionsMarginLoss.h>

#include <ATen/ATen.h>

namespace torch::autograd::generated::details {

using at::Tensor;

Tensor margin_scale_vjp(const Tensor& grad, const Tensor& slopes, const Tensor& grad_output) {
  const Tensor rows = at::atleast_1d(at::where(slopes.eq(0), 0, slopes * grad)).sum(-1);
  return (grad_output.sym_numel() == 1 ? rows.sum() : rows).reshape_symint(grad_output.sym_sizes());
}

// With p = 2, each violated margin adds the square of the gap between its score and the target's.
Tensor margin_scores_vjp(
    const Tensor& grad,
    const Tensor& grad_output,
    const Tensor& scores,
    const Tensor& target,
    const at::Scalar& p,
    const at::Scalar& margin,
    const std::optional<Tensor>& weight,
    int64_t reduction) {
  if (p.toInt() == 1 || scores.sym_numel() == 0) {
    return at::zeros_like(scores);
  }
  const Tensor x = at::atleast_2d(scores), u = at::atleast_2d(grad), y = target.reshape({-1, 1});
  const Tensor is_target = at::arange(x.sym_size(1), y.options()).eq(y);
  const Tensor violated = (x - x.gather(1, y) + margin).gt(0) & ~is_target;
  const Tensor gaps = at::where(violated, u - u.gather(1, y), 0);
  Tensor scale = grad_output.reshape({-1, 1}) * 2 / x.sym_size(1);
  scale = reduction == at::Reduction::Mean ? scale / x.sym_size(0) : scale;
  scale = weight && weight->defined() ? scale * weight->take(y) : scale;
  return (at::where(is_target, -gaps.sum(1, true), gaps) * scale).view_symint(scores.sym_sizes());
}

} // namespace torch::autograd::generated::details
