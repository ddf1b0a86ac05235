#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DeadWrapperShapes.h>
#include <ATen/functorch/TensorWrapper.h>

namespace at::functorch {

DeadWrapperShapes::DeadWrapperShapes(
    const c10::OperatorHandle& op,
    const torch::jit::Stack& stack) {
  const auto& parameters = op.schema().arguments();
  for (const auto i : c10::irange(parameters.size())) {
    if (const auto* alias = parameters[i].alias_info(); alias && alias->isWrite()) {
      add(stack[stack.size() - parameters.size() + i]);
    }
  }
}

void DeadWrapperShapes::add(const IValue& argument) {
  if (argument.isList()) {
    for (const auto& element : argument.toListRef()) {
      add(element);
    }
  } else if (argument.isTensor()) {
    const Tensor& tensor = argument.toTensor();
    if (const auto* wrapper = maybeGetTensorWrapper(tensor)) {
      if (!wrapper->is_alive()) {
        written_.push_back(tensor);
      }
      add(wrapper->value());
    } else if (const auto* batched = maybeGetBatchedImpl(tensor)) {
      add(batched->value());
    }
  }
}

void DeadWrapperShapes::refresh() const {
  for (auto tensor = written_.rbegin(); tensor != written_.rend(); ++tensor) {
    maybeGetTensorWrapper(*tensor)->refreshMetadata();
  }
}

} // namespace at::functorch
