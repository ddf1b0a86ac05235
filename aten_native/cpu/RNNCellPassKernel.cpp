#define TORCH_ASSERT_NO_OPERATORS
#include <ATen/native/RNNCellFunctors.h>

#include <ATen/Parallel.h>

namespace at::native {
namespace {

struct LaunchOnThreads {
  // The fewest units that are worth a thread.
  static constexpr int64_t kGrain = 512;

  template <typename Functor>
  void operator()(int64_t count, const Functor& functor) const {
    parallel_for(0, count, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        functor(index);
      }
    });
  }
};

} // namespace

REGISTER_DISPATCH(rnn_cell_pass_stub, &rnn::cell_pass_kernel<LaunchOnThreads>)

} // namespace at::native
