#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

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
    const std::optional<Tensor>& sorter) {
  TORCH_CHECK(
      sequence.dim() == 1,
      "torch.searchsorted(): input value can be a scalar only when boundaries tensor dimension is "
      "1");
  const auto x = beside(value, sequence);
  return at::searchsorted(sequence.to(x.scalar_type()), x, out_int32, right, side, sorter);
}

// The length of the result depends on the data, so all samples must agree on it.
Tensor argwhere(const Tensor& self) {
  const auto run = [](const Tensor& all) {
    const auto found = at::argwhere(all);
    const auto samples = all.size(0);
    const auto each = samples > 0 ? found.size(0) / samples : 0;
    check_all(
        all.unsqueeze(-1).flatten(1).ne(0).sum(1).eq(each),
        "vmap: argwhere has a dynamic shape, and the number of nonzero elements differs between "
        "samples. Use nonzero_static");
    return found.slice(1, 1).unflatten(0, {samples, each});
  };
  return with_batch_dim(run, self);
}

Tensor nonzero_static(const Tensor& self, const c10::SymInt& size, int64_t fill_value) {
  TORCH_CHECK(size >= 0, "nonzero_static: 'size' must be an non-negative integer");
  const auto longs = self.options().dtype(kLong);
  auto position = at::searchsorted(self.ne(0).flatten().cumsum(0), at::arange(size, longs) + 1);
  const auto missing = position.ge(self.sym_numel()).unsqueeze(1);
  std::vector<Tensor> columns(self.dim() + 1, position.unsqueeze(1).narrow(1, 0, 0));
  for (auto dim = self.dim() - 1; dim >= 0; --dim) {
    const auto extent = self.sym_size(dim).max(1);
    columns[dim] = position.remainder(extent).unsqueeze(1);
    position = position.div(extent, "floor");
  }
  return at::cat(columns, 1).masked_fill(missing, fill_value);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("isin.Tensor_Tensor", in_groups(isin, searched_elements));
  m.impl("isin.Tensor_Scalar", like_eager(isin_scalar_pool));
  m.impl("isin.Scalar_Tensor", like_eager(isin_scalar_element));
  m.impl("searchsorted.Scalar", like_eager(searchsorted_scalar));
  m.impl("nonzero_static", in_groups(nonzero_static, all_elements));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("argwhere", like_eager(argwhere));
  register_composites(m, {"nonzero_numpy"});
}

} // namespace at::functorch
