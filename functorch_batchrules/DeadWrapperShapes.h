#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace at::functorch {

// A tensor that is made inside grad or jvp and kept stays in a dead TensorWrapper, which has its
// own copy of the sizes and strides. An operator that changes those, in place or through `out`,
// reaches only the tensor inside. Make this object before such a call, and refresh it afterwards.
class DeadWrapperShapes {
 public:
  DeadWrapperShapes(const c10::OperatorHandle& op, const torch::jit::Stack& stack);

  // Updates the sizes and strides of each dead wrapper that the call could write into.
  void refresh() const;

 private:
  void add(const IValue& argument);

  // A wrapper comes before the one that it holds.
  std::vector<Tensor> written_;
};

} // namespace at::functorch
