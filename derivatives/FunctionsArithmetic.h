#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/Differentiation.h>

namespace torch::autograd::generated::details {

// A Python number takes no part in type promotion, but its zero tangent is a tensor of doubles,
// which does whenever the other operand has no dimensions either.
inline at::Tensor in_type_of(const at::Tensor& output, const at::Tensor& tangent) {
  return output.dim() == 0 ? tangent.to(output.scalar_type()) : tangent;
}

// A tangent's graph saves the quotient, which many backward formulas go on to mask in place.
inline at::Tensor safe_to_save(const at::Tensor& quotient, const at::Tensor& other_t) {
  return at::native::is_differentiated(other_t) ? quotient.clone() : quotient;
}

inline at::Tensor scaled_by(const at::Scalar& alpha, const at::Tensor& t) {
  return !alpha.isSymbolic() && !alpha.isComplex() && alpha.toDouble() == 1 ? t : t * alpha;
}

} // namespace torch::autograd::generated::details
