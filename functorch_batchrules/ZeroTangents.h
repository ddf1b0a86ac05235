#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace at::functorch {

// Called after an operator at the level of a jvp. Under nested jvps its formula can give a new
// tensor a ZeroTensor as its tangent. That cannot be written to, so a later in-place operator on
// the tensor would raise. Having no tangent means the same, so such a result loses its tangent.
void drop_zero_tangents(const c10::OperatorHandle& op, torch::jit::Stack* stack);

} // namespace at::functorch
