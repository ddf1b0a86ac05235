// Since 2.14, torch has a kernel for to_dense at the front of the transform stack. It serves
// oneDNN's tensors under grad. Under jvp it drops the tangent, and under vmap it raises.

#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/native/Differentiation.h>

#include "fallbacks.h"

namespace at::functorch {

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  constexpr auto kKey = DispatchKey::FuncTorchDynamicLayerFrontMode;
  const auto to_dense = c10::Dispatcher::singleton().findSchemaOrThrow("aten::to_dense", "");
  if (!to_dense.hasKernelForDispatchKey(kKey)) {
    return;
  }
  const auto stock = c10::TypedOperatorHandle<torch_batchrules::Registrar>::kernel(to_dense, kKey);
  m.impl("to_dense", as_kernel([stock](const c10::OperatorHandle& op, torch::jit::Stack* stack) {
           const auto& self = torch::jit::peek(*stack, 0, op.schema().arguments().size());
           if (native::innermost(self.toTensor()).is_mkldnn()) {
             return stock.callBoxed(op, DispatchKeySet(kKey), stack);
           }
           dynamicLayerFrontFallback(op, stack);
         }));
}

} // namespace at::functorch
