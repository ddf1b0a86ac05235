#define TORCH_ASSERT_NO_OPERATORS
#include <ATen/native/RNNScanKernel.h>

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/native/cpu/RNNCellLanes.h>

namespace at::native::rnn {
namespace {

// The fewest gates that are worth a thread.
constexpr int64_t kGrain = 4096;

template <typename T, typename Cell>
void cell_hvp(
    const Joined<TensorBase>& result,
    const Joined<TensorBase>& x,
    const CellOutput<TensorBase>& g,
    const Joined<TensorBase>& v) {
  constexpr int kGates = Cell::kGates;
  const int64_t width = x.gates.size(-1);
  const int64_t hidden = width / kGates;
  parallel_for(0, x.gates.numel() / width, divup(kGrain, width), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const auto row = [r](const TensorBase& t) {
        return t.defined() ? t.const_data_ptr<T>() + r * t.size(-1) : nullptr;
      };
      const Joined<const T*> point{row(x.gates), row(x.carry)};
      const Joined<const T*> direction{row(v.gates), row(v.carry)};
      const CellOutput<const T*> weight{row(g.out), row(g.c)};
      T* to_gates = result.gates.mutable_data_ptr<T>() + r * width;
      T* to_carry = point.carry ? result.carry.mutable_data_ptr<T>() + r * hidden : nullptr;
      for_columns<T>(hidden, [&](auto columns) C10_ALWAYS_INLINE_ATTRIBUTE {
        const auto slope = Cell::vjp(
            moving(
                columns.template load_input<kGates>(point, hidden),
                columns.template load_input<kGates>(direction, hidden)),
            fixed(CellOutput<Lanes<T>>{columns.load(weight.out), columns.load(weight.c)}));
        c10::ForcedUnroll<kGates>{}([&](auto k) C10_ALWAYS_INLINE_ATTRIBUTE {
          columns.store(slope.gates[k].slope, to_gates, k * hidden);
        });
        if (to_carry != nullptr) {
          columns.store(slope.carry.slope, to_carry);
        }
      });
    }
  });
}

void rnn_cell_hvp_kernel(
    Mode mode,
    const Joined<TensorBase>& result,
    const Joined<TensorBase>& x,
    const CellOutput<TensorBase>& g,
    const Joined<TensorBase>& v) {
  AT_DISPATCH_FLOATING_TYPES(x.gates.scalar_type(), "rnn_cell_hvp", [&] {
    dispatch_cell(mode, [&](auto cell) { cell_hvp<scalar_t, decltype(cell)>(result, x, g, v); });
  });
}

} // namespace
} // namespace at::native::rnn

namespace at::native {

ALSO_REGISTER_AVX512_DISPATCH(rnn_cell_hvp_stub, &rnn::rnn_cell_hvp_kernel)

} // namespace at::native
