#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <functional>

// NOTE [ Autocast and transforms ]
// Batch rules and front-mode kernels both run before autocast's dispatch key. Left alone, they
// would miss their own operator's policy, and the operators that they call would each apply theirs.

namespace at::functorch {

using BoxedRule = std::function<void(const c10::OperatorHandle&, torch::jit::Stack*)>;

inline BoxedRule boxed(BoxedRule rule) {
  return rule;
}

// A SymInt parameter also fits a schema that has int.
template <
    typename Result,
    typename... Arguments,
    typename = std::enable_if_t<
        !std::is_same_v<void(Arguments...), void(const c10::OperatorHandle&, torch::jit::Stack*)>>>
BoxedRule boxed(Result (*rule)(Arguments...)) {
  return [kernel = c10::KernelFunction::makeFromUnboxedRuntimeFunction(rule)](
             const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    TORCH_INTERNAL_ASSERT(
        op.schema().arguments().size() == sizeof...(Arguments), "the rule does not fit ",
        op.schema());
    kernel.callBoxed(op, DispatchKeySet(), stack);
  };
}

// Runs the operator's own CompositeImplicitAutograd kernel.
void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// The defined tensors among a call's arguments, those in lists too.
std::vector<Tensor> tensors_among(ArrayRef<IValue> arguments);

// On a device where the operator has a policy, the first two apply it and cast nothing further.
// They differ where it has none.
enum class Autocast {
  // Nothing is cast, as in an eager kernel that does its own arithmetic.
  Whole,
  // The operators that the rule calls apply their policies, as in an eager composite.
  Parts,
  // The rule does all its casting itself.
  ByRule,
};

BoxedRule with_autocast(BoxedRule rule, Autocast policy);

torch::CppFunction as_kernel(BoxedRule rule);

} // namespace at::functorch
