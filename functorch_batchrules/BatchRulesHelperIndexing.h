#pragma once

#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {

inline void check_long(const char* name, const Tensor& index) {
  TORCH_CHECK(
      index.scalar_type() == kLong, name, "(): Expected a long tensor for index, but got ",
      index.scalar_type());
}

inline void check_index_vector(const char* name, const Tensor& index) {
  TORCH_CHECK_INDEX(
      index.dim() <= 1, name, "(): Index is supposed to be a vector, but got dim: ", index.dim());
}

// A vector, reshaped to run along `dim` of a tensor of that rank.
inline Tensor along(const Tensor& vector, int64_t dim, int64_t rank) {
  return pad_rank(vector, rank).movedim(-1, dim);
}

} // namespace at::functorch
