#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch::autograd::impl {

// Runs an operator that has no forward formula, and gives its results their tangents. A backward
// formula is linear in the incoming gradient, so its own backward is the forward derivative.
TORCH_API void forward_by_transposed_backward(const c10::OperatorHandle& op, jit::Stack* stack);

} // namespace torch::autograd::impl
