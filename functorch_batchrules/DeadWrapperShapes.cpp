#include <ATen/functorch/TensorWrapper.h>
#include <torch/library.h>

// A tensor that is made inside grad or jvp and kept stays in a dead TensorWrapper, which has its
// own copy of the sizes and strides. An operator that changes those in place reaches only the
// tensor inside, so these kernels bring the copy up to date.

namespace at::functorch {
namespace {

void reshape_through_wrapper(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<std::ptrdiff_t>(op.schema().arguments().size());
  const Tensor self = first->toTensor();
  for (auto x = first; x != stack->end(); ++x) {
    if (const auto* wrapper = x->isTensor() ? maybeGetTensorWrapper(x->toTensor()) : nullptr) {
      *x = Tensor(wrapper->value());
    }
  }
  op.callBoxed(stack);
  if (auto* wrapper = maybeGetTensorWrapper(self)) {
    wrapper->refreshMetadata();
  }
  stack->back() = self;
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchGradWrapper, m) {
  for (const char* name :
       {"as_strided_", "resize_", "resize_as_", "set_", "set_.source_Storage",
        "set_.source_Storage_storage_offset", "set_.source_Tensor",
        "set_.source_Tensor_storage_offset", "swapaxes_", "swapdims_", "squeeze_", "squeeze_.dim",
        "squeeze_.dims", "t_", "transpose_", "unsqueeze_"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<reshape_through_wrapper>());
  }
}

} // namespace at::functorch
