#include <torch/csrc/autograd/FunctionsScan.h>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/native/Differentiation.h>

#include <cmath>
#include <limits>

namespace torch::autograd::generated::details {

using at::Tensor;

namespace {

using Step = Tensor (*)(const Tensor& link, const Tensor& previous, const Tensor& value);

// Solves y[i] = step(link[i], y[i - 1], value[i]) with y[0] = value[0], where two steps in a row
// are one step whose link is the product of theirs. Solving for the odd places halves the problem,
// so the work is linear and the number of operators logarithmic.
Tensor scan(const Tensor& link, const Tensor& value, int64_t dim, Step step) {
  const auto n = value.sym_size(dim).guard_int(__FILE__, __LINE__);
  if (n < 2) {
    return value;
  }
  const auto even = [&](const Tensor& t) { return t.slice(dim, 0, n - 1, 2); };
  const auto odd = [&](const Tensor& t) { return t.slice(dim, 1, n, 2); };
  const auto later_even = [&](const Tensor& t) { return t.slice(dim, 2, n, 2); };
  const auto odds =
      scan(even(link) * odd(link), step(odd(link), even(value), odd(value)), dim, step);
  const auto before = odds.slice(dim, 0, (n - 1) / 2);
  const auto evens = step(later_even(link), before, later_even(value));
  const auto woven = at::stack({before, evens}, dim + 1).flatten(dim, dim + 1);
  return at::cat({value.slice(dim, 0, 1), woven, odds.slice(dim, (n - 1) / 2)}, dim);
}

// y[i] = a[i] y[i - 1] + b[i]. The products of `a` over windows must be in range.
Tensor linear_recurrence(const Tensor& a, const Tensor& b, int64_t dim) {
  return scan(
      a, b, at::maybe_wrap_dim(dim, b.dim()),
      [](const Tensor& link, const Tensor& previous, const Tensor& value) {
        return link * previous + value;
      });
}

// 2 to this power, and to its negative, are normal numbers.
int safe_exponent(const Tensor& t) {
  const bool wide = c10::toRealValueType(t.scalar_type()) == at::kDouble;
  return 1 -
      (wide ? std::numeric_limits<double>::min_exponent : std::numeric_limits<float>::min_exponent);
}

// The tangent that comes from the first of the `chosen` factors alone, and where it has begun.
struct FirstFactor {
  FirstFactor(const Tensor& x, const Tensor& t, const Tensor& chosen, int64_t dim) {
    const auto seen = chosen.cumsum(dim);
    reached = seen.gt(0);
    place = chosen & seen.eq(1);
    tangent = at::where(place, t, x).cumprod(dim);
  }

  Tensor place, reached, tangent;
};

// Right in value only. Each factor adds its relative change, except the first that is too small to
// divide by. From the first zero on, only that one counts.
Tensor tangent_by_quotients(const Tensor& x, const Tensor& t, const Tensor& y, int64_t dim) {
  const auto zero = x.eq(0);
  const auto small = x.abs().lt(std::ldexp(1.0, -safe_exponent(x) / 2)) & ~zero;
  const bool no_zero = at::native::surely_none(zero);
  const auto relative = t / (no_zero ? x : x.masked_fill(zero, 1));
  Tensor tangent;
  if (at::native::surely_none(small)) {
    tangent = relative.cumsum(dim) * y;
  } else {
    const FirstFactor first(x, t, small, dim);
    const auto others = at::where(first.place, 0, relative).cumsum(dim);
    tangent = at::where(first.reached & y.eq(0), 0, others) * y +
        at::where(first.reached, first.tangent, 0);
  }
  if (no_zero) {
    return tangent;
  }
  const FirstFactor first(x, t, zero, dim);
  return at::where(first.reached, first.tangent, tangent);
}

// Right at every order: dy[i] = x[i] dy[i - 1] + y[i - 1] t[i]. Constant powers of two keep the
// running product of the nonzero factors near one, and with it the product over any window.
Tensor tangent_by_recurrence(const Tensor& x, const Tensor& t, int64_t dim) {
  const auto limit = safe_exponent(x);
  const auto logs = x.detach().abs().log2().nan_to_num(0, 0, 0);
  const auto exponents = logs.masked_fill(logs.lt(-limit), 0).cumsum(dim).round();
  const auto rescale = (shifted(exponents, dim, 0) - exponents).exp2();
  const auto a = x * rescale;
  const auto scaled = linear_recurrence(a, shifted(a.cumprod(dim), dim, 1) * rescale * t, dim);
  const auto half = (exponents / 2).floor();
  const auto power = [&](const Tensor& e) { return e.clamp(-limit, limit).exp2(); };
  return scaled * power(half) * power(exponents - half);
}

// The derivative of logcumsumexp's result i by x[k] is exp(x[k] - peak[i]) / total[i], for any
// constant peak. With the running maximum for it nothing overflows, and no digits are lost to an
// offset that all of x shares.
struct RunningSoftmax {
  RunningSoftmax(const Tensor& self, int64_t dim) {
    const auto x = self.to(at::toOpMathType(self.scalar_type()));
    const auto peak = std::get<0>(at::real(x.detach()).cummax(dim));
    weights = (x - peak.masked_fill(peak.isneginf(), 0)).exp();
    decay = (shifted(peak, dim, -INFINITY) - peak).exp().nan_to_num();
    total = linear_recurrence(decay, weights, dim);
    total = total.masked_fill(total.eq(0), 1);
  }

  // exp(x[i] - peak[i]), exp(peak[i - 1] - peak[i]), and the sum of exp(x[k] - peak[i]) up to i.
  Tensor weights, decay, total;
};

Tensor weighted(const Tensor& t, const Tensor& weights) {
  return at::where(weights.eq(0), 0, t) * weights;
}

} // namespace

Tensor running_products(const Tensor& x, const Tensor& continues, int64_t dim) {
  return scan(
      continues, x, at::maybe_wrap_dim(dim, x.dim()),
      [](const Tensor& link, const Tensor& previous, const Tensor& value) {
        return at::where(link, previous, 1) * value;
      });
}

Tensor shifted(const Tensor& t, int64_t dim, const at::Scalar& first) {
  return at::cat({at::full_like(t.slice(dim, 0, 1), first), t.slice(dim, 0, -1)}, dim);
}

Tensor
cumprod_tangent(const Tensor& self, const Tensor& self_t, const Tensor& result, int64_t dim) {
  const auto type = result.scalar_type();
  if (self.dim() == 0) {
    return self_t.to(type).clone();
  }
  const auto widened = [&](const Tensor& t) { return t.to(at::toOpMathType(type)); };
  const auto x = widened(self.to(type)), t = widened(self_t), y = widened(result);
  if (!at::native::is_differentiated(self)) {
    return tangent_by_quotients(x, t, y, dim).to(type);
  }
  const auto wild = t.isfinite().logical_not();
  if (at::native::surely_none(wild)) {
    return tangent_by_recurrence(x, t, dim).to(type);
  }
  // The recurrence would carry such a tangent past the zeros that cut it off.
  const auto value = tangent_by_quotients(x.detach(), t.detach(), y.detach(), dim);
  const auto tame = tangent_by_recurrence(x, at::where(wild, 0, t), dim);
  return at::where(value.isfinite(), tame, value).to(type);
}

Tensor logcumsumexp_tangent(const Tensor& self, const Tensor& self_t, int64_t dim) {
  if (self.dim() == 0) {
    return self_t.clone();
  }
  const RunningSoftmax s(self, dim);
  const auto sums = linear_recurrence(s.decay, weighted(self_t, s.weights), dim);
  return (sums / s.total).to(self.scalar_type());
}

Tensor logcumsumexp_vjp(const Tensor& grad, const Tensor& self, int64_t dim) {
  if (self.dim() == 0) {
    return grad;
  }
  const RunningSoftmax s(self, dim);
  // A result that is not finite does not depend on the finite elements before it.
  const auto lost = s.total.isnan();
  const auto shares = at::where(lost, 0, grad) / s.total.masked_fill(lost, 1).conj();
  const auto sums = linear_recurrence(shifted(s.decay.flip(dim), dim, 0), shares.flip(dim), dim);
  return weighted(sums.flip(dim), s.weights.conj()).to(self.scalar_type());
}

} // namespace torch::autograd::generated::details
