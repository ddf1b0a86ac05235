#include <ATen/native/NormStatistics.h>

#include <ATen/TensorOperators.h>
#include <ATen/native/Differentiation.h>

#include <numeric>

namespace at::native {

Standardised
standardise(const Tensor& input, const Tensor& mean, const Tensor& rstd, IntArrayRef dims) {
  SymDimVector shape(input.sym_sizes());
  for (const auto d : dims) {
    shape[d] = 1;
  }
  auto centred = input - mean.detach().reshape_symint(shape);
  auto scale = rstd.detach().reshape_symint(shape);
  if (is_differentiated(input)) {
    const auto change_of_mean = [&](const Tensor& t) {
      const auto average = t.mean(dims, /*keepdim=*/true);
      return average - average.detach();
    };
    centred = centred - change_of_mean(centred);
    // rstd^-2 is the variance plus a constant, so it grows by the variance's change.
    scale = scale * (1 + change_of_mean((centred * scale).square())).rsqrt();
  }
  return {centred * scale, scale};
}

DimVector layer_norm_dims(const Tensor& input, size_t normalized_rank) {
  DimVector dims(normalized_rank);
  std::iota(dims.begin(), dims.end(), input.dim() - static_cast<int64_t>(normalized_rank));
  return dims;
}

DimVector batch_norm_dims(const Tensor& input) {
  DimVector dims(input.dim() - 1, 0);
  std::iota(dims.begin() + 1, dims.end(), 2);
  return dims;
}

} // namespace at::native
