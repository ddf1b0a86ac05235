#include <torch/csrc/autograd/FunctionsScatterReduce.h>

#include <ATen/ATen.h>
#include <ATen/native/Differentiation.h>
#include <torch/csrc/autograd/FunctionsScan.h>

namespace torch::autograd::generated::details {

using at::Tensor;

namespace {

// The kernel ignores the part of src that the index does not cover.
Tensor covered(Tensor src, const Tensor& index) {
  for (const auto d : c10::irange(std::min(src.dim(), index.dim()))) {
    src = src.narrow_symint(d, 0, index.sym_size(d));
  }
  return src;
}

Tensor
reduced(const ScatterReduceCall& c, const Tensor& into, const Tensor& from, std::string_view how) {
  return into.scatter_reduce(c.dim, c.index, from, how, c.include_self);
}

// For each term, the entry of `t` at the place that it goes to.
Tensor at_target(const ScatterReduceCall& c, const Tensor& t) {
  return t.gather(c.dim, c.index);
}

// For each element, the product of the others that have its index. Sorting brings them together,
// and a scan from each side multiplies them.
Tensor product_of_others(const Tensor& src, const Tensor& index, int64_t dim) {
  const auto [keys, order] = index.sort(/*stable=*/std::optional(true), dim);
  const auto earlier = [&](const Tensor& k, const Tensor& x) {
    const auto continues = k.eq(shifted(k, dim, -1));
    return running_products(at::where(continues, shifted(x, dim, 1), 1), continues, dim);
  };
  const auto values = src.gather(dim, order);
  const auto others = earlier(keys, values) * earlier(keys.flip(dim), values.flip(dim)).flip(dim);
  return at::zeros_like(others).scatter(dim, order, others);
}

// The derivative of a product by each of its factors.
struct Quotient {
  Tensor product, factor;
};

Quotient by_self(const ScatterReduceCall& c, const Tensor& src) {
  const auto factor = at::where(c.self.ne(0) & c.self.isfinite(), c.self, 1);
  return {reduced(c, factor, src, "prod"), factor};
}

Quotient by_src(const ScatterReduceCall& c, const Tensor& src) {
  const auto whole = at_target(c, c.result), zero = src.eq(0);
  if (at::native::surely_none(zero)) {
    return {whole, src};
  }
  const auto factor = src.masked_fill(zero, 1);
  const auto rest = at_target(c, reduced(c, c.self, factor, "prod"));
  const auto zeros =
      at::zeros_like(c.self, at::kLong).scatter_add(c.dim, c.index, zero.to(at::kLong));
  const auto alone = at_target(c, zeros).eq(1);
  auto product = at::where(zero & alone, rest, whole);
  // Where zeros meet, each one's derivative is the product of the other zeros and the rest. That is
  // zero, but its own derivatives are not.
  if (src.dim() > 0 && at::native::is_differentiated(src)) {
    const auto meet = zero & ~alone & whole.eq(0);
    if (!at::native::surely_none(meet)) {
      const auto other_zeros = product_of_others(at::where(zero, src, 1), c.index, c.dim);
      product = at::where(meet, rest.nan_to_num() * other_zeros, product);
    }
  }
  return {product, factor};
}

// The terms that equal their extreme share its derivative equally. None equals a NaN, whose
// derivatives are NaN for the zero count.
struct Winners {
  Winners(const ScatterReduceCall& c, const Tensor& terms)
      : self(c.self.eq(c.result)),
        src(terms.eq(at_target(c, c.result))),
        count(reduced(c, self.to(terms.dtype()), src.to(terms.dtype()), "sum")) {}

  Tensor self, src, count;
};

std::tuple<Tensor, Tensor> gradients(const ScatterReduceCall& c, const Tensor& grad) {
  const auto src = covered(c.src, c.index);
  if (c.reduce == "sum") {
    return {grad, at_target(c, grad)};
  }
  if (c.reduce == "mean") {
    const auto share = grad / reduced(c, at::ones_like(c.self), at::ones_like(src), "sum");
    return {share, at_target(c, share)};
  }
  if (c.reduce == "prod") {
    const auto a = by_self(c, src), b = by_src(c, src);
    return {grad * a.product / a.factor, at_target(c, grad) * b.product / b.factor};
  }
  const Winners winners(c, src);
  const auto share = grad / winners.count;
  const auto to_losers = at::zeros_like(c.result).masked_fill(c.result.isnan(), NAN);
  return {
      at::where(winners.self, share, to_losers),
      at::where(winners.src, at_target(c, share), at_target(c, to_losers))};
}

} // namespace

std::tuple<Tensor, Tensor> scatter_reduce_vjp(const ScatterReduceCall& call, const Tensor& grad) {
  if (!grad.defined()) {
    return {};
  }
  const auto [grad_self, grad_src] = gradients(call, grad);
  return {call.include_self ? grad_self : grad_self.scatter(call.dim, call.index, 0), grad_src};
}

Tensor
scatter_reduce_tangent(const ScatterReduceCall& call, const Tensor& self_t, const Tensor& src_t) {
  const auto src = covered(call.src, call.index), t = covered(src_t, call.index);
  if (call.reduce == "sum" || call.reduce == "mean") {
    return reduced(call, self_t, t, call.reduce);
  }
  if (call.reduce == "prod") {
    const auto a = by_self(call, src), b = by_src(call, src);
    return reduced(call, self_t * (a.product / a.factor), t * (b.product / b.factor), "sum");
  }
  const Winners winners(call, src);
  return reduced(call, at::where(winners.self, self_t, 0), at::where(winners.src, t, 0), "sum") /
      winners.count;
}

} // namespace torch::autograd::generated::details
