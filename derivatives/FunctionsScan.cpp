#include <torch/csrc/autograd/FunctionsScan.h>

#include <ATen/ATen.h>

namespace torch::autograd::generated::details {

using at::Tensor;

Tensor linear_recurrence(Tensor a, Tensor b, int64_t dim) {
  const auto n = b.sym_size(dim);
  for (int64_t step = 1; step < n; step *= 2) {
    const auto head = [&](const Tensor& t) { return t.narrow(dim, 0, step); };
    const auto early = [&](const Tensor& t) { return t.narrow_symint(dim, 0, n - step); };
    const auto late = [&](const Tensor& t) { return t.narrow_symint(dim, step, n - step); };
    b = at::cat({head(b), late(a) * early(b) + late(b)}, dim);
    if (2 * step < n) {
      a = at::cat({head(a), late(a) * early(a)}, dim);
    }
  }
  return b;
}

Tensor shifted(const Tensor& t, int64_t dim, const at::Scalar& first) {
  return at::cat({at::full_like(t.slice(dim, 0, 1), first), t.slice(dim, 0, -1)}, dim);
}

// y[i] = x[i] y[i - 1]
Tensor
cumprod_tangent(const Tensor& self, const Tensor& self_t, const Tensor& result, int64_t dim) {
  const auto t = self_t.to(result.scalar_type());
  if (self.dim() == 0) {
    return t.clone();
  }
  return linear_recurrence(self.to(result.scalar_type()), shifted(result, dim, 1) * t, dim);
}

// y[i] = logaddexp(y[i - 1], x[i]), whose two partial derivatives lie in [0, 1] at any range.
Tensor
logcumsumexp_tangent(const Tensor& self, const Tensor& self_t, const Tensor& result, int64_t dim) {
  if (self.dim() == 0) {
    return self_t.clone();
  }
  const auto y = result.masked_fill(at::real(result).isneginf(), 0);
  return linear_recurrence(
      (shifted(result, dim, -INFINITY) - y).exp(), (self - y).exp() * self_t, dim);
}

} // namespace torch::autograd::generated::details
