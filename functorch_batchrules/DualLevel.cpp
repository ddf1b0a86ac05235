#include <torch/csrc/autograd/forward_grad.h>
#include <torch/library.h>

// Tells Python whether forward mode is on. torch.autograd.forward_ad keeps a count of its own, but
// the graphs of Dynamo and of export enter the dual level without it.

namespace at::functorch {
namespace {

bool has_dual_level() {
  return torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

} // namespace

// Python calls this kernel by its key, so that no transform and no mode sees the call.
TORCH_LIBRARY_FRAGMENT(_vmap, m) {
  m.def("has_dual_level() -> bool", torch::dispatch(DispatchKey::CPU, has_dual_level));
}

} // namespace at::functorch
