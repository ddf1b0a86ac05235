#include <torch/csrc/autograd/FunctionsDistance.h>

#include <ATen/ATen.h>

namespace torch::autograd::generated::details {

using at::Tensor;

// Where two points coincide, every derivative of their distance is taken to be zero.

namespace {

Tensor differences(const Tensor& x1, const Tensor& x2) {
  return x1.unsqueeze(-2) - x2.unsqueeze(-3);
}

// The derivatives of the p-norm of each pair's difference d.
class Norm {
 public:
  explicit Norm(const PointPairs& pairs) : p_(pairs.p), d_(differences(pairs.x1, pairs.x2)) {
    if (p_ == 0 || d_.sym_numel() == 0) {
      gradient_ = at::zeros_like(d_);
    } else if (p_ == 1) {
      gradient_ = d_.sign();
    } else if (std::isinf(p_)) {
      gradient_ = d_.sign() * d_.abs().eq(d_.abs().amax(-1, /*keepdim=*/true));
    } else {
      coincide_ = d_.eq(0).all(-1, /*keepdim=*/true);
      norm_ = magnitudes(p_, at::ones({}, d_.options()))
                  .sum(-1, true)
                  .masked_fill(coincide_, 1)
                  .pow(1 / p_);
      gradient_ = p_ == 2 ? d_ / norm_ : d_.sign() * magnitudes(p_ - 1, norm_);
      gradient_ = gradient_.masked_fill(coincide_, 0);
    }
  }

  const Tensor& gradient() const {
    return gradient_;
  }

  Tensor along(const Tensor& u) const {
    return (gradient_ * felt(u)).sum(-1);
  }

  Tensor hessian_times(const Tensor& u) const {
    if (!norm_.defined()) {
      return at::zeros_like(d_);
    }
    const auto diagonal = p_ == 2 ? u : u * magnitudes(p_ - 2, norm_);
    return ((diagonal - gradient_ * along(u).unsqueeze(-1)) * (p_ - 1) / norm_)
        .masked_fill(coincide_, 0);
  }

  // `u`, but zero for the coordinates that have no part in a distance.
  Tensor felt(const Tensor& u) const {
    return at::where(norm_.defined() ? coincide_ : gradient_.eq(0), 0, u);
  }

 private:
  // (|d| / unit)^power, and zero where d is.
  Tensor magnitudes(double power, const Tensor& unit) const {
    if (power == 2) {
      return (d_ / unit).square();
    }
    const auto zero = d_.eq(0);
    return (d_.abs().masked_fill(zero, 1) / unit).pow(power).masked_fill(zero, 0);
  }

  double p_;
  Tensor d_, gradient_, coincide_, norm_;
};

Tensor over_distance(const Tensor& t, const Tensor& distance) {
  const auto zero = distance.eq(0);
  return (t / distance.masked_fill(zero, 1)).masked_fill(zero, 0);
}

} // namespace

Tensor cdist_jvp(const PointPairs& pairs, const Tensor& x1_t, const Tensor& x2_t) {
  return Norm(pairs).along(differences(x1_t, x2_t));
}

Tensor cdist_backward_jvp(
    const PointPairs& pairs,
    const Tensor& grad,
    const Tensor& grad_t,
    const Tensor& x1_t,
    const Tensor& x2_t) {
  const Norm norm(pairs);
  const auto bend = norm.hessian_times(differences(x1_t, x2_t));
  const auto slide = norm.felt(grad_t.unsqueeze(-1)) * norm.gradient();
  return (slide + norm.felt(grad.unsqueeze(-1)) * bend).sum(-2);
}

std::tuple<Tensor, Tensor, Tensor>
cdist_backward_vjp(const PointPairs& pairs, const Tensor& grad, const Tensor& cotangent) {
  if (!cotangent.defined()) {
    return {};
  }
  const Norm norm(pairs);
  const auto u = cotangent.unsqueeze(-2);
  const auto bend = norm.felt(grad.unsqueeze(-1)) * norm.hessian_times(u);
  return {norm.along(u), bend.sum(-2), bend.sum(-3).neg()};
}

Tensor euclidean_dist_jvp(
    const Tensor& x1,
    const Tensor& x2,
    const Tensor& x1_t,
    const Tensor& x2_t,
    const Tensor& result) {
  const auto own = (x1 * x1_t).sum(-1).unsqueeze(-1) + (x2 * x2_t).sum(-1).unsqueeze(-2);
  return over_distance(own - x1_t.matmul(x2.mT()) - x1.matmul(x2_t.mT()), result);
}

} // namespace torch::autograd::generated::details
