#include <torch/csrc/autograd/FunctionsLogAddExp.h>

#include <ATen/ATen.h>
#include <ATen/native/Differentiation.h>
#include <torch/csrc/autograd/FunctionsOrders.h>

#include <cmath>

namespace torch::autograd::generated::details {

using at::Tensor;

Tensor share_of(const Tensor& t, const Tensor& lag, LogBase base) {
  const auto power = [&](const Tensor& x) { return base == LogBase::E ? x.exp() : at::pow(2, x); };
  const auto quotient = [&](const Tensor& u, const Tensor& x) { return u / (1 + power(x)); };
  if (!may_be_differentiated()) {
    return quotient(t, lag);
  }
  if (lag.scalar_type() == at::kHalf) {
    // Derivatives multiply the power by a tangent, which would soon overflow float16.
    const auto wide = t.scalar_type() == at::kHalf ? t.to(at::kFloat) : t;
    return share_of(wide, lag.to(at::kFloat), base).to(at::result_type(t, lag));
  }
  // From here on the 1 is lost to rounding, so the rest of the power is a factor of its own, which
  // underflows where the divisor would overflow.
  const double in_bits = 58;
  const double limit = base == LogBase::E ? std::round(in_bits * M_LN2) : in_bits;
  const auto beyond = at::real(lag).gt(limit);
  if (at::native::surely_none(beyond)) {
    return quotient(t, lag);
  }
  const auto rest = power(at::where(beyond, limit - lag, 0));
  return quotient(at::where(rest.eq(0), 0, t), at::where(beyond, limit, lag)) * rest;
}

} // namespace torch::autograd::generated::details
