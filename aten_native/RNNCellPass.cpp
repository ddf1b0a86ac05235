#define TORCH_ASSERT_NO_OPERATORS
#include <ATen/native/RNNCellPass.h>

namespace at::native {

DEFINE_DISPATCH(rnn_cell_pass_stub);

bool rnn::has_cell_kernel(const TensorBase& t) {
  const auto type = t.scalar_type();
  return (type == kFloat || type == kDouble || type == kHalf || type == kBFloat16) &&
      rnn_cell_pass_stub.is_device_supported(t.device().type());
}

} // namespace at::native
