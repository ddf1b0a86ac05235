#pragma once

#include <ATen/core/Tensor.h>

// Forward mode gives each constant operand a ZeroTensor for its tangent, so these are hot. Each
// returns an undefined tensor for what it leaves to the general kernel.

namespace at::native {

// With no run of the operator on the meta device, which Python implements.
TORCH_API Tensor zero_tensor_product(const Tensor& self, const Tensor& other);
TORCH_API Tensor zero_tensor_quotient(const Tensor& self, const Tensor& other);
TORCH_API Tensor zero_tensor_sum(const Tensor& self, const Tensor& other, const Scalar& alpha);

// An alias of a fake tensor's storage would be an ordinary tensor on the meta device.
TORCH_API Tensor fake_zero_tensor_view(const Tensor& self, SymIntArrayRef size);

} // namespace at::native
