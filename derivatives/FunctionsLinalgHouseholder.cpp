#include <torch/csrc/autograd/FunctionsLinalgHouseholder.h>

#include <ATen/ATen.h>
#include <c10/util/irange.h>

namespace torch::autograd::generated::details {

using at::Tensor;

// Q = H_1 ... H_k with H_i = I - tau_i v_i v_i^H. The reflectors are applied one by one under the
// product rule, which inverts none of them and reads only inputs.
Tensor ormqr_jvp(
    const MovingReflectors& Q,
    const Tensor& other,
    const Tensor& dother,
    bool left,
    bool transpose) {
  if (!left) {
    return ormqr_jvp(Q, other.mH(), dother.mH(), /*left=*/true, !transpose).mH();
  }
  const at::NoTF32Guard disable_tf32;
  const auto& stored = Q.vectors;
  const Tensor V =
      stored.tril(-1) + at::eye_symint(stored.sym_size(-2), stored.sym_size(-1), stored.options());
  const Tensor dV = Q.dvectors.tril(-1);
  const auto count = Q.tau.sym_size(-1).guard_int(__FILE__, __LINE__);
  Tensor C = other;
  Tensor dC = dother;
  for (const auto step : c10::irange(count)) {
    const auto i = transpose ? step : count - 1 - step;
    const auto coefficient = [&](const Tensor& all) {
      const Tensor t = all.narrow(-1, i, 1).unsqueeze(-1);
      return transpose ? t.conj() : t;
    };
    const Tensor v = V.narrow(-1, i, 1);
    const Tensor dv = dV.narrow(-1, i, 1);
    const Tensor tau = coefficient(Q.tau);
    const Tensor overlap = v.mH().matmul(C);
    const Tensor doverlap = dv.mH().matmul(C) + v.mH().matmul(dC);
    dC = dC - dv * (tau * overlap) - v * (coefficient(Q.dtau) * overlap + tau * doverlap);
    C = C - v * (tau * overlap);
  }
  return count > 0 ? dC : dC.clone();
}

Tensor orgqr_jvp(const MovingReflectors& Q) {
  const auto& V = Q.vectors;
  const Tensor identity = at::eye_symint(V.sym_size(-2), V.sym_size(-1), V.options());
  return ormqr_jvp(
      Q, identity, at::zeros_symint(V.sym_sizes(), V.options()), /*left=*/true,
      /*transpose=*/false);
}

} // namespace torch::autograd::generated::details
