#include <ATen/ATen.h>
#include <torch/library.h>

#include <string_view>

// An assertion for a backward graph. The compiler drops an ordinary one there, since nothing uses
// its result. This one returns a zero, which traced_probes.py adds to the gradients.

namespace at::functorch {
namespace {

Tensor zero_or_raise(const Tensor& condition, std::string_view message) {
  TORCH_CHECK(condition.is_meta() || !condition.is_nonzero(), message);
  return at::zeros_like(condition);
}

} // namespace

TORCH_LIBRARY_FRAGMENT(_vmap, m) {
  m.def("zero_or_raise(Tensor condition, str message) -> Tensor");
  m.impl("zero_or_raise", torch::dispatch(DispatchKey::CPU, zero_or_raise));
  m.impl("zero_or_raise", torch::dispatch(DispatchKey::Meta, zero_or_raise));
}

} // namespace at::functorch
