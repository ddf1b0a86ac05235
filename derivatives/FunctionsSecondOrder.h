#pragma once

#include <ATen/functorch/TensorWrapper.h>
#include <ATen/native/Differentiation.h>

namespace torch::autograd::generated::details {

// Whether a gradient made from `operands` may be differentiated. The first is an input that the
// node saved. torch.func.grad records its own backward pass, but makes no use of that, so it is
// left out.
inline bool differentiated_again(at::TensorList operands) {
  const auto* own = at::functorch::maybeGetTensorWrapper(operands[0]);
  return std::any_of(operands.begin(), operands.end(), [&](const at::Tensor& t) {
    const auto* wrapper = at::functorch::maybeGetTensorWrapper(t);
    const bool own_level = own && own->is_alive() && wrapper && wrapper->level() == own->level();
    return at::native::is_differentiated(own_level ? wrapper->value() : t);
  });
}

} // namespace torch::autograd::generated::details
