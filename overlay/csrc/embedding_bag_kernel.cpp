// Stands in for the series' edit to the CPU kernel, which with scale_grad_by_freq divides some rows
// by the frequency of another index.

#include <ATen/ATen.h>

namespace at::native {
namespace {

Tensor dense_backward_fixed(
    DispatchKeySet keys,
    const Tensor& grad,
    const Tensor& indices,
    const Tensor& offset2bag,
    const Tensor& bag_size,
    const Tensor& maximum_indices,
    c10::SymInt num_weights,
    bool scale_grad_by_freq,
    int64_t mode,
    const std::optional<Tensor>& per_sample_weights,
    int64_t padding_idx) {
  constexpr int64_t kModeMax = 2;
  const bool scale_here = scale_grad_by_freq && grad.is_cpu() && mode != kModeMax;
  const auto result = _ops::_embedding_bag_dense_backward::redispatch(
      keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), grad, indices,
      offset2bag, bag_size, maximum_indices, num_weights, scale_grad_by_freq && !scale_here, mode,
      per_sample_weights, padding_idx);
  if (scale_here) {
    result.div_(at::bincount(indices, {}, result.size(0)).clamp_min_(1).unsqueeze(1));
  }
  return result;
}

} // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, m) {
  m.impl("_embedding_bag_dense_backward", dense_backward_fixed);
}

} // namespace at::native
