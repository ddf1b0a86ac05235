#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// The inputs of attention, or their tangents. The mask may be undefined.
struct AttentionInputs {
  at::Tensor query, key, value, mask;
};

struct AttentionCall {
  AttentionInputs inputs;
  bool is_causal;
  std::optional<double> scale;
  // The formulas cannot know a kernel's dropout mask, and refuse any but zero.
  double dropout_p = 0;
  // Whether a causal mask has the last query see the last key, or the first only the first.
  bool ends_aligned = false;
};

at::Tensor attention_jvp(const AttentionCall& call, const AttentionInputs& tangents);

at::Tensor attention_mask_vjp(const AttentionCall& call, const at::Tensor& grad);

// The tangents of the gradients of query, key and value.
std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_backward_jvp(
    const AttentionCall& call,
    const at::Tensor& grad_out,
    const at::Tensor& grad_out_t,
    const AttentionInputs& tangents);

// The same, and that of the mask's.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> biased_attention_backward_jvp(
    const AttentionCall& call,
    const at::Tensor& grad_out,
    const at::Tensor& grad_out_t,
    const AttentionInputs& tangents);

// The gradients of grad_out, query, key, value and the mask, from those of the backward's three or
// four results.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>
attention_backward_vjp(const AttentionCall& call, const at::Tensor& grad_out, at::TensorList grads);

// The first four of those.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> unbiased_attention_backward_vjp(
    const AttentionCall& call,
    const at::Tensor& grad_out,
    at::TensorList grads);

// Reads only the result, which is zero, and not NaN, where everything is masked.
at::Tensor safe_softmax_jvp(const at::Tensor& result, const at::Tensor& self_t, int64_t dim);

} // namespace torch::autograd::generated::details
