#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelper.h>
#include <ATen/functorch/TensorWrapper.h>

namespace at::functorch {

// `self.data = from` asks this first. It would give self the dispatch keys of a wrapper, though not
// the wrapper's fields, which the next operator would then read.
bool front_mode::may_assign_data(const Tensor& self, const Tensor& from) {
  TORCH_CHECK(
      !isBatchedTensor(self) && !isBatchedTensor(from),
      "mutating directly with `.data` under vmap transform is not allowed.");
  TORCH_CHECK(
      !maybeGetTensorWrapper(from),
      "mutating directly with `.data` inside functorch transform is not allowed: the new value was "
      "computed under grad, vjp or jvp. Assign it outside the transform, or pass it to the module "
      "with torch.func.functional_call");
  return native::_has_compatible_shallow_copy_type(self, from);
}

// A wrapper can outlive its transform.
TORCH_LIBRARY_IMPL(aten, FuncTorchGradWrapper, m) {
  m.impl("_has_compatible_shallow_copy_type", front_mode::may_assign_data);
}

} // namespace at::functorch
