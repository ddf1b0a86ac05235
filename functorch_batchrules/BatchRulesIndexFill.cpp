#include <ATen/functorch/BatchRulesHelperIndexing.h>

namespace at::functorch {
namespace {

template <typename Value>
Tensor index_fill(const Tensor& self, int64_t dim, const Tensor& index, const Value& value) {
  check_index_vector("index_fill_", index);
  check_long("index_fill_", index);
  dim = maybe_wrap_dim(dim, self.dim());
  const auto x = pad_rank(self, 1);
  const auto none = at::zeros_symint(x.sym_size(dim), index.options().dtype(kBool));
  const auto chosen = none.put(index, at::ones_like(index, kBool));
  return x.masked_fill(along(chosen, dim, x.dim()), value).view_as(self);
}

// Fills through scatter, which takes an index or a value for each sample.
void scatter_fill_(const Tensor& self, int64_t dim, const Tensor& index, const Scalar& value) {
  SymDimVector sizes(self.sym_sizes());
  sizes[dim] = index.sym_size(0);
  self.scatter_(dim, along(index, dim, self.dim()).expand_symint(sizes), value);
}

// A repeated index must take the value once, or it would count twice in the value's gradient.
void scatter_fill_(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& value) {
  TORCH_CHECK(
      value.dim() == 0 && (self.is_complex() || !value.is_complex()),
      "index_fill_ only supports a 0-dimensional value tensor, which is real if self is");
  const auto sorted = std::get<0>(index.sort());
  const auto repeated = sorted.eq(at::constant_pad_nd(sorted, {1, 0}, -1).slice(0, 0, -1));
  // Adding this changes no number, not even the sign of a zero.
  const Scalar nothing = self.is_floating_point() ? Scalar(-0.0) : Scalar(false);
  scatter_fill_(self, dim, sorted, nothing);
  SymDimVector sizes(self.sym_sizes());
  sizes[dim] = index.sym_size(0);
  const auto spread = [&](const Tensor& t) {
    return along(t, dim, self.dim()).expand_symint(sizes);
  };
  const auto once =
      at::where(repeated, at::full({}, nothing, self.options()), value.to(self.options()));
  self.scatter_add_(dim, spread(sorted), spread(once));
}

template <typename Value>
Tensor& index_fill_(Tensor& self, int64_t dim, const Tensor& index, const Value& value) {
  check_index_vector("index_fill_", index);
  check_long("index_fill_", index);
  dim = maybe_wrap_dim(dim, self.dim());
  std::vector<Tensor> others{index};
  if constexpr (std::is_same_v<Value, Tensor>) {
    others.push_back(value);
  }
  check_updatable("index_fill_", self, others);
  const auto x = pad_rank(self, 1), ids = pad_rank(index, 1);
  if (std::any_of(others.begin(), others.end(), is_mapped)) {
    scatter_fill_(x, dim, at::where(ids.lt(0), ids + x.sym_size(dim), ids), value);
  } else {
    with_batch_dim([&](const Tensor& all) { return all.index_fill_(dim + 1, ids, value); }, x);
  }
  return self;
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("index_fill.int_Scalar", like_eager(index_fill<Scalar>));
  m.impl("index_fill.int_Tensor", like_eager(index_fill<Tensor>));
  m.impl("index_fill_.int_Scalar", like_eager(index_fill_<Scalar>));
  m.impl("index_fill_.int_Tensor", like_eager(index_fill_<Tensor>));
}

} // namespace at::functorch
