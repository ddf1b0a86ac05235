#include <torch/csrc/autograd/FunctionsScatterReduce.h>

#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/grad_mode.h>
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

// For each element, the product of the others that have its index. Sorting brings them together,
// and a scan from each side multiplies them, so that zeros need no care at any order.
Tensor product_of_others(const Tensor& src, const Tensor& index, int64_t dim) {
  if (src.dim() == 0) {
    return at::ones_like(src);
  }
  const auto [keys, order] = index.sort(/*stable=*/std::optional(true), dim);
  const auto earlier = [&](const Tensor& k, const Tensor& x) {
    const auto starts = k.ne(shifted(k, dim, -1));
    return linear_recurrence(shifted(x, dim, 0).masked_fill(starts, 0), starts.to(x.dtype()), dim);
  };
  const auto values = src.gather(dim, order);
  const auto others = earlier(keys, values) * earlier(keys.flip(dim), values.flip(dim)).flip(dim);
  return at::zeros_like(others).scatter(dim, order, others);
}

// The derivative of a result by one of its terms is that term's weight over the result's divisor.
// What is undefined is one.
struct Partials {
  Tensor self, src, divisor;
};

Partials partials(const ScatterReduceCall& c) {
  const auto src = covered(c.src, c.index);
  const auto ones = [](const Tensor& t) { return at::ones_like(t); };
  const auto reduced = [&](const Tensor& into, const Tensor& from, std::string_view how) {
    return into.scatter_reduce(c.dim, c.index, from, how, c.include_self);
  };
  Partials p;
  if (c.reduce == "mean") {
    p.divisor = reduced(ones(c.self), ones(src), "sum");
  } else if (c.reduce == "prod") {
    p.self = reduced(ones(c.self), src, "prod");
    p.src = product_of_others(src, c.index, c.dim);
    p.src = c.include_self ? p.src * c.self.gather(c.dim, c.index) : p.src;
  } else if (c.reduce != "sum") {
    // Ties share equally.
    p.self = c.self.eq(c.result).to(src.dtype());
    p.src = src.eq(c.result.gather(c.dim, c.index)).to(src.dtype());
    p.divisor = reduced(p.self, p.src, "sum");
  }
  return p;
}

Tensor times(const Tensor& t, const Tensor& weight) {
  return weight.defined() ? t * weight : t;
}

Tensor over(const Tensor& t, const Tensor& divisor) {
  return divisor.defined() ? t / divisor : t;
}

bool can_divide(const ScatterReduceCall& c) {
  return !at::GradMode::is_enabled() && !c.src.is_meta() &&
      !at::areAnyTensorSubclassLike({c.self, c.index, c.src}) &&
      (c.self.ne(0).all() & c.src.ne(0).all()).item<bool>();
}

} // namespace

std::tuple<Tensor, Tensor> scatter_reduce_vjp(const ScatterReduceCall& call, const Tensor& grad) {
  if (!grad.defined()) {
    return {};
  }
  Tensor grad_self, grad_src;
  if (call.reduce == "prod" && can_divide(call)) {
    const auto whole = grad * call.result;
    grad_self = whole / call.self;
    grad_src = whole.gather(call.dim, call.index) / call.src;
  } else {
    const auto p = partials(call);
    const auto share = over(grad, p.divisor);
    grad_self = times(share, p.self);
    grad_src = times(share.gather(call.dim, call.index), p.src);
  }
  return {call.include_self ? grad_self : grad_self.scatter(call.dim, call.index, 0), grad_src};
}

Tensor
scatter_reduce_tangent(const ScatterReduceCall& call, const Tensor& self_t, const Tensor& src_t) {
  const auto p = partials(call);
  const auto terms = times(covered(src_t, call.index), p.src);
  return over(
      times(self_t, p.self).scatter_reduce(call.dim, call.index, terms, "sum", call.include_self),
      p.divisor);
}

} // namespace torch::autograd::generated::details
