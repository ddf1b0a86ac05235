#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

template <auto upsample, typename... Scales>
Tensor upsample_images(const Tensor& self, SymIntArrayRef output_size, Scales... scales) {
  return with_folded([&](const Tensor& x) { return upsample(x, output_size, scales...); }, self);
}

template <auto backward, typename... Scales>
Tensor upsample_backward(
    const Tensor& grad,
    SymIntArrayRef output_size,
    SymIntArrayRef input_size,
    Scales... scales) {
  const auto run = [&](const Tensor& g) {
    return backward(g, output_size, prepend(g.sym_size(0), input_size.slice(1)), scales...);
  };
  return with_folded(run, grad);
}

Tensor affine_grid_generator(const Tensor& theta, SymIntArrayRef size, bool align_corners) {
  TORCH_CHECK(
      theta.dim() == 3 && !size.empty() && theta.sym_size(0) == size[0],
      "affine_grid: expected a batch of matrices for size ", size, ", but got theta of shape ",
      theta.sym_sizes());
  const auto run = [&](const Tensor& t) {
    return at::affine_grid_generator_symint(
        t, prepend(t.sym_size(0), size.slice(1)), align_corners);
  };
  return with_folded(run, theta);
}

Tensor native_channel_shuffle(const Tensor& self, c10::SymInt groups) {
  return with_folded(
      [&](const Tensor& x) { return at::native_channel_shuffle_symint(x, groups); }, self);
}

using Scale = std::optional<double>;

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl(
      "_upsample_nearest_exact1d",
      like_eager(upsample_images<&ATEN_FN(_upsample_nearest_exact1d), Scale>));
  m.impl(
      "_upsample_nearest_exact2d",
      like_eager(upsample_images<&ATEN_FN(_upsample_nearest_exact2d), Scale, Scale>));
  m.impl(
      "_upsample_nearest_exact3d",
      like_eager(upsample_images<&ATEN_FN(_upsample_nearest_exact3d), Scale, Scale, Scale>));
  m.impl(
      "_upsample_nearest_exact1d_backward",
      upsample_backward<&ATEN_FN(_upsample_nearest_exact1d_backward), Scale>);
  m.impl(
      "_upsample_nearest_exact2d_backward",
      upsample_backward<&ATEN_FN(_upsample_nearest_exact2d_backward), Scale, Scale>);
  m.impl(
      "_upsample_nearest_exact3d_backward",
      upsample_backward<&ATEN_FN(_upsample_nearest_exact3d_backward), Scale, Scale, Scale>);
  m.impl("affine_grid_generator", like_eager(affine_grid_generator, Autocast::Parts));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("native_channel_shuffle", like_eager(functorch::native_channel_shuffle));
  register_composites(
      m,
      {"_upsample_nearest_exact1d.vec", "_upsample_nearest_exact2d.vec",
       "_upsample_nearest_exact3d.vec", "affine_grid_generator_backward"});
}

} // namespace at::functorch
