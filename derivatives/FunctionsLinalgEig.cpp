#include <torch/csrc/autograd/FunctionsLinalgEig.h>

#include <ATen/ATen.h>

namespace torch::autograd::generated::details {

using at::Tensor;

// In the eigenbasis, the diagonal of dA moves the values, and the rest mixes the vectors.
std::tuple<Tensor, Tensor>
eigenpairs_jvp(const Tensor& dA, const Tensor& L, const Tensor& V, bool hermitian) {
  const at::NoTF32Guard disable_tf32;
  const auto P =
      hermitian ? V.mH().matmul(dA).matmul(V) : at::linalg_solve(V, dA.to(V.dtype()).matmul(V));
  // A division by the zero gaps on the diagonal would leave NaN in this formula's own gradient.
  const auto same = at::eye_symint(L.sym_size(-1), L.options().dtype(at::kBool));
  const auto gaps = (L.unsqueeze(-2) - L.unsqueeze(-1)).masked_fill(same, 1);
  const auto dV = V.matmul((P / gaps).masked_fill(same, 0));
  const auto dL = P.diagonal(0, -2, -1);
  if (hermitian) {
    return {at::real(dL), dV};
  }
  return {dL, dV - V * at::real((V.conj() * dV).sum(-2, /*keepdim=*/true))};
}

} // namespace torch::autograd::generated::details
