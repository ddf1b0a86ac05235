#define TORCH_ASSERT_NO_OPERATORS
#include <ATen/native/RNNCellFunctors.h>

#include <ATen/ceil_div.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

namespace at::native {
namespace {

// A time step has few units, and small blocks spread them over more multiprocessors.
constexpr int64_t kThreads = 128;
constexpr int64_t kMostBlocks = int64_t{1} << 20;

template <typename Functor>
C10_LAUNCH_BOUNDS_1(kThreads)
__global__ void rnn_cell_pass(int64_t count, Functor functor) {
  const int64_t first = blockIdx.x * kThreads + threadIdx.x;
  for (int64_t index = first; index < count; index += gridDim.x * kThreads) {
    functor(index);
  }
}

struct LaunchOnStream {
  template <typename Functor>
  void operator()(int64_t count, const Functor& functor) const {
    const auto blocks = static_cast<unsigned>(std::min(ceil_div(count, kThreads), kMostBlocks));
    rnn_cell_pass<<<blocks, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(count, functor);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
};

void rnn_cell_pass_kernel(
    rnn::Mode mode,
    rnn::Pass pass,
    const rnn::CellOperands<TensorBase>& operands) {
  const c10::cuda::CUDAGuard on_device(operands.x.gates.device());
  rnn::cell_pass_kernel<LaunchOnStream>(mode, pass, operands);
}

} // namespace

REGISTER_DISPATCH(rnn_cell_pass_stub, &rnn_cell_pass_kernel)

} // namespace at::native
