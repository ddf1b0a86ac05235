#include <ATen/native/ForeignSubclasses.h>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Differentiation.h>

namespace at::native {

bool is_foreign_subclass(const Tensor& t) {
  const Tensor& plain = innermost(t);
  if (!plain.key_set().has(DispatchKey::Python)) {
    return false;
  }
  // Only Python can see the class, so torch/_functorch/graphs/export/stock_forms.py answers.
  const auto ask = c10::Dispatcher::singleton().findSchema({"_vmap::runs_every_operator", ""});
  if (!ask) {
    return true;
  }
  // Inside a list of Any the tensor is not an operand, so the subclass is not offered this call.
  c10::impl::GenericList list(c10::AnyType::get());
  list.push_back(plain);
  torch::jit::Stack stack{list};
  ask->redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return !stack[0].toBool();
}

} // namespace at::native
