#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace at::functorch {

// Adjusts the arguments of a call that has reached the front of the transform stack, so that the
// levels below accept what eager code does:
// - A tensor that has outlived nested transforms, such as a cached table, has several dead
//   TensorWrappers, of which the interpreters look through only one. All are removed.
// - An operator on a device takes a tensor with no dimensions from the CPU, as it takes a number.
//   With a batch dim that tensor is a number no more, so it is moved to the device.
void prepare_arguments(const c10::OperatorHandle& op, torch::jit::Stack* stack);

} // namespace at::functorch
