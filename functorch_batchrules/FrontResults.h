#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace at::functorch {

// Adjusts the result of a call that a grad or a jvp has just run, so that it is what eager code
// has:
// - Under nested jvps a formula can give a new tensor a ZeroTensor as its tangent, and a later
//   in-place operator on that tensor would raise. No tangent means the same, so it is dropped.
// - detach_ acts on the innermost level's wrapper alone. The tensor inside is detached as well.
void finish_results(const c10::OperatorHandle& op, torch::jit::Stack* stack);

} // namespace at::functorch
