#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

enum class LogBase { E, Two };

// t / (1 + base^lag): the part of `t` that passes through the term of logaddexp that lies `lag`
// below the other. Its derivatives are finite however far apart the terms are.
at::Tensor share_of(const at::Tensor& t, const at::Tensor& lag, LogBase base);

} // namespace torch::autograd::generated::details
