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
// The fewest gates that are worth a thread.
constexpr int64_t kGrain = 4096;

// A contiguous tensor, seen as rows of its last dimension. An undefined one has null rows.
template <typename T>
class Rows {
 public:
  explicit Rows(const TensorBase& t) {
    if (t.defined() && t.numel() > 0) {
      if constexpr (std::is_const_v<T>) {
        data_ = t.const_data_ptr<std::remove_const_t<T>>();
      } else {
        data_ = t.mutable_data_ptr<T>();
      }
      size_ = t.size(-1);
    }
  }
  T* operator[](int64_t row) const {
    return data_ + row * size_;
  }

 private:
  T* data_ = nullptr;
  int64_t size_ = 0;
};

// One buffer of a block. It starts as zeros.
template <typename T>
struct Scratch {
  // The extra panel keeps rows of a power-of-two length out of each other's cache sets.
  Scratch(int64_t rows, int64_t size)
      : stride(PackedMatrix<T>::padded(size) + PackedMatrix<T>::kPanel), data(rows * stride) {}
  T* operator[](int64_t row) {
    return data.data() + row * stride;
  }

  int64_t stride;
  std::vector<T> data;
};

// The same vector's worth of columns in any row. Null rows read as zero.
template <typename T, bool kFull>
struct Columns {
  using Vec = vec::Vectorized<T>;
  int64_t begin;
  int64_t count;

  C10_ALWAYS_INLINE Lanes<T> load(const T* row, int64_t offset = 0) const {
    if (row == nullptr) {
      return {};
    }
    return {kFull ? Vec::loadu(row + offset + begin) : Vec::loadu(row + offset + begin, count)};
  }
  C10_ALWAYS_INLINE void store(const Lanes<T>& x, T* row, int64_t offset = 0) const {
    kFull ? x.v.store(row + offset + begin) : x.v.store(row + offset + begin, count);
  }
};

template <typename T, typename F>
C10_ALWAYS_INLINE void for_columns(int64_t size, F&& f) {
  constexpr int64_t kWidth = vec::Vectorized<T>::size();
  int64_t begin = 0;
  for (; begin + kWidth <= size; begin += kWidth) {
    f(Columns<T, true>{begin, kWidth});
  }
  if (begin < size) {
    f(Columns<T, false>{begin, size - begin});
  }
}

template <typename T, typename Cell>
class Scan {
  static constexpr int kGates = Cell::kGates;
  static constexpr bool kLstm = Cell::kMode == Mode::Lstm;
  static constexpr bool kGru = Cell::kMode == Mode::Gru;
  using Input = CellInput<Lanes<T>, kGates>;
  using Output = CellOutput<Lanes<T>>;

 public:
  // The right-hand side of a linear scan, and the point at which the cells are linearised.
  struct Linearisation {
    Rows<const T> u_h, u_c, u_gates, gates, carry;
  };

  Scan(const ScanBuffers& out, bool transpose)
      : groups_(out.h.size(0)),
        rows_(out.h.size(1)),
        steps_(out.h.size(2)),
        hidden_(out.gates.size(3) / kGates),
        h_size_(out.h.size(3)),
        backwards_(out.reverse != transpose),
        projected_(out.w_hr.defined()),
        h_(out.h),
        c_(out.c),
        gates_(out.gates),
        w_hh_(steps_ > 1 ? PackedMatrix<T>(out.w_hh, !transpose) : PackedMatrix<T>()),
        w_hr_(projected_ ? PackedMatrix<T>(out.w_hr, !transpose) : PackedMatrix<T>()) {}

  void forward(Rows<const T> bias, Rows<const T> first_product, Rows<const T> carry0) const {
    for_each_block([&](Block& b) {
      for (int64_t r = 0; r < b.rows; ++r) {
        std::copy_n(first_product[b.first + r], Cell::kWeightGates * hidden_, b.gates[r]);
        if constexpr (kLstm || kGru) {
          std::copy_n(carry0[b.first + r], hidden_, kLstm ? b.carry[r] : b.h[r]);
        }
      }
      const T* bias_row = bias[b.group];
      sweep_forward(b, Rows<const T>(TensorBase()), [&](int64_t r, int64_t at, auto columns) {
        Input x;
        c10::ForcedUnroll<kGates>{}([&](auto k) {
          x.gates[k] = columns.load(bias_row, k * hidden_);
          if (!(kGru && k == 2)) {
            x.gates[k] = x.gates[k] + columns.load(gates_[at], k * hidden_);
          }
        });
        complete_input(b, r, at, columns, x);
        return Cell::forward(x);
      });
    });
  }

  void tangent(const Linearisation& p) const {
    for_each_block([&](Block& b) {
      sweep_forward(b, p.u_h, [&](int64_t r, int64_t at, auto columns) {
        Input dx = load_input(columns, p.u_gates[at], nullptr);
        complete_input(b, r, at, columns, dx);
        Output dy = cell_jvp<Cell>(load_input(columns, p.gates[at], p.carry[at]), dx);
        dy.c = dy.c + columns.load(p.u_c[at]);
        return dy;
      });
    });
  }

  void adjoint(const Linearisation& p) const {
    for_each_block([&](Block& b) {
      for (int64_t step = 0; step < steps_; ++step) {
        if (step > 0) {
          multiply(w_hh_, b, b.gates, b.h);
        }
        for (int64_t r = 0; r < b.rows; ++r) {
          finish_h(b, r, position(b, r, step), p.u_h, kGru ? b.carry[r] : nullptr);
        }
        if (projected_) {
          multiply(w_hr_, b, b.h, b.out);
        }
        for (int64_t r = 0; r < b.rows; ++r) {
          const int64_t at = position(b, r, step);
          const T* g_out = projected_ ? b.out[r] : b.h[r];
          for_columns<T>(hidden_, [&](auto columns) {
            Output g{columns.load(g_out), {}};
            if constexpr (kLstm) {
              g.c = columns.load(p.u_c[at]) + columns.load(b.carry[r]);
              columns.store(g.c, c_[at]);
            }
            const Input dx = Cell::vjp(load_input(columns, p.gates[at], p.carry[at]), g);
            c10::ForcedUnroll<kGates>{}([&](auto k) {
              const auto gate = dx.gates[k] + columns.load(p.u_gates[at], k * hidden_);
              columns.store(gate, gates_[at], k * hidden_);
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
  };

  template <typename F>
  void for_each_block(const F& f) const {
    // Threads take equal shares of all rows, and cut them at the groups' ends into even blocks.
    const int64_t work_per_row = steps_ * kGates * hidden_;
    parallel_for(
        0, groups_ * rows_, divup(kGrain, work_per_row),
        [&](int64_t begin, int64_t end) {
          while (begin < end) {
            const int64_t group = begin / rows_;
            const int64_t left = std::min(end, (group + 1) * rows_) - begin;
            const int64_t rows = divup(left, divup(left, kBlockRows));
            Block block{
                group,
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

  int64_t position(const Block& b, int64_t row, int64_t step) const {
    return (b.first + row) * steps_ + (backwards_ ? steps_ - 1 - step : step);
  }

  static void multiply(const PackedMatrix<T>& w, const Block& b, Scratch<T>& x, Scratch<T>& out) {
    w.multiply(b.group, b.rows, x[0], x.stride, out[0], out.stride);
  }

  template <typename C>
  C10_ALWAYS_INLINE Input load_input(const C& columns, const T* gates, const T* carry) const {
    Input x;
    c10::ForcedUnroll<kGates>{}([&](auto k) { x.gates[k] = columns.load(gates, k * hidden_); });
    x.carry = columns.load(carry);
    return x;
  }

  // Adds what the previous step contributes to x, and stores the gates.
  template <typename C>
  C10_ALWAYS_INLINE void complete_input(Block& b, int64_t r, int64_t at, const C& columns, Input& x)
      const {
    c10::ForcedUnroll<kGates>{}([&](auto k) {
      if (k < Cell::kWeightGates) {
        x.gates[k] = x.gates[k] + columns.load(b.gates[r], k * hidden_);
      }
      columns.store(x.gates[k], gates_[at], k * hidden_);
    });
    x.carry = columns.load(kLstm ? b.carry[r] : b.h[r]);
  }

  // Adds u_h and `extra` to the block's h, and stores it.
  void finish_h(Block& b, int64_t r, int64_t at, Rows<const T> u_h, const T* extra) const {
    T* state = b.h[r];
    T* result = h_[at];
    const T* u = u_h[at];
    for_columns<T>(h_size_, [&](auto columns) {
      const auto h = columns.load(state) + columns.load(u) + columns.load(extra);
      columns.store(h, state);
      columns.store(h, result);
    });
  }

  // The time loop that values and tangents share; `cell` computes some columns of one row.
  template <typename F>
  void sweep_forward(Block& b, Rows<const T> u_h, const F& cell) const {
    for (int64_t step = 0; step < steps_; ++step) {
      if (step > 0) {
        multiply(w_hh_, b, b.h, b.gates);
      }
      for (int64_t r = 0; r < b.rows; ++r) {
        const int64_t at = position(b, r, step);
        T* out = projected_ ? b.out[r] : b.h[r];
        for_columns<T>(hidden_, [&](auto columns) {
          const Output y = cell(r, at, columns);
          columns.store(y.out, out);
          if constexpr (kLstm) {
            columns.store(y.c, b.carry[r]);
            columns.store(y.c, c_[at]);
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
  }

  const int64_t groups_, rows_, steps_, hidden_, h_size_;
  const bool backwards_, projected_;
  const Rows<T> h_, c_, gates_;
  const PackedMatrix<T> w_hh_, w_hr_;
};

void rnn_scan_kernel(
    const ScanBuffers& out,
    const TensorBase& bias,
    const TensorBase& first_product,
    const TensorBase& carry0) {
  AT_DISPATCH_FLOATING_TYPES(out.h.scalar_type(), "rnn_scan", [&] {
    using In = Rows<const scalar_t>;
    dispatch_cell(out.mode, [&](auto cell) {
      Scan<scalar_t, decltype(cell)>(out, /*transpose=*/false)
          .forward(In(bias), In(first_product), In(carry0));
    });
  });
}

void rnn_linear_scan_kernel(
    const ScanBuffers& out,
    const TensorBase& u_h,
    const TensorBase& u_c,
    const TensorBase& u_gates,
    const TensorBase& gates,
    const TensorBase& carry,
    bool transpose) {
  AT_DISPATCH_FLOATING_TYPES(out.h.scalar_type(), "rnn_linear_scan", [&] {
    using In = Rows<const scalar_t>;
    dispatch_cell(out.mode, [&](auto cell) {
      using CellScan = Scan<scalar_t, decltype(cell)>;
      const CellScan scan(out, transpose);
      const typename CellScan::Linearisation p{In(u_h), In(u_c), In(u_gates), In(gates), In(carry)};
      transpose ? scan.adjoint(p) : scan.tangent(p);
    });
  });
}

} // namespace
} // namespace at::native::rnn

namespace at::native {

ALSO_REGISTER_AVX512_DISPATCH(rnn_scan_stub, &rnn::rnn_scan_kernel)
ALSO_REGISTER_AVX512_DISPATCH(rnn_linear_scan_stub, &rnn::rnn_linear_scan_kernel)

} // namespace at::native
