#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>
#include <ATen/functorch/BatchRulesHelper.h>
#include <ATen/functorch/DynamicLayer.h>

#include <algorithm>
#include <numeric>

// The double backward of layer and batch norm reads a saved mean and deviation, which have no
// derivative, so it cannot be differentiated again. Under two or more derivative transforms, where
// it could be, the norms are written out instead.

namespace at::functorch {
namespace {

using Optional = const std::optional<Tensor>&;

bool is_higher_order(const Tensor& input) {
  const auto differentiates = [](const DynamicLayer& layer) {
    return layer.key() == TransformType::Grad || layer.key() == TransformType::Jvp;
  };
  const auto& layers = getDynamicLayerStack();
  return std::count_if(layers.begin(), layers.end(), differentiates) >= 2 && !input.is_nested();
}

// `fused` is the operator's own result. Computing it has checked the arguments, and has updated the
// running statistics. `shape` lines the parameters up with the input.
Tensor written_out(
    const Tensor& fused,
    const Tensor& input,
    IntArrayRef dims,
    SymIntArrayRef shape,
    Optional weight,
    Optional bias,
    double eps) {
  const Tensor x = input.to(toOpMathType(input.scalar_type()));
  const Tensor centred = x - x.mean(dims, /*keepdim=*/true);
  Tensor y = centred * (centred.square().mean(dims, /*keepdim=*/true) + eps).rsqrt();
  y = weight && weight->defined() ? y * weight->reshape_symint(shape) : y;
  y = bias && bias->defined() ? y + bias->reshape_symint(shape) : y;
  return y.to(fused.scalar_type());
}

Tensor layer_norm(
    const Tensor& input,
    SymIntArrayRef shape,
    Optional weight,
    Optional bias,
    double eps,
    bool cudnn) {
  // A kernel at the front of the transform stack runs ahead of autocast, so it applies its policy.
  const auto device = input.device().type();
  const bool in_float = device != kCPU && autocast::is_autocast_available(device) &&
      autocast::is_autocast_enabled(device);
  const auto cast = [&](const auto& t) {
    return in_float ? autocast::cached_cast(kFloat, t, device) : t;
  };
  const Tensor fused =
      native::layer_norm_symint(cast(input), shape, cast(weight), cast(bias), eps, cudnn);
  if (!is_higher_order(input)) {
    return fused;
  }
  DimVector dims(shape.size());
  std::iota(dims.begin(), dims.end(), -static_cast<int64_t>(dims.size()));
  return written_out(fused, input, dims, shape, weight, bias, eps);
}

Tensor batch_norm(
    const Tensor& input,
    Optional weight,
    Optional bias,
    Optional running_mean,
    Optional running_var,
    bool training,
    double momentum,
    double eps,
    bool cudnn) {
  const Tensor fused = native::batch_norm(
      input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn);
  // An empty input has no statistics, and need not even have channels.
  if (!training || !is_higher_order(input) || input.sym_numel() == 0) {
    return fused;
  }
  DimVector dims(input.dim() - 1, 0);
  std::iota(dims.begin() + 1, dims.end(), 2);
  SymDimVector shape(input.dim(), 1);
  shape[1] = input.sym_size(1);
  return written_out(fused, input, dims, shape, weight, bias, eps);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("layer_norm", layer_norm);
  m.impl("batch_norm", batch_norm);
}

} // namespace at::functorch
