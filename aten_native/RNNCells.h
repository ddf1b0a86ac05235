#pragma once

#include <c10/macros/Macros.h>
#include <c10/util/Exception.h>

#include <array>
#include <cstdint>

// NOTE [ Recurrent cells ]
// The pointwise part of one time step, written once for every kind of number V: SIMD vectors in
// the CPU's scans, scalars in the elementwise kernels, tensors elsewhere, and dual numbers of any
// of them wherever a derivative is needed.
// V supplies + - *, sigmoid, tanh, relu, one_minus and where_positive; V{} is zero.
//
// A cell maps its gates (before activation) and its carry to an output and, for an LSTM, a new
// cell state. The carry is the state that reaches the next step without passing through w_hh:
//
//   cell   gates             carry
//   Elman  a                 none
//   GRU    r, z, n_h, n_i    h
//   LSTM   i, f, g, o        c
//
// A GRU's r scales only the recurrent half of n, so the halves stay apart.
// The first kWeightGates gates receive the recurrent product, in the order of w_hh's rows.

#define RNN_INLINE C10_HOST_DEVICE C10_ALWAYS_INLINE

namespace at::native::rnn {

// The numbering is that of the `mode` argument of _cudnn_rnn.
enum class Mode : int64_t { Relu = 0, Tanh = 1, Lstm = 2, Gru = 3 };

inline Mode to_mode(int64_t mode) {
  TORCH_CHECK(
      mode >= 0 && mode <= 3, "RNN mode must be 0 (relu), 1 (tanh), 2 (LSTM) or 3 (GRU), but got ",
      mode);
  return static_cast<Mode>(mode);
}

// Something for each of the sequences that a scan computes; see NOTE [ RNN scan operators ].
template <typename T>
struct Unknowns {
  T h, c, gates, out;

  template <typename F>
  auto map(const F& f) const -> Unknowns<decltype(f(h))> {
    return {f(h), f(c), f(gates), f(out)};
  }
};

template <typename V, int kGates>
struct CellInput {
  std::array<V, kGates> gates;
  V carry;
};

// A cell's input with its gates side by side in the last dimension.
template <typename T>
struct Joined {
  T gates;
  T carry;
};

template <typename V>
struct CellOutput {
  V out;
  V c;
};

template <Mode kActivation>
struct ElmanCell {
  static constexpr Mode kMode = kActivation;
  static constexpr int kGates = 1;
  static constexpr int kWeightGates = 1;

  template <typename V>
  static RNN_INLINE CellOutput<V> forward(const CellInput<V, 1>& x) {
    return {kMode == Mode::Relu ? relu(x.gates[0]) : tanh(x.gates[0]), V{}};
  }

  template <typename V>
  static RNN_INLINE CellInput<V, 1> vjp(const CellInput<V, 1>& x, const CellOutput<V>& g) {
    if constexpr (kMode == Mode::Relu) {
      return {{where_positive(x.gates[0], g.out)}, V{}};
    } else {
      const V h = tanh(x.gates[0]);
      return {{g.out * one_minus(h * h)}, V{}};
    }
  }
};

struct GruCell {
  static constexpr Mode kMode = Mode::Gru;
  static constexpr int kGates = 4;
  static constexpr int kWeightGates = 3;

  template <typename V>
  static RNN_INLINE CellOutput<V> forward(const CellInput<V, 4>& x) {
    const V n = tanh(x.gates[3] + sigmoid(x.gates[0]) * x.gates[2]);
    return {n + sigmoid(x.gates[1]) * (x.carry - n), V{}};
  }

  template <typename V>
  static RNN_INLINE CellInput<V, 4> vjp(const CellInput<V, 4>& x, const CellOutput<V>& g) {
    const V r = sigmoid(x.gates[0]);
    const V z = sigmoid(x.gates[1]);
    const V n = tanh(x.gates[3] + r * x.gates[2]);
    const V g_n = g.out * one_minus(z);
    const V g_ni = g_n * one_minus(n * n);
    const V g_nh = g_ni * r;
    return {{g_nh * x.gates[2] * one_minus(r), g_n * z * (x.carry - n), g_nh, g_ni}, g.out * z};
  }
};

struct LstmCell {
  static constexpr Mode kMode = Mode::Lstm;
  static constexpr int kGates = 4;
  static constexpr int kWeightGates = 4;

  template <typename V>
  static RNN_INLINE CellOutput<V> forward(const CellInput<V, 4>& x) {
    const V c = sigmoid(x.gates[1]) * x.carry + sigmoid(x.gates[0]) * tanh(x.gates[2]);
    return {sigmoid(x.gates[3]) * tanh(c), c};
  }

  template <typename V>
  static RNN_INLINE CellInput<V, 4> vjp(const CellInput<V, 4>& x, const CellOutput<V>& g) {
    const V i = sigmoid(x.gates[0]);
    const V f = sigmoid(x.gates[1]);
    const V n = tanh(x.gates[2]);
    const V o = sigmoid(x.gates[3]);
    const V squashed = tanh(f * x.carry + i * n);
    const V g_squashed = g.out * o;
    const V g_c = g.c + g_squashed * one_minus(squashed * squashed);
    const V g_n = g_c * i;
    const V g_carry = g_c * f;
    return {
        {g_n * n * one_minus(i), g_carry * x.carry * one_minus(f), g_n * one_minus(n * n),
         g_squashed * squashed * one_minus(o)},
        g_carry};
  }
};

template <typename F>
decltype(auto) dispatch_cell(Mode mode, F&& f) {
  switch (mode) {
    case Mode::Relu:
      return f(ElmanCell<Mode::Relu>{});
    case Mode::Tanh:
      return f(ElmanCell<Mode::Tanh>{});
    case Mode::Gru:
      return f(GruCell{});
    default:
      return f(LstmCell{});
  }
}

inline int64_t gate_count(Mode mode) {
  return dispatch_cell(mode, [](auto cell) { return decltype(cell)::kGates; });
}

inline int64_t weight_gate_count(Mode mode) {
  return dispatch_cell(mode, [](auto cell) { return decltype(cell)::kWeightGates; });
}

// A value and its derivative in one direction. Nests.
template <typename V>
struct Dual {
  V value;
  V slope;

  friend RNN_INLINE Dual operator+(const Dual& a, const Dual& b) {
    return {a.value + b.value, a.slope + b.slope};
  }
  friend RNN_INLINE Dual operator-(const Dual& a, const Dual& b) {
    return {a.value - b.value, a.slope - b.slope};
  }
  friend RNN_INLINE Dual operator*(const Dual& a, const Dual& b) {
    return {a.value * b.value, a.slope * b.value + a.value * b.slope};
  }
  friend RNN_INLINE Dual one_minus(const Dual& x) {
    return {one_minus(x.value), V{} - x.slope};
  }
  friend RNN_INLINE Dual sigmoid(const Dual& x) {
    const V y = sigmoid(x.value);
    return {y, x.slope * (y * one_minus(y))};
  }
  friend RNN_INLINE Dual tanh(const Dual& x) {
    const V y = tanh(x.value);
    return {y, x.slope * one_minus(y * y)};
  }
  friend RNN_INLINE Dual relu(const Dual& x) {
    return {relu(x.value), where_positive(x.value, x.slope)};
  }
  friend RNN_INLINE Dual where_positive(const Dual& x, const Dual& y) {
    return {where_positive(x.value, y.value), where_positive(x.value, y.slope)};
  }
};

// The point x, moving in the direction dx.
template <typename V, int kGates>
RNN_INLINE CellInput<Dual<V>, kGates> moving(
    const CellInput<V, kGates>& x,
    const CellInput<V, kGates>& dx) {
  CellInput<Dual<V>, kGates> result;
  for (int k = 0; k < kGates; ++k) {
    result.gates[k] = {x.gates[k], dx.gates[k]};
  }
  result.carry = {x.carry, dx.carry};
  return result;
}

template <typename V>
RNN_INLINE CellOutput<Dual<V>> fixed(const CellOutput<V>& y) {
  return {{y.out, V{}}, {y.c, V{}}};
}

template <typename Cell, typename V>
RNN_INLINE CellOutput<V> cell_jvp(
    const CellInput<V, Cell::kGates>& x,
    const CellInput<V, Cell::kGates>& dx) {
  const auto y = Cell::forward(moving(x, dx));
  return {y.out.slope, y.c.slope};
}

} // namespace at::native::rnn
