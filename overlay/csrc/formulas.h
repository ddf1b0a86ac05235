#pragma once

// The formulas of the overlay's own entries. libtorch exports none of its formulas, so where the
// series mends a few lines of one, the overlay needs the whole of it.

#include <ATen/core/grad_mode.h>
#include <ATen/native/Differentiation.h>

#include <cmath>

namespace torch::autograd::generated::details {

using at::Tensor;

// dX = -X dA X, where dA is half_dA plus its conjugate transpose.
inline Tensor
inverse_of_cholesky_jvp(const Tensor& F, const Tensor& dF, const Tensor& X, bool upper) {
  const at::NoTF32Guard disable_tf32;
  const auto half_dA = upper ? dF.mH().matmul(F) : dF.matmul(F.mH());
  const auto half = X.matmul(half_dA).matmul(X);
  return half.add(half.mH()).neg();
}

// In the eigenbasis, the diagonal of dA moves the values, and the rest mixes the vectors.
inline std::tuple<Tensor, Tensor>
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

inline Tensor triangular_solution_jvp(
    const Tensor& X,
    const Tensor& A,
    const Tensor& dA,
    const Tensor& dB,
    bool upper,
    bool transpose,
    bool unitriangular) {
  const at::NoTF32Guard disable_tf32;
  // What the solver does not read of A has no effect.
  const int64_t skip = unitriangular ? 1 : 0;
  const auto read = upper ? dA.triu(skip) : dA.tril(-skip);
  const auto change = dB - (transpose ? read.mT() : read).matmul(X);
  return std::get<0>(at::triangular_solve(change, A, upper, transpose, unitriangular));
}

inline std::tuple<Tensor, Tensor>
euclidean_dist_vjp(const Tensor& grad, const Tensor& x1, const Tensor& x2, const Tensor& result) {
  if (!grad.defined()) {
    return {};
  }
  const auto zero = result.eq(0), pull = (grad / result.masked_fill(zero, 1)).masked_fill(zero, 0);
  return {
      x1 * pull.sum(-1).unsqueeze(-1) - pull.matmul(x2),
      x2 * pull.sum(-2).unsqueeze(-1) - pull.mT().matmul(x1)};
}

// A X = B gives A dX = dB - dA X. B is always a matrix.
inline Tensor cholesky_solution_tangent(
    const Tensor& X,
    const Tensor& F,
    const Tensor& dF,
    const Tensor& dB,
    bool upper) {
  const at::NoTF32Guard disable_tf32;
  const auto half_dA = upper ? dF.mH().matmul(F) : dF.matmul(F.mH());
  return (dB - (half_dA + half_dA.mH()).matmul(X)).cholesky_solve(F, upper);
}

inline Tensor gelu_curvature(const Tensor& x, std::string_view approximate) {
  const double c = std::sqrt(2 / M_PI);
  const auto square = x * x;
  if (approximate != "tanh") {
    return (square / -2).exp() * (2 - square) * (c / 2);
  }
  // gelu is x (1 + tanh u) / 2, with u = c (x + k x^3).
  constexpr double k = 0.044715;
  const auto tanh = (x * (c + c * k * square)).tanh(), du = c + 3 * c * k * square;
  return (1 - tanh * tanh) * (du + 3 * c * k * square - x * tanh * du * du);
}

inline bool is_extreme(std::string_view reduce) {
  return reduce == "amax" || reduce == "amin";
}

// The terms that equal their extreme share its gradient. A NaN's terms all get NaN.
inline std::tuple<Tensor, Tensor> indexed_extreme_vjp(
    const Tensor& grad,
    const Tensor& self,
    int64_t dim,
    const Tensor& index,
    const Tensor& source,
    bool include_self,
    const Tensor& result) {
  if (!grad.defined()) {
    return {};
  }
  const auto at_target = [&](const Tensor& t) { return t.index_select(dim, index); };
  const auto counted = [&](const Tensor& t) {
    return include_self ? t : t.index_fill(dim, index, 0);
  };
  const auto self_wins = counted(self.eq(result)), source_wins = source.eq(at_target(result));
  const auto type = self.scalar_type();
  const auto share = grad / self_wins.to(type).index_add(dim, index, source_wins.to(type));
  const auto to_losers = at::zeros_like(result).masked_fill(result.isnan(), NAN);
  return {
      counted(at::where(self_wins, share, to_losers)),
      at::where(source_wins, at_target(share), at_target(to_losers))};
}

inline Tensor logit_vjp(const Tensor& grad, const Tensor& x, std::optional<double> eps) {
  if (!at::GradMode::is_enabled()) {
    return at::logit_backward(grad, x, eps);
  }
  const auto inside = x.ge(eps.value_or(0)) & x.le(1 - eps.value_or(0));
  const auto p = eps ? at::where(inside, x, 0.5) : x;
  return at::where(inside, grad / (p * (1 - p)), eps ? 0.0 : NAN);
}

// The mean of the tangent, weighted by the exponentials.
inline Tensor
logsumexp_tangent(const Tensor& x, const Tensor& dx, at::IntArrayRef dim, bool keepdim) {
  const auto weights = (x.sym_numel() > 0 ? x - at::real(x).amax(dim, true) : x).exp();
  return (weights * dx).sum(dim, keepdim) / weights.sum(dim, keepdim);
}

inline Tensor mish_vjp(const Tensor& grad, const Tensor& x) {
  if (!at::GradMode::is_enabled()) {
    return at::mish_backward(grad, x);
  }
  // The gate has rounded to one by here, and further out the exponential would overflow.
  const auto gate = x.clamp_max(x.scalar_type() == at::kHalf ? 10 : 40).exp().log1p().tanh();
  return grad * (gate + x * x.sigmoid() * (1 - gate * gate));
}

inline Tensor power_of_number_vjp(
    const Tensor& grad,
    const at::Scalar& base,
    const Tensor& exponent,
    const Tensor& power) {
  const auto logarithm = (exponent.is_complex() ? base.toComplexDouble() : base).log();
  Tensor slope;
  if (base.equal(0.0)) {
    const auto flat = exponent.is_complex() ? at::real(exponent).ge(0) & at::imag(exponent).eq(0)
                                            : exponent.ge(0);
    slope = at::where(flat, 0, power.detach() * logarithm);
  } else {
    slope = power * logarithm;
  }
  const auto gradient = grad * slope.conj();
  return exponent.is_complex() ? gradient : at::real(gradient);
}

// An integer exponent gives a result in the precision of `like`.
inline Tensor power_of_two(const Tensor& exponent, const Tensor& like) {
  const bool whole = at::isIntegralType(exponent.scalar_type(), /*includeBool=*/true);
  return at::pow(2, whole ? exponent.to(c10::toRealValueType(like.scalar_type())) : exponent);
}

inline Tensor ldexp_tangent(
    const Tensor& exponent,
    const Tensor& self_t,
    const Tensor& exponent_t,
    const Tensor& result) {
  const auto scaled = self_t * power_of_two(exponent, result);
  return at::native::is_absent_tangent(exponent_t) ? scaled : scaled + exponent_t * result * M_LN2;
}

} // namespace torch::autograd::generated::details
