#pragma once

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/native/RNNCellPass.h>

#include <cmath>

// All of rnn_cell_pass_stub but the launch, so that what the CPU runs is what a GPU runs.
// TensorIterator would need a view of each gate of each operand, up to 17 in a time step, and
// building it would take longer than the kernel does.

namespace at::native::rnn {

// A scalar as a number for the cells.
template <typename T>
struct Number {
  T v = 0;

  friend RNN_INLINE Number operator+(Number a, Number b) {
    return {a.v + b.v};
  }
  friend RNN_INLINE Number operator-(Number a, Number b) {
    return {a.v - b.v};
  }
  friend RNN_INLINE Number operator*(Number a, Number b) {
    return {a.v * b.v};
  }
  friend RNN_INLINE Number one_minus(Number x) {
    return {1 - x.v};
  }
  friend RNN_INLINE Number sigmoid(Number x) {
    return {1 / (1 + std::exp(-x.v))};
  }
  friend RNN_INLINE Number tanh(Number x) {
    return {std::tanh(x.v)};
  }
  friend RNN_INLINE Number relu(Number x) {
    return where_positive(x, x);
  }
  // NaN counts as positive, as in threshold_backward.
  friend RNN_INLINE Number where_positive(Number x, Number y) {
    return x.v <= 0 ? Number{} : y;
  }
};

// Where an operand's elements lie. `data` is null for an undefined one.
template <typename T>
struct Layout {
  T* data;
  int64_t group_stride, row_stride, column_stride;
};

// One hidden unit of one row. Gate k of an operand lies k * hidden columns on.
template <typename T, int kGates>
struct Unit {
  using V = Number<opmath_type<T>>;
  int64_t group, row, column, hidden;

  RNN_INLINE T& element(const Layout<T>& t, int k) const {
    const int64_t in_row = (k * hidden + column) * t.column_stride;
    return t.data[group * t.group_stride + row * t.row_stride + in_row];
  }

  RNN_INLINE V load(const Layout<T>& t, int k = 0) const {
    return t.data ? V{static_cast<opmath_type<T>>(element(t, k))} : V{};
  }
  RNN_INLINE CellOutput<V> load(const CellOutput<Layout<T>>& t) const {
    return {load(t.out), load(t.c)};
  }
  RNN_INLINE CellInput<V, kGates> load(const Joined<Layout<T>>& t) const {
    CellInput<V, kGates> x;
    for (int k = 0; k < kGates; ++k) {
      x.gates[k] = load(t.gates, k);
    }
    x.carry = load(t.carry);
    return x;
  }

  RNN_INLINE void store(V x, const Layout<T>& t, int k = 0) const {
    if (t.data) {
      element(t, k) = static_cast<T>(x.v);
    }
  }
  RNN_INLINE void add(V x, const Layout<T>& t, int k = 0) const {
    store(x + load(t, k), t, k);
  }
};

template <typename T, typename Cell, Pass kPass>
struct CellFunctor {
  CellOperands<Layout<T>> t;
  int64_t rows, hidden;

  // Calls for different indices write different elements, and none reads what another writes.
  RNN_INLINE void operator()(int64_t index) const {
    const int64_t row = index / hidden;
    const Unit<T, Cell::kGates> unit{row / rows, row % rows, index % hidden, hidden};
    const auto x = unit.load(t.x);
    if constexpr (kPass == Pass::Value) {
      const auto y = Cell::forward(x);
      unit.store(y.out, t.y.out);
      unit.store(y.c, t.y.c);
    } else if constexpr (kPass == Pass::Jvp) {
      const auto dy = cell_jvp<Cell>(x, unit.load(t.dx));
      unit.add(dy.out, t.y.out);
      unit.add(dy.c, t.y.c);
    } else if constexpr (kPass == Pass::Vjp) {
      const auto dx = Cell::vjp(x, unit.load(t.y));
      for (int k = 0; k < Cell::kGates; ++k) {
        unit.add(dx.gates[k], t.dx.gates, k);
      }
      unit.add(dx.carry, t.dx.carry);
    } else {
      const auto g = Cell::vjp(moving(x, unit.load(t.dx)), fixed(unit.load(t.y)));
      for (int k = 0; k < Cell::kGates; ++k) {
        unit.store(g.gates[k].slope, t.result.gates, k);
      }
      unit.store(g.carry.slope, t.result.carry);
    }
  }
};

template <typename T, typename Cell, typename Launch>
void launch_functor(Pass pass, const CellOperands<TensorBase>& operands, const Launch& launch) {
  const auto layouts = operands.map([](const TensorBase& t) {
    return t.defined() ? Layout<T>{t.data_ptr<T>(), t.stride(0), t.stride(1), t.stride(2)}
                       : Layout<T>{};
  });
  const TensorBase& gates = operands.x.gates;
  const int64_t count = gates.numel() / Cell::kGates;
  const int64_t rows = gates.size(1), hidden = gates.size(2) / Cell::kGates;
  switch (pass) {
    case Pass::Value:
      return launch(count, CellFunctor<T, Cell, Pass::Value>{layouts, rows, hidden});
    case Pass::Jvp:
      return launch(count, CellFunctor<T, Cell, Pass::Jvp>{layouts, rows, hidden});
    case Pass::Vjp:
      return launch(count, CellFunctor<T, Cell, Pass::Vjp>{layouts, rows, hidden});
    case Pass::Hvp:
      return launch(count, CellFunctor<T, Cell, Pass::Hvp>{layouts, rows, hidden});
  }
}

// Launch{}(count, functor) calls the functor once for each index below count, in any order.
template <typename Launch>
void cell_pass_kernel(Mode mode, Pass pass, const CellOperands<TensorBase>& operands) {
  const auto type = operands.x.gates.scalar_type();
  AT_DISPATCH_FLOATING_TYPES_AND2(kHalf, kBFloat16, type, "rnn_cell_pass", [&] {
    dispatch_cell(mode, [&](auto cell) {
      launch_functor<scalar_t, decltype(cell)>(pass, operands, Launch{});
    });
  });
}

} // namespace at::native::rnn
