#pragma once

#include <ATen/ATen.h>

// Converts between pdist's list of pairs and cdist's matrix of them.

namespace at::native {

// Where pdist's pairs lie in the flattened matrix of n points.
inline Tensor pair_positions(int64_t n, const Tensor& like) {
  const auto pairs = at::triu_indices(n, n, 1, like.options().dtype(kLong));
  return pairs[0] * n + pairs[1];
}

inline Tensor condensed_pairs(const Tensor& square) {
  return square.flatten().index_select(0, pair_positions(square.size(0), square));
}

// Symmetric, with zeros on the diagonal.
inline Tensor square_pairs(const Tensor& condensed, int64_t n) {
  const auto half = condensed.new_zeros(n * n)
                        .index_copy(0, pair_positions(n, condensed), condensed)
                        .view({n, n});
  return half + half.t();
}

// _pdist_backward, from operators that can be mapped and differentiated.
inline Tensor pdist_gradient(const Tensor& grad, const Tensor& x, double p, const Tensor& pdist) {
  const auto n = x.size(0);
  return at::_cdist_gradient(square_pairs(grad, n), x, x, p, square_pairs(pdist.detach(), n));
}

} // namespace at::native
