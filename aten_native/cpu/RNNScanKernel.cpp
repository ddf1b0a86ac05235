#define TORCH_ASSERT_NO_OPERATORS
#include <ATen/native/RNNScanKernel.h>

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/native/cpu/PackedMatrix.h>
#include <ATen/native/cpu/RNNCellLanes.h>
#include <c10/util/Unroll.h>

#include <algorithm>
#include <vector>

// Rows are independent, so a thread takes a block of them through all time steps with no barrier.
// What passes from one step to the next lives in the thread's own small, padded buffers.

namespace at::native::rnn {
namespace {

// Enough rows to pay for reading the weights once per step, few enough to keep a step in cache.
constexpr int64_t kBlockRows = 48;
// Up to this hidden size the weights stay in the first cache, and fewer rows at a time are faster.
constexpr int64_t kSmallHidden = 32;
constexpr int64_t kSmallBlockRows = 12;
// The fewest gates that are worth a thread.
constexpr int64_t kGrain = 4096;
// The smallest hidden size at which prefetching pays.
constexpr int64_t kPrefetchFrom = 16;

// A contiguous tensor, seen as rows of its last dimension. An undefined one has null rows.
template <typename T>
class Rows {
 public:
  Rows() = default;
  explicit Rows(const TensorBase& t) {
    if (t.defined() && t.numel() > 0) {
      if constexpr (std::is_const_v<T>) {
        data_ = t.const_data_ptr<std::remove_const_t<T>>();
      } else {
        data_ = t.mutable_data_ptr<T>();
      }
      size_ = t.size(-1);
      lone_group_rows_ = t.size(0) == 1 ? t.numel() / size_ : 0;
    }
  }
  T* operator[](int64_t row) const {
    return data_ + (row - origin_) * size_;
  }
  // For reading the rows of this group. A tensor of one group stands for all.
  Rows in_group(int64_t group) const {
    Rows rows = *this;
    rows.origin_ = group * lone_group_rows_;
    return rows;
  }
  void expect(int64_t row, Upcoming& upcoming) const {
    upcoming.add((*this)[row], size_ * sizeof(T));
  }

 private:
  T* data_ = nullptr;
  int64_t size_ = 0;
  int64_t lone_group_rows_ = 0;
  int64_t origin_ = 0;
};

// One buffer of a block. It starts as zeros.
template <typename T>
struct Scratch {
  // An odd number of cache lines per row keeps the rows out of each other's cache sets.
  static constexpr int64_t kLine = 64 / sizeof(T);

  Scratch(int64_t rows, int64_t size)
      : stride((divup(size, kLine) | 1) * kLine), data(rows * stride) {}
  T* operator[](int64_t row) {
    return data.data() + row * stride;
  }

  int64_t stride;
  std::vector<T> data;
};

template <typename T, typename Cell>
class Scan {
  static constexpr int kGates = Cell::kGates;
  static constexpr bool kLstm = Cell::kMode == Mode::Lstm;
  static constexpr bool kGru = Cell::kMode == Mode::Gru;
  using Input = CellInput<Lanes<T>, kGates>;
  using Output = CellOutput<Lanes<T>>;

 public:
  using Given = Rows<const T>;

  Scan(const Recurrence& recurrence, const Unknowns<TensorBase>& z, bool transpose, bool from_zero)
      : groups_(z.h.size(0)),
        rows_(z.h.size(1)),
        steps_(z.h.size(2)),
        hidden_(z.gates.size(3) / kGates),
        h_size_(z.h.size(3)),
        backwards_(recurrence.reverse != transpose),
        projected_(recurrence.w_hr.defined()),
        from_zero_(from_zero),
        z_(z.map([](const TensorBase& t) { return Rows<T>(t); })),
        w_hh_(
            steps_ > 1 || !from_zero ? PackedMatrix<T>(recurrence.w_hh, !transpose)
                                     : PackedMatrix<T>()),
        w_hr_(projected_ ? PackedMatrix<T>(recurrence.w_hr, !transpose) : PackedMatrix<T>()) {}

  void forward(const TensorBase& input, Given h0, Given c0, const TensorBase& w_ih, Given bias)
      const {
    const PackedMatrix<T> packed_w_ih(w_ih, /*transpose=*/true);
    const int64_t features = input.size(3);
    for_each_block([&](Block& b) {
      for (int64_t r = 0; r < b.rows; ++r) {
        std::copy_n(h0[b.first + r], h_size_, b.h[r]);
        std::copy_n(c0[b.first + r], kLstm ? hidden_ : 0, b.carry[r]);
      }
      // The input does not wait for the state, so a block of few rows projects several steps at
      // once.
      const int64_t ahead = std::min(steps_, kBlockRows / b.rows);
      Scratch<T> x(ahead * b.rows, features);
      Scratch<T> projected(ahead * b.rows, Cell::kWeightGates * hidden_);
      const auto project_from = [&](int64_t step) {
        const int64_t count = std::min(ahead, steps_ - step) * b.rows;
        const T* group = input.const_data_ptr<T>() + b.group * input.stride(0);
        const int64_t row_stride = input.stride(1);
        const Strided<const T> by_time{
            group + b.first % rows_ * row_stride, input.stride(2), input.stride(3)};
        for (int64_t i = 0; i < count; ++i) {
          auto row = by_time.at(time(step + i / b.rows), 0);
          row.data += i % b.rows * row_stride;
          gather_row(row, features, x[i]);
        }
        packed_w_ih.multiply(b.group, count, {x[0], x.stride, 1}, projected[0], projected.stride);
      };

      const T* bias_row = bias[b.group];
      for (int64_t step = 0; step < steps_; ++step) {
        if (step % ahead == 0) {
          project_from(step);
        }
        expect(b, step);
        const int64_t first_row = step % ahead * b.rows;
        step_forward(
            b, step, Given(), [&](int64_t r, int64_t at, auto columns) C10_ALWAYS_INLINE_ATTRIBUTE {
              Input in = load_input(columns, bias_row, nullptr);
              c10::ForcedUnroll<Cell::kWeightGates>{}([&](auto k) C10_ALWAYS_INLINE_ATTRIBUTE {
                auto& gate = in.gates[kGru && k == 2 ? 3 : k];
                gate = gate + columns.load(projected[first_row + r], k * hidden_);
              });
              complete_input(b, r, at, columns, in);
              return Cell::forward(in);
            });
      }
    });
  }

  void tangent(const Unknowns<Given>& u, Given all_gates, Given all_carry) const {
    for_each_block([&](Block& b) {
      const Given gates = all_gates.in_group(b.group);
      const Given carry = all_carry.in_group(b.group);
      for (int64_t step = 0; step < steps_; ++step) {
        expect(b, step, u.h, u.gates, gates, carry);
        step_forward(
            b, step, u.h, [&](int64_t r, int64_t at, auto columns) C10_ALWAYS_INLINE_ATTRIBUTE {
              Input dx = load_input(columns, u.gates[at], nullptr);
              complete_input(b, r, at, columns, dx);
              const Output dy = cell_jvp<Cell>(load_input(columns, gates[at], carry[at]), dx);
              return Output{dy.out + columns.load(u.out[at]), dy.c + columns.load(u.c[at])};
            });
      }
    });
  }

  void adjoint(const Unknowns<Given>& u, Given all_gates, Given all_carry) const {
    for_each_block([&](Block& b) {
      const Given gates = all_gates.in_group(b.group);
      const Given carry = all_carry.in_group(b.group);
      for (int64_t step = 0; step < steps_; ++step) {
        if (step > 0) {
          expect(b, step, u.h, u.gates, gates, carry);
          multiply(w_hh_, b, b.gates, b.h);
        }
        for (int64_t r = 0; r < b.rows; ++r) {
          finish_h(b, r, position(b, r, step), u.h, kGru ? b.carry[r] : nullptr);
        }
        if (projected_) {
          multiply(w_hr_, b, b.h, b.out);
        }
        for (int64_t r = 0; r < b.rows; ++r) {
          const int64_t at = position(b, r, step);
          const T* g_out = projected_ ? b.out[r] : b.h[r];
          for_columns<T>(hidden_, [&](auto columns) C10_ALWAYS_INLINE_ATTRIBUTE {
            Output g{columns.load(g_out), {}};
            if constexpr (kLstm) {
              g = {
                  g.out + columns.load(u.out[at]),
                  columns.load(u.c[at]) + columns.load(b.carry[r])};
              store_lstm_output(columns, g, at);
            }
            const Input dx = Cell::vjp(load_input(columns, gates[at], carry[at]), g);
            c10::ForcedUnroll<kGates>{}([&](auto k) C10_ALWAYS_INLINE_ATTRIBUTE {
              const auto gate = dx.gates[k] + columns.load(u.gates[at], k * hidden_);
              columns.store(gate, z_.gates[at], k * hidden_);
              columns.store(gate, b.gates[r], k * hidden_);
            });
            columns.store(dx.carry, b.carry[r]);
          });
        }
      }
    });
  }

 private:
  struct Block {
    int64_t group;
    int64_t first; // among the rows of all groups
    int64_t rows;
    Scratch<T> gates, out, h, carry;
    Upcoming upcoming = {};
  };

  template <typename F>
  void for_each_block(const F& f) const {
    // Threads take equal shares of all rows, and cut them at the groups' ends into even blocks.
    const int64_t block_rows = hidden_ <= kSmallHidden ? kSmallBlockRows : kBlockRows;
    const int64_t work_per_row = steps_ * kGates * hidden_;
    parallel_for(0, groups_ * rows_, divup(kGrain, work_per_row), [&](int64_t begin, int64_t end) {
      while (begin < end) {
        const int64_t group = begin / rows_;
        const int64_t left = std::min(end, (group + 1) * rows_) - begin;
        const int64_t rows = divup(left, divup(left, block_rows));
        Block block{group,
                    begin,
                    rows,
                    {rows, kGates * hidden_},
                    {projected_ ? rows : 0, hidden_},
                    {rows, h_size_},
                    {rows, hidden_}};
        f(block);
        begin += rows;
      }
    });
  }

  int64_t time(int64_t step) const {
    return backwards_ ? steps_ - 1 - step : step;
  }

  int64_t position(const Block& b, int64_t row, int64_t step) const {
    return (b.first + row) * steps_ + time(step);
  }

  static void multiply(const PackedMatrix<T>& w, Block& b, Scratch<T>& x, Scratch<T>& out) {
    w.multiply(b.group, b.rows, {x[0], x.stride, 1}, out[0], out.stride, &b.upcoming);
  }

  // Has the next product fetch this step's rows of the results, and of `read`. Short rows follow
  // each other closely enough in time for the processor to foresee them.
  template <typename... Read>
  void expect(Block& b, int64_t step, const Read&... read) const {
    for (int64_t r = 0; r < b.rows && hidden_ >= kPrefetchFrom; ++r) {
      const int64_t at = position(b, r, step);
      for (const auto& result : {z_.h, z_.c, z_.gates, z_.out}) {
        result.expect(at, b.upcoming);
      }
      (read.expect(at, b.upcoming), ...);
    }
  }

  template <typename C>
  C10_ALWAYS_INLINE Input load_input(const C& columns, const T* gates, const T* carry) const {
    return columns.template load_input<kGates>({gates, carry}, hidden_);
  }

  // Adds what the previous step contributes to x, and stores the gates.
  template <typename C>
  C10_ALWAYS_INLINE void complete_input(Block& b, int64_t r, int64_t at, const C& columns, Input& x)
      const {
    c10::ForcedUnroll<kGates>{}([&](auto k) C10_ALWAYS_INLINE_ATTRIBUTE {
      if (k < Cell::kWeightGates) {
        x.gates[k] = x.gates[k] + columns.load(b.gates[r], k * hidden_);
      }
      columns.store(x.gates[k], z_.gates[at], k * hidden_);
    });
    x.carry = columns.load(kLstm ? b.carry[r] : b.h[r]);
  }

  // Adds u_h and `extra` to the block's h, and stores it.
  void finish_h(Block& b, int64_t r, int64_t at, Given u_h, const T* extra) const {
    T* state = b.h[r];
    T* result = z_.h[at];
    const T* u = u_h[at];
    for_columns<T>(h_size_, [&](auto columns) {
      const auto h = columns.load(state) + columns.load(u) + columns.load(extra);
      columns.store(h, state);
      columns.store(h, result);
    });
  }

  template <typename C>
  C10_ALWAYS_INLINE void store_lstm_output(const C& columns, const Output& y, int64_t at) const {
    columns.store(y.c, z_.c[at]);
    if (projected_) {
      columns.store(y.out, z_.out[at]);
    }
  }

  // A step of values or of tangents; `cell` computes some columns of one row.
  template <typename F>
  void step_forward(Block& b, int64_t step, Given u_h, const F& cell) const {
    if (step > 0 || !from_zero_) {
      multiply(w_hh_, b, b.h, b.gates);
    }
    for (int64_t r = 0; r < b.rows; ++r) {
      const int64_t at = position(b, r, step);
      T* out = projected_ ? b.out[r] : b.h[r];
      for_columns<T>(hidden_, [&](auto columns) C10_ALWAYS_INLINE_ATTRIBUTE {
        const Output y = cell(r, at, columns);
        columns.store(y.out, out);
        if constexpr (kLstm) {
          columns.store(y.c, b.carry[r]);
          store_lstm_output(columns, y, at);
        }
      });
    }
    if (projected_) {
      multiply(w_hr_, b, b.out, b.h);
    }
    for (int64_t r = 0; r < b.rows; ++r) {
      finish_h(b, r, position(b, r, step), u_h, nullptr);
    }
  }

  const int64_t groups_, rows_, steps_, hidden_, h_size_;
  const bool backwards_, projected_, from_zero_;
  const Unknowns<Rows<T>> z_;
  const PackedMatrix<T> w_hh_, w_hr_;
};

void rnn_scan_kernel(
    const Recurrence& recurrence,
    const Unknowns<TensorBase>& z,
    const TensorBase& input,
    const TensorBase& h0,
    const TensorBase& c0,
    const TensorBase& w_ih,
    const TensorBase& bias) {
  AT_DISPATCH_FLOATING_TYPES(z.h.scalar_type(), "rnn_scan", [&] {
    using Given = Rows<const scalar_t>;
    dispatch_cell(recurrence.mode, [&](auto cell) {
      Scan<scalar_t, decltype(cell)>(recurrence, z, /*transpose=*/false, /*from_zero=*/false)
          .forward(input, Given(h0), Given(c0), w_ih, Given(bias));
    });
  });
}

void rnn_linear_scan_kernel(
    const Recurrence& recurrence,
    const Unknowns<TensorBase>& z,
    const Unknowns<TensorBase>& u,
    const TensorBase& gates,
    const TensorBase& carry,
    bool transpose) {
  AT_DISPATCH_FLOATING_TYPES(z.h.scalar_type(), "rnn_linear_scan", [&] {
    const auto given = [](const TensorBase& t) { return Rows<const scalar_t>(t); };
    dispatch_cell(recurrence.mode, [&](auto cell) {
      const Scan<scalar_t, decltype(cell)> scan(recurrence, z, transpose, /*from_zero=*/true);
      if (transpose) {
        scan.adjoint(u.map(given), given(gates), given(carry));
      } else {
        scan.tangent(u.map(given), given(gates), given(carry));
      }
    });
  });
}

} // namespace
} // namespace at::native::rnn

namespace at::native {

ALSO_REGISTER_AVX512_DISPATCH(rnn_scan_stub, &rnn::rnn_scan_kernel)
ALSO_REGISTER_AVX512_DISPATCH(rnn_linear_scan_stub, &rnn::rnn_linear_scan_kernel)

} // namespace at::native
