#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

// What the rest of functorch sees of NOTE [ Runs of a vmap ].

namespace at::functorch {

using BoxedFunction = void (*)(const c10::OperatorHandle&, torch::jit::Stack*);

// Every call that reaches the front of the transform stack. `run` gives it to the innermost level.
void watch_call(const c10::OperatorHandle& op, torch::jit::Stack* stack, BoxedFunction run);

// Whether the memory of `tensor` was allocated during the present run of the vmap at `level`.
bool was_made_in_run(const Tensor& tensor, int64_t level);

// For a rule that needs one value of a mapped tensor for all samples. Returns that value, unmapped.
// If the samples disagree, it is that of the group with which the run goes on. Returns nothing if
// they disagree and nobody would run the other groups. `reader` names the operator, for errors.
std::optional<Tensor> read_for_all_samples(const std::string& reader, const Tensor& value);

// For such a rule: its operand, in which the samples that have left the group copy one that has
// not.
Tensor without_riders(const Tensor& operand);

} // namespace at::functorch
