#define TORCH_ASSERT_NO_OPERATORS
#include <ATen/native/RNNScanKernel.h>

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/native/cpu/PackedMatrix.h>

#include <algorithm>
#include <vector>

namespace at::native {
namespace {

// So many columns of `grad` are copied side by side at a time: whole tiles, in whole cache lines.
constexpr int64_t kStrip = 48;
// The fewest multiplications that are worth a thread.
constexpr int64_t kGrain = 1 << 17;

template <typename T>
void weight_grad(const TensorBase& result, const TensorBase& grad, const TensorBase& input) {
  const int64_t depth = grad.size(1);
  const int64_t rows = grad.size(2);
  const int64_t columns = input.size(2);
  const int64_t strips = divup(rows, kStrip);
  const auto matrix = [](const TensorBase& t, int64_t group) {
    return Strided<const T>{t.const_data_ptr<T>() + group * t.stride(0), t.stride(1), t.stride(2)};
  };
  T* out = result.mutable_data_ptr<T>();
  const int64_t grain = divup(kGrain, kStrip * depth * columns);
  parallel_for(0, grad.size(0) * strips, grain, [&](int64_t begin, int64_t end) {
    PackedMatrix<T> x(1, depth, columns);
    std::vector<T> strip(depth * kStrip);
    Upcoming upcoming;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t group = i / strips;
      const int64_t row = i % strips * kStrip;
      const int64_t count = std::min(kStrip, rows - row);
      if (i == begin || (row == 0 && input.stride(0) != 0)) {
        x.pack(0, matrix(input, group));
      }
      const auto g = matrix(grad, group);
      for (int64_t k = 0; k < depth; ++k) {
        gather_row(g.at(k, row), count, strip.data() + k * kStrip);
      }
      if (i + 1 < end && g.column_stride == 1) {
        const int64_t next_row = (i + 1) % strips * kStrip;
        const auto next = matrix(grad, (i + 1) / strips);
        for (int64_t k = 0; k < depth; ++k) {
          upcoming.add(next.at(k, next_row).data, std::min(kStrip, rows - next_row) * sizeof(T));
        }
      }
      T* out_rows = out + (group * rows + row) * columns;
      x.multiply(0, count, {strip.data(), 1, kStrip}, out_rows, columns, &upcoming);
    }
  });
}

void rnn_weight_grad_kernel(
    const TensorBase& result,
    const TensorBase& grad,
    const TensorBase& input) {
  AT_DISPATCH_FLOATING_TYPES(
      result.scalar_type(), "rnn_weight_grad", [&] { weight_grad<scalar_t>(result, grad, input); });
}

} // namespace

ALSO_REGISTER_AVX512_DISPATCH(rnn_weight_grad_stub, &rnn_weight_grad_kernel)

} // namespace at::native
