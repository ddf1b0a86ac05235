#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/autograd/FunctionsOrders.h>

namespace torch::autograd::generated::details {

// The part of `t` that passes through the term of logaddexp that exceeds the other by `lead`.
// Unlike a quotient of exponentials, it has finite derivatives however far apart the terms are.
inline at::Tensor share_of(const at::Tensor& t, const at::Tensor& lead) {
  const auto weight = lead.sigmoid();
  return at::where(weight.eq(0), 0, t) * weight;
}

} // namespace torch::autograd::generated::details
