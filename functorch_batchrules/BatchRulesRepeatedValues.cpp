#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/native/Differentiation.h>
#include <c10/util/ScopeExit.h>

// Hands a singular value or eigenvalue decomposition to the Python package repeated_values if a
// transform differentiates it and a second derivative may follow. See NOTE [ Repeated values ]
// there. Every other call stays in C++.

namespace at::functorch {
namespace {

const Tensor& without_wrappers(const Tensor& t) {
  if (const auto* batched = maybeGetBatchedImpl(t)) {
    return without_wrappers(batched->value());
  }
  const auto* wrapper = maybeGetTensorWrapper(t);
  return wrapper ? without_wrappers(wrapper->value()) : t;
}

// The Python handler calls the same operators, and must get the usual kernels.
thread_local bool is_in_handler = false;

bool needs_handler(const Tensor& A) {
  const auto order = is_in_handler ? 0 : native::transform_order(A);
  return (order > 1 || (order == 1 && native::is_differentiated(without_wrappers(A)))) &&
      A.dim() >= 2 && A.sym_numel() > 0;
}

// Leaves the arguments on the stack.
std::vector<IValue> call_handler(const RuleCall& call) {
  static const auto handler =
      c10::Dispatcher::singleton().findSchemaOrThrow("_repeated_values::decompose", "");
  c10::impl::GenericList arguments(c10::AnyType::get());
  for (const auto i : c10::irange(call.op.schema().arguments().size())) {
    arguments.push_back(call[i]);
  }
  torch::jit::Stack stack{call.op.schema().name(), arguments};
  is_in_handler = true;
  const auto restore = c10::make_scope_exit([] { is_in_handler = false; });
  handler.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return stack[0].toListRef().vec();
}

} // namespace

void front_mode::spectral_decomposition(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RuleCall call{op, {}, stack};
  if (!needs_handler(call[0].toTensor())) {
    return dynamicLayerFrontFallback(op, stack);
  }
  const auto results = call_handler(call);
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->insert(stack->end(), results.begin(), results.end());
}

// The arguments begin with self, ord and dim. The handler returns a stand-in for self.
void front_mode::spectral_norm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RuleCall call{op, {}, stack};
  const auto order = call[1].toScalar();
  const auto type = call[0].toTensor().scalar_type();
  // The operator itself refuses the other arguments.
  if ((order.equal(2) || order.equal(-2)) && call[2].toListRef().size() == 2 &&
      !isReducedFloatingType(type) && needs_handler(call[0].toTensor())) {
    call[0] = call_handler(call)[0];
  }
  run_composite(op, stack);
}

} // namespace at::functorch
