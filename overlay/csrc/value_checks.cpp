// Stands in for the series' edits to quantile and istft, which check values with at::equal. Inside
// those two, and only there, `equal` answers for all samples at once.

#include <ATen/functorch/BatchRulesSamples.h>
#include <c10/util/ScopeExit.h>

namespace at::functorch {
namespace {

using Verdict = Tensor (*)(const Tensor&);
thread_local Verdict verdict = nullptr;

bool equal(const Tensor& self, const Tensor& other) {
  TORCH_CHECK(
      verdict,
      "Batching rule not implemented for aten::equal: vmap cannot return a Python bool that "
      "depends on the data. Use (a == b).all()");
  return verdict(self.eq(other)).item<bool>();
}

template <Verdict chosen>
void with_verdict(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto restore = c10::make_scope_exit([old = verdict] { verdict = old; });
  verdict = chosen;
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("equal", equal);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  using torch::CppFunction;
  m.impl("quantile", CppFunction::makeFromBoxedFunction<&with_verdict<at::_is_all_true>>());
  m.impl("nanquantile", CppFunction::makeFromBoxedFunction<&with_verdict<at::_is_all_true>>());
  m.impl("istft", CppFunction::makeFromBoxedFunction<&with_verdict<at::_is_any_true>>());
}

} // namespace at::functorch
