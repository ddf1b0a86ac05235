#include <ATen/OpMathType.h>
#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesSamples.h>

// Layers that come apart into operators with rules.

namespace at::functorch {
namespace {

// Each operand lacks the dimensions in its `expand`. The samples become one more, the last, so that
// the others keep their numbers.
Tensor trilinear(
    const Tensor& i1,
    const Tensor& i2,
    const Tensor& i3,
    IntArrayRef expand1,
    IntArrayRef expand2,
    IntArrayRef expand3,
    IntArrayRef sumdim,
    int64_t unroll_dim) {
  const auto rank = i1.dim() + static_cast<int64_t>(expand1.size());
  const auto wrapped = [&](IntArrayRef dims) {
    return c10::fmap(dims, [&](int64_t d) { return maybe_wrap_dim(d, rank); });
  };
  const Samples samples({i1, i2, i3});
  const auto operand = [&](const Tensor& t) {
    return is_mapped(t) ? samples.stacked(t).movedim(0, -1) : t;
  };
  const auto absent = [&](const Tensor& t, IntArrayRef expand) {
    auto dims = wrapped(expand);
    dims.insert(dims.end(), !is_mapped(t), rank);
    return dims;
  };
  const auto result = at::_trilinear(
      operand(i1), operand(i2), operand(i3), absent(i1, expand1), absent(i2, expand2),
      absent(i3, expand3), wrapped(sumdim), unroll_dim);
  return samples.logical(result.movedim(-1, 0).contiguous());
}

// A step of the kernel holds an element for each of the outer operands', in every sample.
int64_t shared_outer_elements(TensorList tensors) {
  return shared_elements({tensors[0], tensors[2]});
}

Tensor conv_tbc(const Tensor& self, const Tensor& weight, const Tensor& bias, int64_t pad) {
  TORCH_CHECK(self.dim() == 3, "Input must have 3 dims: time, batch, in_channel");
  TORCH_CHECK(
      weight.dim() == 3,
      "Weight tensor must have 3 dims: kernel_width, in_channels, out_channels.");
  return at::conv1d(self.permute({1, 2, 0}), weight.permute({2, 1, 0}), bias, 1, pad)
      .permute({2, 0, 1});
}

std::tuple<Tensor, Tensor, Tensor> conv_tbc_backward(
    const Tensor& grad,
    const Tensor& input,
    const Tensor& weight,
    const Tensor& /*bias*/,
    int64_t pad) {
  const auto windows =
      at::constant_pad_nd(input, {0, 0, 0, 0, pad, pad}).unfold(0, weight.size(0), 1);
  return {
      at::conv_transpose1d(grad.permute({1, 2, 0}), weight.permute({2, 1, 0}), {}, 1, pad)
          .permute({2, 0, 1}),
      at::einsum("tbik,tbo->kio", {windows, grad}), grad.flatten(0, 1).sum(0)};
}

Tensor native_channel_shuffle(const Tensor& self, c10::SymInt groups) {
  return with_folded(
      [&](const Tensor& x) { return at::native_channel_shuffle_symint(x, groups); }, self);
}

Tensor glu_jvp(const Tensor& glu, const Tensor& x, const Tensor& dx, int64_t dim) {
  const auto gate = x.chunk(2, dim)[1].sigmoid();
  const auto halves = dx.chunk(2, dim);
  return halves[0] * gate + glu * (1 - gate) * halves[1];
}

std::tuple<Tensor, Tensor> weight_norm_interface(const Tensor& v, const Tensor& g, int64_t dim) {
  TORCH_CHECK(
      g.scalar_type() == v.scalar_type(), "expected scalar type ", v.scalar_type(), " but found ",
      g.scalar_type());
  const auto norms = at::norm_except_dim(v.to(toOpMathType(v.scalar_type())), 2, dim);
  return {(v * (g / norms)).to(v.scalar_type()), norms};
}

std::tuple<Tensor, Tensor> weight_norm_interface_backward(
    const Tensor& grad,
    const Tensor& v,
    const Tensor& g,
    const Tensor& norms,
    int64_t dim) {
  const auto type = toOpMathType(v.scalar_type());
  TORCH_CHECK(
      norms.scalar_type() == type, "expected scalar type ", type, " but found ",
      norms.scalar_type());
  return native::_weight_norm_differentiable_backward(grad, v, g, norms, dim);
}

using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using Optional = const std::optional<Tensor>&;

template <bool update, typename Statistic>
FourTensors batch_norm(
    const Tensor& input,
    Optional weight,
    Optional bias,
    Statistic running_mean,
    Statistic running_var,
    double momentum,
    double eps) {
  return std::tuple_cat(
      at::native_batch_norm(input, weight, bias, running_mean, running_var, update, momentum, eps),
      std::make_tuple(at::empty({0}, input.options().dtype(kByte))));
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_no_training(
    const Tensor& input,
    Optional weight,
    Optional bias,
    const Tensor& running_mean,
    const Tensor& running_var,
    double momentum,
    double eps) {
  return at::native_batch_norm(
      input, weight, bias, running_mean, running_var, false, momentum, eps);
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_backward(
    const Tensor& grad,
    const Tensor& input,
    const Tensor& weight,
    Optional running_mean,
    Optional running_var,
    Optional mean,
    Optional invstd,
    bool update,
    double eps,
    std::array<bool, 3> mask,
    const Tensor& /*reserve*/) {
  // The rule for that divides by the number of samples.
  TORCH_CHECK(
      Samples({grad, input, weight}).size() > 0,
      "vmap: batch_norm_backward needs at least one sample");
  return at::native_batch_norm_backward(
      grad, input, weight, running_mean, running_var, mean, invstd, update, eps, mask);
}

// rrelu draws its slopes with an operator that honours vmap's `randomness`, and only in training.
Tensor rrelu_with_noise(
    const Tensor& self,
    Tensor& noise,
    const Scalar& lower,
    const Scalar& upper,
    bool training,
    std::optional<Generator> generator) {
  const auto low = lower.toDouble(), high = upper.toDouble();
  TORCH_CHECK(low <= high, "Lower bound should be less than or equal to the upper bound");
  TORCH_CHECK(
      !noise.defined() || noise.sym_sizes() == self.sym_sizes(),
      "noise tensor shape must match self tensor shape. Got self.shape = ", self.sym_sizes(),
      " noise.shape = ", noise.sym_sizes());
  if (!training) {
    return at::leaky_relu(self, (low + high) / 2);
  }
  TORCH_CHECK(
      !noise.defined() || noise.scalar_type() == self.scalar_type(), "expected scalar type ",
      self.scalar_type(), " but found ", noise.scalar_type());
  const auto drawn = at::rand_symint(self.sym_sizes(), std::move(generator), self.options());
  const auto slopes = at::where(self.le(0), low + (high - low) * drawn, 1);
  if (noise.defined()) {
    noise.copy_(slopes);
  }
  return self * slopes;
}

template <typename... Options>
Tensor rrelu(const Tensor& self, Options... options) {
  Tensor no_noise;
  return functorch::rrelu_with_noise(self, no_noise, options...);
}

template <auto functional, typename... Arguments>
Tensor& in_place(Tensor& self, Arguments... arguments) {
  return self.copy_(functional(self.clone(), arguments...));
}

template <typename... Options, typename Library>
void register_rrelu(Library& m) {
  m.impl("rrelu", rrelu<Options...>);
  m.impl("rrelu_", in_place<&rrelu<Options...>, Options...>);
  m.impl("rrelu_with_noise", rrelu_with_noise);
  m.impl("rrelu_with_noise_", in_place<&rrelu_with_noise, Tensor&, Options...>);
}

} // namespace

Tensor front_mode::weight_norm(const Tensor& v, const Tensor& g, int64_t dim) {
  return v * (g / at::norm_except_dim(v, 2, dim));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("_trilinear", in_groups(trilinear, shared_outer_elements, Autocast::Parts));
  m.impl("conv_tbc", like_eager(conv_tbc));
  m.impl("glu_jvp", like_eager(glu_jvp));
  m.impl("_weight_norm_interface", like_eager(weight_norm_interface));
  m.impl("_weight_norm_interface_backward", like_eager(weight_norm_interface_backward));
  m.impl("_batch_norm_with_update", batch_norm<true, Tensor&>);
  m.impl("_batch_norm_no_update", batch_norm<false, Optional>);
  m.impl("_native_batch_norm_legit_no_training", batch_norm_no_training);
  m.impl("batch_norm_backward", like_eager(batch_norm_backward));
  OP_DECOMPOSE(glu_backward_jvp);
  OP_DECOMPOSE(rrelu_with_noise_backward);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  register_rrelu<const Scalar&, const Scalar&, bool, std::optional<Generator>>(m);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("native_channel_shuffle", like_eager(functorch::native_channel_shuffle));
  m.impl("conv_tbc_backward", like_eager(conv_tbc_backward));
  for (const char* name :
       {"_weight_norm_differentiable_backward", "bilinear",
        "infinitely_differentiable_gelu_backward", "mish_backward", "norm_except_dim"}) {
    m.impl(name, composite_kernel());
  }
}

} // namespace at::functorch
