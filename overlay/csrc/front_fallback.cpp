// Stands in for the series' calls of VmapRuns.h and HugePageAdvice.h, in the fallback at the front
// of the transform stack.

#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/VmapRuns.h>
#include <c10/core/impl/HugePageAdvice.h>

#include "fallbacks.h"

namespace torch_batchrules {
namespace {

constexpr auto kFront = c10::DispatchKey::FuncTorchDynamicLayerFrontMode;

const c10::KernelFunction* stock = nullptr;

} // namespace
} // namespace torch_batchrules

void at::functorch::dynamicLayerFrontFallback(
    const c10::OperatorHandle& op,
    torch::jit::Stack* stack) {
  const c10::HugePageAdviceGuard huge_pages;
  watch_call(op, stack, [](const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    torch_batchrules::stock->callBoxed(op, DispatchKeySet(torch_batchrules::kFront), stack);
  });
}

void torch_batchrules::install_front_fallback() {
  stock = new c10::KernelFunction(c10::TypedOperatorHandle<Registrar>::take_fallback(kFront));
  (new torch::Library(torch::Library::IMPL, "_", kFront, __FILE__, __LINE__))
      ->fallback(
          torch::CppFunction::makeFromBoxedFunction<&at::functorch::dynamicLayerFrontFallback>());
}
