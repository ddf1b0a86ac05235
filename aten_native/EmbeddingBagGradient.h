#pragma once

#include <ATen/core/Tensor.h>

namespace at::native {

// Which rows of a table go into which bag of embedding_bag, and how. The gradients are made of
// operators that can be mapped and differentiated, as those of the backward kernels cannot.
struct TORCH_API Bags {
  static constexpr int64_t kSum = 0, kMean = 1, kMax = 2;

  Tensor indices, offsets, sizes, maximum_indices;
  int64_t mode;
  int64_t padding_idx;
  bool scale_grad_by_freq;

  // The bag of each index. Those past the end of the last bag get the number of bags, or more.
  Tensor bag_of_each() const;

  Tensor table_gradient(
      const Tensor& grad,
      const std::optional<Tensor>& weights,
      const c10::SymInt& rows) const;
  Tensor weights_gradient(const Tensor& grad, const Tensor& table) const;
};

} // namespace at::native
