#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace at::native {

// NOTE [ Repeated values ]
// A smooth symmetric function f of a matrix's singular values or eigenvalues s is smooth in the
// matrix, also where values repeat. Its Hessian holds (f_i - f_j) / (s_i - s_j), of which the chain
// rule makes 0 / 0 there: the limit depends on f, which no formula of the decomposition can see.
// So under two derivative transforms the repeated values are moved apart by about the square root
// of the precision. The quotient then is its limit to half the digits. A third derivative would
// keep none, and raises. Values that are zero to rounding stay so, which keeps the rank.
//
// Both functions return A itself if it has no such values, or under fewer than two transforms.
TORCH_API Tensor with_distinct_singular_values(const Tensor& A);
TORCH_API Tensor with_distinct_eigenvalues(const Tensor& A, std::string_view uplo);

} // namespace at::native
