#pragma once

#include <ATen/core/Tensor.h>

namespace torch::autograd::generated::details {

// A product of Householder reflectors in the form that geqrf returns, and its tangent.
struct MovingReflectors {
  at::Tensor vectors, tau;
  at::Tensor dvectors, dtau;
};

at::Tensor ormqr_jvp(
    const MovingReflectors& Q,
    const at::Tensor& other,
    const at::Tensor& dother,
    bool left,
    bool transpose);
at::Tensor orgqr_jvp(const MovingReflectors& Q);

} // namespace torch::autograd::generated::details
