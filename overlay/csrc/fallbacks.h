#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

// Only a TypedOperatorHandle may read an operator's table, or take a fallback away.
template <>
class c10::TypedOperatorHandle<torch_batchrules::Registrar> {
 public:
  static KernelFunction kernel(const OperatorHandle& op, DispatchKey key) {
    return op.operatorDef_->op.lookup(DispatchKeySet(key));
  }

  static KernelFunction take_fallback(DispatchKey key) {
    const auto with_no_row = Dispatcher::singleton().findSchemaOrThrow("aten::sin", "");
    auto fallback = kernel(with_no_row, key);
    Dispatcher::singleton().deregisterFallback_(key);
    return fallback;
  }
};
