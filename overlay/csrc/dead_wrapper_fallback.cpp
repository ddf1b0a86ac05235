// Stands in for the series' use of DeadWrapperShapes.h in the fallback for dead TensorWrappers.

#include <ATen/functorch/DeadWrapperShapes.h>

#include "fallbacks.h"

namespace torch_batchrules {
namespace {

constexpr auto kKey = c10::DispatchKey::FuncTorchGradWrapper;

const c10::KernelFunction* stock = nullptr;

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::functorch::DeadWrapperShapes shapes(op, *stack);
  stock->callBoxed(op, c10::DispatchKeySet(kKey), stack);
  shapes.refresh();
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchGradWrapper, m) {
  stock = new c10::KernelFunction(c10::TypedOperatorHandle<Registrar>::take_fallback(kKey));
  (new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__))
      ->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

} // namespace torch_batchrules
