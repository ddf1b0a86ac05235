#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesSamples.h>

namespace at::functorch {
namespace {

using Optional = const std::optional<Tensor>&;

Tensor or_undefined(Optional t) {
  return t.value_or(Tensor());
}

// A scalar, as a tensor of the type in which it meets `other`.
Tensor beside(const Scalar& value, const Tensor& other) {
  return at::full({}, value, other.options().dtype(native::result_type(other, value)));
}

// Values that are unique in each sample need not be so in all, hence assume_unique is ignored.
Tensor isin(const Tensor& elements, const Tensor& pool, bool /*assume_unique*/, bool invert) {
  for (const auto type : {elements.scalar_type(), pool.scalar_type()}) {
    TORCH_CHECK(
        type != kBool && !isComplexType(type),
        "Unsupported input type encountered for isin(): ", type);
  }
  const auto type = native::result_type(elements, pool);
  const auto x = elements.to(type);
  if (pool.sym_numel() == 0) {
    return at::full_like(x, invert, kBool);
  }
  const auto sorted = std::get<0>(pool.to(type).flatten().sort());
  // NaNs sort last, where they would mislead the search.
  const auto keys =
      sorted.is_floating_point() ? sorted.masked_fill(sorted.isnan(), INFINITY) : sorted;
  const auto nearest = at::searchsorted(keys, x.contiguous()).clamp_max(sorted.sym_size(0) - 1);
  const auto found = sorted.take(nearest);
  return invert ? found.ne(x) : found.eq(x);
}

// A shared pool is sorted once.
int64_t searched_elements(TensorList tensors) {
  return is_mapped(tensors[1]) ? all_elements(tensors) : tensors[0].numel();
}

Tensor isin_scalar_pool(const Tensor& elements, const Scalar& pool, bool unique, bool invert) {
  return at::isin(elements, beside(pool, elements), unique, invert);
}

Tensor isin_scalar_element(const Scalar& element, const Tensor& pool, bool unique, bool invert) {
  return at::isin(beside(element, pool), pool, unique, invert);
}

Tensor searchsorted_scalar(
    const Tensor& sequence,
    const Scalar& value,
    bool out_int32,
    bool right,
    std::optional<std::string_view> side,
    Optional sorter) {
  TORCH_CHECK(
      sequence.dim() == 1,
      "torch.searchsorted(): input value can be a scalar only when boundaries tensor dimension is "
      "1");
  const auto x = beside(value, sequence);
  return at::searchsorted(sequence.to(x.scalar_type()), x, out_int32, right, side, sorter);
}

Tensor count_nonzero(const Tensor& self, std::optional<int64_t> dim) {
  return dim ? self.ne(0).sum(*dim) : self.ne(0).sum();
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
  // It still checks their shapes and types, on stand-ins.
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
  m.impl("isin.Tensor_Tensor", in_groups(isin, searched_elements));
  m.impl("isin.Tensor_Scalar", like_eager(isin_scalar_pool));
  m.impl("isin.Scalar_Tensor", like_eager(isin_scalar_element));
  m.impl("searchsorted.Scalar", like_eager(searchsorted_scalar));
  m.impl("count_nonzero", in_groups(count_nonzero, all_elements));
  m.impl("renorm", like_eager(renorm));
  m.impl("renorm_", in_groups(renorm_, elements_of_self));
  m.impl("norm.ScalarOpt_dtype", like_eager(norm_of_all));
  m.impl("norm.ScalarOpt_dim_dtype", like_eager(norm_over));
  m.impl("segment_reduce", guarding(segment_reduce, shared_elements));
  m.impl("_segment_reduce_backward", guarding(segment_reduce_backward));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("cummaxmin_backward", composite_kernel());
  m.impl("isclose", composite_kernel());
  m.impl("nanquantile", composite_kernel());
  m.impl("nanquantile.scalar", composite_kernel());
  m.impl("quantile", composite_kernel());
  m.impl("quantile.scalar", composite_kernel());
}

} // namespace at::functorch
