#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

Tensor roll(const Tensor& self, SymIntArrayRef shifts, IntArrayRef dims) {
  if (dims.empty()) {
    return at::roll_symint(self.flatten(), shifts, 0).reshape_as(self);
  }
  TORCH_CHECK_INDEX(
      self.dim() > 0, "Dimension specified as ", dims[0], " but tensor has no dimensions");
  const auto physical =
      c10::fmap(dims, [&](int64_t d) { return maybe_wrap_dim(d, self.dim()) + 1; });
  return with_batch_dim([&](auto all) { return at::roll_symint(all, shifts, physical); }, self);
}

template <bool lower>
Tensor triangle(const Tensor& self, const c10::SymInt& diagonal) {
  TORCH_CHECK(
      self.dim() >= 2, lower ? "tril" : "triu", ": input tensor must have at least 2 dimensions");
  const auto k = diagonal.guard_int(__FILE__, __LINE__);
  return with_batch_dim([&](const Tensor& all) { return lower ? all.tril(k) : all.triu(k); }, self);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("roll", like_eager(roll));
  m.impl("tril", like_eager(triangle<true>));
  m.impl("triu", like_eager(triangle<false>));
}

} // namespace at::functorch
