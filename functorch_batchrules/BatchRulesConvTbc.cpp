#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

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

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("conv_tbc", like_eager(conv_tbc));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("conv_tbc_backward", like_eager(conv_tbc_backward));
}

} // namespace at::functorch
