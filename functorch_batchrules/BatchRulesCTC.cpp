#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/functorch/TensorOfList.h>

// The samples join the minibatch, which is dimension 1 of log_probs and 0 of everything else.
// Concatenated targets join in the same way.

namespace at::functorch {
namespace {

// The overloads that take tensors of lengths want them on the device of the scores.
Tensor as_lengths(const Tensor& lengths, const Tensor& log_probs) {
  return lengths.reshape(-1).to(log_probs.device());
}

Tensor as_lengths(IntArrayRef lengths, const Tensor& log_probs) {
  return tensor_of_list(lengths, kLong).to(log_probs.device());
}

// The kernel trusts these, and what lies past one sample's end is now another sample.
void check_targets(const Tensor& log_probs, const Tensor& targets, const Tensor& lengths) {
  TORCH_CHECK(log_probs.dim() == 3, "ctc_loss: expected log_probs of shape (T, N, C) or (T, C)");
  TORCH_CHECK(
      targets.dim() == 1 || targets.dim() == 2, "ctc_loss: expected 1 to 2 dimensions for targets");
  TORCH_CHECK(
      lengths.sym_size(0) == log_probs.sym_size(1), "target_lengths must be of size batch_size");
  auto valid = targets.ge(0) & targets.lt(log_probs.sym_size(2));
  if (targets.dim() == 1) {
    check_all(
        lengths.sum().eq(targets.sym_size(0)),
        "ctc_loss: expected concatenated targets to have size sum(target_lengths) at dimension 0");
  } else {
    const auto positions = at::arange(targets.sym_size(1), targets.options());
    valid = valid | positions.ge(lengths.unsqueeze(1));
  }
  check_all(valid, "ctc_loss: a target is not in the range of log_probs' classes");
}

template <typename Lengths>
std::tuple<Tensor, Tensor> ctc_loss(
    const Tensor& log_probs,
    const Tensor& targets,
    Lengths input_lengths,
    Lengths target_lengths,
    int64_t blank,
    bool zero_infinity) {
  const auto lengths = as_lengths(target_lengths, log_probs);
  check_targets(log_probs, targets, lengths);
  const auto run = [&](const Tensor& rows, const auto&... rest) {
    return at::_ctc_loss(rows.transpose(0, 1), rest..., blank, zero_infinity);
  };
  return with_folded(
      run, log_probs.transpose(0, 1), targets, as_lengths(input_lengths, log_probs), lengths);
}

template <typename Lengths>
Tensor ctc_loss_backward(
    const Tensor& grad,
    const Tensor& log_probs,
    const Tensor& targets,
    Lengths input_lengths,
    Lengths target_lengths,
    const Tensor& neg_log_likelihood,
    const Tensor& log_alpha,
    int64_t blank,
    bool zero_infinity) {
  const auto run = [&](const Tensor& g, const Tensor& rows, const auto&... rest) {
    return at::_ctc_loss_backward(
               g, rows.transpose(0, 1), rest.contiguous()..., blank, zero_infinity)
        .transpose(0, 1);
  };
  return with_folded(
             run, grad, log_probs.transpose(0, 1), targets, as_lengths(input_lengths, log_probs),
             as_lengths(target_lengths, log_probs), neg_log_likelihood, log_alpha)
      .transpose(0, 1);
}

template <typename Lengths>
bool never_cudnn(const Tensor&, const Tensor&, Lengths, Lengths, int64_t) {
  return false;
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("_ctc_loss", guarding(ctc_loss<IntArrayRef>, shared_elements));
  m.impl("_ctc_loss.Tensor", guarding(ctc_loss<const Tensor&>, shared_elements));
  m.impl("_ctc_loss_backward", guarding(ctc_loss_backward<IntArrayRef>));
  m.impl("_ctc_loss_backward.Tensor", guarding(ctc_loss_backward<const Tensor&>));
  m.impl("_use_cudnn_ctc_loss", never_cudnn<IntArrayRef>);
  m.impl("_use_cudnn_ctc_loss.Tensor", never_cudnn<const Tensor&>);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("ctc_loss.IntList", guarding(run_composite));
  m.impl("ctc_loss.Tensor", guarding(run_composite));
}

} // namespace at::functorch
