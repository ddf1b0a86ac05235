#include <torch/csrc/autograd/FunctionsNormBackward.h>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/native/NormStatistics.h>

namespace torch::autograd::generated::details {

using at::Tensor;

namespace {

Tensor widened(const Tensor& t) {
  return t.to(at::toOpMathType(t.scalar_type()));
}

void accumulate(Tensor& sum, const Tensor& term) {
  sum = sum.defined() ? sum + term : term;
}

// With y the standardised input and r its rstd, y's Jacobian is the symmetric map
//   J u = r (u - mean(u) - y mean(y u)),
// or r u if the statistics are constant, which empty `dims` stands for. The backward returns
// J (g w), sum(g y) and sum(g). With a, b and c for their gradients, this differentiates
//   <a, J (g w)> + <b, g y> + <c, g>.
// `shape` lines the parameters up with the input.
std::tuple<Tensor, Tensor, Tensor> backward_vjp(
    const NormBackwardCall& call,
    at::TensorList grads,
    const at::native::Standardised& standardised,
    at::IntArrayRef dims,
    c10::SymIntArrayRef shape) {
  const auto &y = standardised.values, &r = standardised.rstd;
  c10::SymInt count = 1;
  for (const auto d : dims) {
    count *= y.sym_size(d);
  }
  const auto mean = [&](const Tensor& t) { return t.sum(dims, /*keepdim=*/true) / count; };
  const auto J = [&](const Tensor& u) {
    return dims.empty() ? r * u : r * (u - mean(u) - y * mean(y * u));
  };
  const auto lined_up = [&](const Tensor& t) { return t.reshape_symint(shape); };
  const auto weight = call.weight.value_or(Tensor());
  const auto times_weight = [&](const Tensor& t) {
    return weight.defined() ? t * lined_up(weight) : t;
  };
  const auto g = widened(call.grad_out);

  Tensor to_input, to_weight, to_grad;
  if (grads[0].defined()) {
    const auto a = widened(grads[0]), Ja = J(a);
    to_grad = times_weight(Ja);
    if (weight.defined()) {
      to_weight = (g * Ja).sum_to_size_symint(shape).reshape_symint(weight.sym_sizes());
    }
    if (!dims.empty()) {
      const auto u = times_weight(g);
      to_input = -r * (y * mean(u * Ja) + Ja * mean(y * u) + J(u) * mean(y * a));
    }
  }
  if (grads[1].defined()) {
    accumulate(to_input, J(g * lined_up(grads[1])));
    accumulate(to_grad, y * lined_up(grads[1]));
  }
  if (grads[2].defined()) {
    accumulate(to_grad, lined_up(grads[2]).expand_symint(y.sym_sizes()));
  }
  return {to_input, to_weight, to_grad};
}

at::native::Standardised standardised(const NormBackwardCall& call, at::IntArrayRef dims) {
  return at::native::standardise(
      widened(call.input), widened(call.mean.value()), widened(call.rstd.value()), dims);
}

} // namespace

std::tuple<Tensor, Tensor, Tensor> layer_norm_backward_vjp(
    const NormBackwardCall& call,
    at::TensorList grads,
    c10::SymIntArrayRef normalized_shape) {
  const auto dims = at::native::layer_norm_dims(call.input, normalized_shape.size());
  return backward_vjp(call, grads, standardised(call, dims), dims, normalized_shape);
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_backward_vjp(
    const NormBackwardCall& call,
    at::TensorList grads,
    const std::optional<Tensor>& running_mean,
    const std::optional<Tensor>& running_var,
    bool training,
    double eps) {
  c10::SymDimVector shape(call.input.dim(), 1);
  shape[1] = call.input.sym_size(1);
  if (training) {
    const auto dims = at::native::batch_norm_dims(call.input);
    return backward_vjp(call, grads, standardised(call, dims), dims, shape);
  }
  const auto rstd = (widened(running_var.value()) + eps).rsqrt().reshape_symint(shape);
  const auto y = (call.input - widened(running_mean.value()).reshape_symint(shape)) * rstd;
  return backward_vjp(call, grads, {y, rstd}, {}, shape);
}

} // namespace torch::autograd::generated::details
