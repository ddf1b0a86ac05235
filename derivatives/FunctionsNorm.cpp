#include <torch/csrc/autograd/FunctionsNorm.h>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

namespace torch::autograd::generated::details {

using at::Tensor;

// The mean and deviation that the kernels return have no derivative, so they are recomputed.

namespace {

// The normalised input and its tangent.
using Normalised = std::pair<Tensor, Tensor>;

Normalised normalise(const NormDuals& x, at::IntArrayRef dims, double eps) {
  const auto type = at::toOpMathType(x.input.scalar_type());
  const auto mean = [&](const Tensor& t) { return t.mean(dims, /*keepdim=*/true); };
  const auto input = x.input.to(type), t = x.input_t.to(type);
  const auto centred = input - mean(input);
  const auto scale = (mean(centred * centred) + eps).rsqrt();
  const auto y = centred * scale;
  return {y, (t - mean(t) - y * mean(y * t)) * scale};
}

// `shaped` lines a parameter up with the input.
template <typename Shape>
Tensor affine_tangent(const NormDuals& x, const Normalised& normalised, Shape shaped) {
  auto [y, result] = normalised;
  if (x.weight.defined()) {
    result = result * shaped(x.weight) + y * shaped(x.weight_t);
  }
  return (x.bias_t.defined() ? result + shaped(x.bias_t) : result).to(x.input.scalar_type());
}

} // namespace

Tensor layer_norm_tangent(const NormDuals& x, c10::SymIntArrayRef normalized_shape, double eps) {
  at::DimVector dims(normalized_shape.size());
  std::iota(dims.begin(), dims.end(), -static_cast<int64_t>(dims.size()));
  return affine_tangent(x, normalise(x, dims, eps), [](const Tensor& t) { return t; });
}

Tensor batch_norm_tangent(
    const NormDuals& x,
    const std::optional<Tensor>& running_mean,
    const std::optional<Tensor>& running_var,
    bool training,
    double eps) {
  c10::SymDimVector shape(x.input.dim(), 1);
  shape[1] = x.input.sym_size(1);
  const auto by_channel = [&](const Tensor& t) { return t.reshape_symint(shape); };
  if (training) {
    at::DimVector dims(x.input.dim() - 1, 0);
    std::iota(dims.begin() + 1, dims.end(), 2);
    return affine_tangent(x, normalise(x, dims, eps), by_channel);
  }
  const auto &mean = running_mean.value(), &variance = running_var.value();
  TORCH_CHECK(
      !mean._fw_grad(/*level=*/0).defined() && !variance._fw_grad(/*level=*/0).defined(),
      "batch_norm is not differentiable wrt running_mean and running_var");
  const auto scale = by_channel((variance + eps).rsqrt());
  return affine_tangent(x, {(x.input - by_channel(mean)) * scale, x.input_t * scale}, by_channel);
}

} // namespace torch::autograd::generated::details
