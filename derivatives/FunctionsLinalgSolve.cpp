#include <torch/csrc/autograd/FunctionsLinalgSolve.h>

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

namespace torch::autograd::generated::details {

using at::Tensor;

namespace {

constexpr c10::complex<double> kI{0, 1};

Tensor inverse_of(const Tensor& A) {
  return std::get<0>(at::linalg_inv_ex(A));
}

} // namespace

bool SavedLU::is_transformed() const {
  return A.key_set().has_any(c10::DispatchKeySet(
      {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper}));
}

bool SavedLU::serves_forward() const {
  return !is_transformed() && !(at::GradMode::is_enabled() && A.requires_grad());
}

bool SavedLU::serves_backward() const {
  return !is_transformed() && !at::GradMode::is_enabled() && !A._fw_grad(/*level=*/0).defined();
}

Tensor SavedLU::solve_forward(const Tensor& B, bool left) const {
  return serves_forward() ? at::linalg_lu_solve(LU, pivots, B, left, /*adjoint=*/transposed)
                          : std::get<0>(at::linalg_solve_ex(A, B, left));
}

Tensor SavedLU::solve_backward(const Tensor& B, bool left) const {
  return serves_backward() ? at::linalg_lu_solve(LU, pivots, B, left, /*adjoint=*/!transposed)
                           : std::get<0>(at::linalg_solve_ex(A.mH(), B, left));
}

Tensor scaled_identity(const Tensor& g, const Tensor& A) {
  // Column-major, as the solvers want it.
  return g.unsqueeze(-1).expand_symint(A.sym_sizes().slice(0, A.dim() - 1)).diag_embed().mT();
}

// A X = B gives A dX = dB - dA X.
Tensor
solve_jvp(const SavedLU& saved, const Tensor& dA, const Tensor& dB, const Tensor& X, bool left) {
  const at::NoTF32Guard disable_tf32;
  if (X.dim() < saved.A.dim()) {
    return solve_jvp(saved, dA, dB.unsqueeze(-1), X.unsqueeze(-1), left).squeeze(-1);
  }
  return saved.solve_forward(dB - (left ? dA.matmul(X) : X.matmul(dA)), left);
}

std::tuple<Tensor, Tensor> solve_vjp(
    const SavedLU& saved,
    const Tensor& grad,
    const Tensor& X,
    bool left,
    std::array<bool, 2> wanted) {
  if (!grad.defined()) {
    return {};
  }
  const at::NoTF32Guard disable_tf32;
  if (X.dim() < saved.A.dim()) {
    auto [grad_A, grad_B] = solve_vjp(saved, grad.unsqueeze(-1), X.unsqueeze(-1), left, wanted);
    return {std::move(grad_A), grad_B.squeeze(-1)};
  }
  const Tensor grad_B = saved.solve_backward(grad, left);
  if (!wanted[0]) {
    return {Tensor(), grad_B};
  }
  return {(left ? grad_B.matmul(X.mH()) : X.mH().matmul(grad_B)).neg(), grad_B};
}

// log det A = logabsdet + i arg(sign) changes by tr(A^-1 dA). Under a transform there are usually
// many tangents or cotangents to one A, and they share its inverse.
std::tuple<Tensor, Tensor> logdet_jvp(const SavedLU& saved, const Tensor& dA, const Tensor& sign) {
  const Tensor trace = saved.is_transformed() ? inverse_of(saved.A).mT().mul(dA).sum({-2, -1})
                                              : saved.solve_forward(dA).diagonal(0, -2, -1).sum(-1);
  if (!trace.is_complex()) {
    return {at::zeros_like(sign), trace};
  }
  return {at::imag(trace) * (sign * kI), at::real(trace)};
}

Tensor logdet_vjp(
    const SavedLU& saved,
    const Tensor& grad_sign,
    const Tensor& grad_logabsdet,
    const Tensor& sign) {
  Tensor g = grad_logabsdet;
  if (sign.is_complex() && grad_sign.defined()) {
    const Tensor turn = at::imag(grad_sign.conj() * sign) * -kI;
    g = g.defined() ? g + turn : turn;
  }
  if (!g.defined()) {
    return {};
  }
  g = g.to(sign.scalar_type());
  return saved.is_transformed() ? inverse_of(saved.A).mH().mul(g.unsqueeze(-1).unsqueeze(-1))
                                : saved.solve_backward(scaled_identity(g, saved.A));
}

} // namespace torch::autograd::generated::details
