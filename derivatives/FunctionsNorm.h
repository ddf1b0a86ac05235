#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// A normalisation's arguments and their tangents. All but the input's may be undefined.
struct NormDuals {
  at::Tensor input, input_t, weight, weight_t, bias_t;
};

at::Tensor layer_norm_tangent(const NormDuals& x, c10::SymIntArrayRef normalized_shape, double eps);

at::Tensor batch_norm_tangent(
    const NormDuals& x,
    const std::optional<at::Tensor>& running_mean,
    const std::optional<at::Tensor>& running_var,
    bool training,
    double eps);

} // namespace torch::autograd::generated::details
