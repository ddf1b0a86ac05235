#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

using Optional = const std::optional<Tensor>&;

Tensor or_undefined(Optional t) {
  return t.value_or(Tensor());
}

Tensor count_nonzero(const Tensor& self, std::optional<int64_t> dim) {
  return dim ? self.ne(0).sum(*dim) : self.ne(0).sum();
}

void assert_async_msg(const Tensor& self, std::string_view message) {
  TORCH_CHECK(self.sym_numel() == 1, "Boolean value of Tensor with no or many values is ambiguous");
  at::_assert_async(at::_is_all_true(self.ne(0)), message);
}

void assert_async(const Tensor& self) {
  assert_async_msg(self, "Expected Tensor with single nonzero value, but got zero");
}

template <auto scan>
Tensor& scan_in_place(Tensor& self, int64_t dim, std::optional<ScalarType> dtype) {
  dim = maybe_wrap_dim(dim, self.dim());
  with_batch_dim(
      [&](Tensor all) -> Tensor { return scan(all, dim + 1, dtype); }, pad_rank(self, 1));
  return self;
}

Tensor renorm(const Tensor& self, const Scalar& p, int64_t dim, const Scalar& maxnorm) {
  TORCH_CHECK(!p.isComplex() && p.toDouble() > 0, "renorm: non-positive-norm not supported");
  TORCH_CHECK(
      !maxnorm.isComplex() && maxnorm.toDouble() >= 0,
      "renorm: expected maxnorm to be >= 0 but got ", maxnorm);
  TORCH_CHECK(
      self.dim() > 1, "renorm: input needs at least 2 dimensions, got ", self.dim(), " dimensions");
  const auto run = [&](const Tensor& slices) { return slices.renorm(p, 0, maxnorm); };
  return with_folded(run, self.movedim(dim, 0)).movedim(0, dim).contiguous();
}

// Autograd saves the argument of renorm.
Tensor& renorm_(Tensor& self, const Scalar& p, int64_t dim, const Scalar& maxnorm) {
  return self.copy_(at::renorm(self.clone(), p, dim, maxnorm));
}

Tensor norm_over(
    const Tensor& self,
    const std::optional<Scalar>& p,
    IntArrayRef dim,
    bool keepdim,
    ScalarType dtype) {
  const auto type = self.scalar_type();
  TORCH_CHECK(
      (isFloatingType(type) || isComplexType(type)) &&
          isComplexType(type) == isComplexType(dtype) && promoteTypes(type, dtype) == dtype,
      "norm(): cannot take the norm of a ", type, " tensor in ", dtype);
  return at::norm(self.to(dtype), p, dim, keepdim);
}

Tensor norm_of_all(const Tensor& self, const std::optional<Scalar>& p, ScalarType dtype) {
  return norm_over(self, p, {}, false, dtype);
}

// The kernels of segment_reduce take their strides from size-one dimensions too.
Tensor canonical(const Tensor& t) {
  return t.contiguous().view(-1).view_symint(t.sym_sizes());
}

std::optional<Tensor> canonical_if_defined(const Tensor& t) {
  return t.defined() ? std::optional(canonical(t)) : std::nullopt;
}

Tensor segment_reduce(
    const Tensor& data,
    std::string_view reduce,
    Optional lengths,
    Optional indices,
    Optional offsets,
    int64_t axis,
    bool unsafe,
    const std::optional<Scalar>& initial) {
  TORCH_CHECK(!indices, "segment_reduce(): indices based reduction is not supported yet.");
  TORCH_CHECK(lengths || offsets, "segment_reduce(): Either lengths or offsets must be defined.");
  axis = maybe_wrap_dim(axis, data.dim());
  const auto& bounds = offsets ? *offsets : *lengths;
  TORCH_CHECK(
      data.dim() >= bounds.dim() && axis == bounds.dim() - 1 &&
          bounds.sym_sizes().slice(0, axis) == data.sym_sizes().slice(0, axis),
      "segment_reduce(): Expected axis to be the last dimension of lengths or offsets, and the "
      "earlier ones to match those of data");
  // Even with `unsafe`, a segment must not run on into the next sample.
  const auto size = data.sym_size(axis);
  check_all(bounds.ge(0), "segment_reduce(): lengths or offsets contains negative value!");
  check_all(
      offsets      ? bounds.le(size)
          : unsafe ? bounds.sum(-1).le(size)
                   : bounds.sum(-1).eq(size),
      "segment_reduce(): Expected all rows of lengths along axis to sum to data.size(axis), and "
      "offsets not to exceed it");
  const auto run = [&](const Tensor& x, const Tensor& l, const Tensor& o) {
    return at::segment_reduce(
        canonical(x), reduce, canonical_if_defined(l), {}, canonical_if_defined(o), axis + 1, true,
        initial);
  };
  return with_batch_dim(run, data, or_undefined(lengths), or_undefined(offsets));
}

Tensor segment_reduce_backward(
    const Tensor& grad,
    const Tensor& output,
    const Tensor& data,
    std::string_view reduce,
    Optional lengths,
    Optional offsets,
    int64_t axis,
    const std::optional<Scalar>& initial) {
  axis = maybe_wrap_dim(axis, data.dim());
  const auto run = [&](const Tensor& l, const Tensor& o, const auto&... rest) {
    return at::_segment_reduce_backward(
        canonical(rest)..., reduce, canonical_if_defined(l), canonical_if_defined(o), axis + 1,
        initial);
  };
  return with_batch_dim(run, or_undefined(lengths), or_undefined(offsets), grad, output, data);
}

} // namespace

Tensor
front_mode::cov(const Tensor& self, int64_t correction, Optional fweights, Optional aweights) {
  if ((!fweights && !aweights) || self.layout() != kStrided) {
    return native::cov(self, correction, fweights, aweights);
  }
  // Stock's cov reads the weights' values, so it gets tensors of ones, to check shapes and dtypes.
  const auto ones = [](const Tensor& t) { return at::ones_symint(t.sym_sizes(), t.options()); };
  const auto weights = [&](Optional w) { return w ? std::optional(ones(*w)) : std::nullopt; };
  native::cov(
      ones(self.dim() == 2 ? self.slice(0, 0, 1) : self), 0, weights(fweights), weights(aweights));

  const auto x = pad_rank(self, 2);
  auto w = at::ones({}, x.options().dtype(kLong));
  if (fweights) {
    check_all(fweights->ge(0), "cov(): fweights cannot be negative");
    w = *fweights;
  }
  if (aweights) {
    check_all(aweights->ge(0), "cov(): aweights cannot be negative");
    w = w * *aweights;
  }
  const auto total = w.sum();
  check_all(total.ne(0), "cov(): weights sum to zero, can't be normalized");
  const auto centred = x - (x * w).sum(1, /*keepdim=*/true) / total;
  const auto freedom =
      aweights ? total - correction * (w * *aweights).sum() / total : total - correction;
  return (centred.mm((centred * w).mH()) / freedom.clamp_min(0)).squeeze();
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("count_nonzero", in_groups(count_nonzero, all_elements));
  m.impl("_assert_async", assert_async);
  m.impl("_assert_async.msg", assert_async_msg);
  m.impl("cumprod_", like_eager(scan_in_place<&at::_ops::cumprod_::call>));
  m.impl("cumsum_", like_eager(scan_in_place<&at::_ops::cumsum_::call>));
  m.impl("renorm", like_eager(renorm));
  m.impl("renorm_", in_groups(renorm_, elements_of_self));
  m.impl("norm.ScalarOpt_dtype", like_eager(norm_of_all));
  m.impl("norm.ScalarOpt_dim_dtype", like_eager(norm_over));
  m.impl("segment_reduce", guarding(segment_reduce, shared_elements));
  m.impl("_segment_reduce_backward", guarding(segment_reduce_backward));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  register_composites(
      m,
      {"cummaxmin_backward", "nanquantile", "nanquantile.scalar", "quantile", "quantile.scalar"});
}

} // namespace at::functorch
