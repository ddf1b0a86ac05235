#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <tuple>

namespace torch::autograd::generated::details {

// NOTE [ Saved LU factors ]
// det, slogdet and solve save the LU factors of A, which are not differentiable. A formula that
// reads them is right in value, but whatever differentiates it in turn sees a constant. So they are
// a shortcut for plain tensors only. Under a function transform some outer level may differentiate,
// and `transposed`, which is decided by A's strides, may differ between logical and physical
// layout.
struct SavedLU {
  at::Tensor A;
  at::Tensor LU;
  at::Tensor pivots;
  // Whether these are the factors of A^T.
  bool transposed;

  bool is_transformed() const;
  // Whether a forward or a backward formula may read the factors.
  bool serves_forward() const;
  bool serves_backward() const;

  // The solution of A X = B (or X A = B), and of the same with A^H. B is a matrix of at least A's
  // rank. Both read the factors where they may, and are not finite where A is singular.
  at::Tensor solve_forward(const at::Tensor& B, bool left = true) const;
  at::Tensor solve_backward(const at::Tensor& B, bool left = true) const;
};

// Whether the kernels factor A^T in place of A, which saves them a transposing copy.
inline bool factors_transpose(const at::Tensor& A) {
  return A.is_contiguous() && !A.is_complex();
}

// g I, for matrices like A.
at::Tensor scaled_identity(const at::Tensor& g, const at::Tensor& A);

at::Tensor solve_jvp(
    const SavedLU& saved,
    const at::Tensor& dA,
    const at::Tensor& dB,
    const at::Tensor& X,
    bool left);
std::tuple<at::Tensor, at::Tensor> solve_vjp(
    const SavedLU& saved,
    const at::Tensor& grad,
    const at::Tensor& X,
    bool left,
    std::array<bool, 2> wanted);

std::tuple<at::Tensor, at::Tensor>
logdet_jvp(const SavedLU& saved, const at::Tensor& dA, const at::Tensor& sign);
at::Tensor logdet_vjp(
    const SavedLU& saved,
    const at::Tensor& grad_sign,
    const at::Tensor& grad_logabsdet,
    const at::Tensor& sign);

} // namespace torch::autograd::generated::details
