#pragma once

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/forward_grad.h>

namespace torch::autograd::generated::details {

// False in a plain backward pass, whose results have no derivatives. There a formula need be right
// only in value.
inline bool may_be_differentiated() {
  return at::GradMode::is_enabled() || ForwardADLevel::try_get_by_idx(0) != nullptr;
}

} // namespace torch::autograd::generated::details
