#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

// Shared images are sampled at more points, and shared points in more channels.
template <auto sample>
Tensor grid_sampler(
    const Tensor& input,
    const Tensor& grid,
    int64_t interpolation,
    int64_t padding,
    bool align_corners) {
  const auto run = [&](const Tensor& x, const Tensor& points) {
    return sample(x, points, interpolation, padding, align_corners);
  };
  TORCH_CHECK(
      input.dim() >= 4 && input.dim() == grid.dim(),
      "grid_sampler(): expected input and grid with the same number of dimensions, 4 or 5, but got "
      "input with sizes ",
      input.sym_sizes(), " and grid with sizes ", grid.sym_sizes());
  if (is_mapped(input) == is_mapped(grid)) {
    return with_folded(run, input, grid);
  }
  const bool images = is_mapped(input);
  const auto widened = [&](const Tensor& t) {
    const auto wide = t.transpose(0, 1).flatten(1, 2);
    const int64_t dim = images ? 1 : 2;
    return (images ? run(wide, grid) : run(input, wide))
        .unflatten_symint(dim, {t.sym_size(0), t.sym_size(2)})
        .movedim(dim, 0);
  };
  return with_batch_dim(widened, images ? input : grid);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("grid_sampler_2d", like_eager(grid_sampler<&ATEN_FN(grid_sampler_2d)>));
  m.impl("grid_sampler_3d", like_eager(grid_sampler<&ATEN_FN(grid_sampler_3d)>));
}

} // namespace at::functorch
