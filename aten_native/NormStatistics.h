#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

namespace at::native {

// NOTE [ Saved statistics ]
// Layer and batch norm save a mean and a reciprocal deviation, which have no derivative. Whatever
// differentiates a formula that reads them sees two constants, and is silently wrong.
struct Standardised {
  // (input - mean) * rstd
  Tensor values;
  // With the input's rank.
  Tensor rstd;
};

// Has the values that the saved statistics give, and the derivatives of those of `input`.
TORCH_API Standardised
standardise(const Tensor& input, const Tensor& mean, const Tensor& rstd, IntArrayRef dims);

// The dimensions that each norm averages over.
TORCH_API DimVector layer_norm_dims(const Tensor& input, size_t normalized_rank);
TORCH_API DimVector batch_norm_dims(const Tensor& input);

} // namespace at::native
