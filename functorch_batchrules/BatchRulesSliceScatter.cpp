#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

Tensor slice_scatter(
    const Tensor& self,
    const Tensor& src,
    int64_t dim,
    std::optional<c10::SymInt> start,
    std::optional<c10::SymInt> end,
    c10::SymInt step) {
  const auto slice = self.slice_symint(dim, start, end, step);
  TORCH_CHECK(
      slice.sym_sizes() == src.sym_sizes(),
      "expected src to have a size equal to the slice of self. src size = ", src.sym_sizes(),
      ", slice size = ", slice.sym_sizes());
  const auto run = [&](const Tensor& x, const Tensor& y) {
    return at::slice_scatter_symint(x, y, maybe_wrap_dim(dim, self.dim()) + 1, start, end, step);
  };
  return with_batch_dim(run, self, src);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("slice_scatter", like_eager(slice_scatter));
}

} // namespace at::functorch
