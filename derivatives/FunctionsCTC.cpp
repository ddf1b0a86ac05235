#include <torch/csrc/autograd/FunctionsCTC.h>

#include <ATen/functorch/TensorWrapper.h>
#include <ATen/native/Differentiation.h>

// A path runs through the states blank, y_1, blank, ..., y_S, blank. The gradient at a time and a
// class is its probability, less the chance that the path is there, which comes from the
// forward-backward recursion of Graves et al. (2006).

namespace torch::autograd::generated::details {

using at::Tensor;

namespace {

// The logarithm of zero. Minus infinity would make derivatives NaN.
constexpr double kNever = -1e30;

// Each state gets the value of the one `by` places before it.
Tensor shifted(const Tensor& states, int64_t by, const at::Scalar& fill = kNever) {
  return at::constant_pad_nd(states, {by > 0 ? by : 0, by < 0 ? -by : 0}, fill)
      .narrow_symint(-1, by < 0 ? -by : 0, states.sym_size(-1));
}

// The chance to enter each state, from that of being in each a step earlier, or with -1 later.
Tensor arrive(const Tensor& states, const Tensor& may_skip, int64_t direction) {
  const Tensor skipping = at::where(may_skip, shifted(states, 2 * direction), kNever);
  return at::stack({states, shifted(states, direction), skipping}).logsumexp(0);
}

Tensor as_tensor(at::IntArrayRef lengths, const at::TensorOptions& options) {
  return at::stack(c10::fmap(lengths, [&](int64_t n) { return at::full({}, n, options); }));
}

} // namespace

bool ctc_needs_graph(const Tensor& log_probs) {
  if (const auto* own = at::functorch::maybeGetTensorWrapper(log_probs)) {
    return at::native::transform_order(own->value()) > 0;
  }
  return at::native::is_differentiated(log_probs);
}

Tensor ctc_slopes(
    const Tensor& log_probs,
    const Tensor& targets,
    const Tensor& input_lengths,
    const Tensor& target_lengths,
    int64_t blank) {
  const auto whole = log_probs.options().dtype(at::kLong);
  const int64_t steps = log_probs.size(0), longest = std::min(steps, targets.size(-1));
  const Tensor frames = input_lengths.to(whole).reshape({-1, 1});
  const Tensor letters = target_lengths.to(whole).reshape({-1, 1});
  const Tensor state = at::arange(2 * longest + 1, whole), letter = state.floor_divide(2);
  const Tensor first = targets.dim() == 1
      ? letters.cumsum(0) - letters
      : at::arange(targets.size(0), whole).unsqueeze(1) * targets.size(1);
  // Behind the targets stands a blank, for all states that are not a letter.
  const Tensor labels =
      at::constant_pad_nd(targets.to(whole).flatten(), {0, 1}, blank)
          .take(at::where(state.remainder(2).eq(1) & letter.lt(letters), first + letter, -1));
  const Tensor may_skip = labels.ne(blank) & labels.ne(shifted(labels, 2, blank));
  const Tensor may_skip_back = shifted(may_skip, -2, false), in_range = state.le(2 * letters);

  const Tensor active = at::arange(steps, whole).view({-1, 1, 1}).lt(frames);
  const Tensor seen = at::where(active, log_probs, 0).clamp_min(kNever),
               places = labels.expand({steps, -1, -1});
  const auto emitted = at::where(in_range, seen.gather(2, places), kNever).unbind();
  const auto only = [&](const Tensor& allowed) {
    return at::where(allowed & in_range, at::zeros({}, log_probs.options()), kNever);
  };
  const Tensor may_end = only(state.ge(2 * letters - 1));
  std::vector<Tensor> up_to{only(state.lt(2)) + emitted[0]}, after(steps, may_end);
  for (int64_t t = 1; t < steps; ++t) {
    up_to.push_back(arrive(up_to.back(), may_skip, 1) + emitted[t]);
    const int64_t r = steps - 1 - t;
    after[r] = at::where(
        frames.le(r + 1), may_end, arrive(after[r + 1] + emitted[r + 1], may_skip_back, -1));
  }
  const Tensor there = (at::stack(up_to) + at::stack(after)).softmax(-1);
  return at::where(active, seen.exp() - at::zeros_like(seen).scatter_add(2, places, there), 0);
}

Tensor ctc_slopes(
    const Tensor& log_probs,
    const Tensor& targets,
    at::IntArrayRef input_lengths,
    at::IntArrayRef target_lengths,
    int64_t blank) {
  const auto whole = log_probs.options().dtype(at::kLong);
  return ctc_slopes(
      log_probs, targets, as_tensor(input_lengths, whole), as_tensor(target_lengths, whole), blank);
}

} // namespace torch::autograd::generated::details
