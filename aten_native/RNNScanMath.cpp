#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/native/RNNScanMath.h>

#include <c10/util/irange.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#else
#include <ATen/ops/_rnn_cell_hvp.h>
#include <ATen/ops/_rnn_weight_grad.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/zeros.h>
#endif

namespace at::native::rnn {
namespace {

// A tensor as a number for the cells. Arithmetic on an undefined one costs nothing.
struct Term {
  Tensor t;

  friend Term operator+(const Term& a, const Term& b) {
    return {plus(a.t, b.t)};
  }
  friend Term operator-(const Term& a, const Term& b) {
    if (!b.t.defined()) {
      return a;
    }
    return {a.t.defined() ? a.t.sub(b.t) : b.t.neg()};
  }
  friend Term operator*(const Term& a, const Term& b) {
    return {a.t.defined() && b.t.defined() ? a.t.mul(b.t) : Tensor()};
  }
  friend Term one_minus(const Term& x) {
    return {at::rsub(x.t, 1)};
  }
  friend Term sigmoid(const Term& x) {
    return {x.t.sigmoid()};
  }
  friend Term tanh(const Term& x) {
    return {x.t.tanh()};
  }
  friend Term relu(const Term& x) {
    return {x.t.relu()};
  }
  friend Term where_positive(const Term& x, const Term& y) {
    return {y.t.defined() ? at::threshold_backward(y.t, x.t, 0) : Tensor()};
  }
};

// Zeros shaped like x, but of the given size in one dimension. They take no memory.
Tensor zeros_beside(const Tensor& x, int64_t dim, const c10::SymInt& size) {
  auto sizes = x.sym_sizes().vec();
  sizes[c10::maybe_wrap_dim(dim, x.dim())] = size;
  return at::zeros({}, x.options()).expand_symint(sizes);
}

template <typename Cell>
CellInput<Term, Cell::kGates> split_gates(const StepInput& x) {
  CellInput<Term, Cell::kGates> result{{}, {x.carry}};
  if (x.gates.defined()) {
    const auto gates = x.gates.chunk(Cell::kGates, -1);
    for (const auto k : c10::irange(Cell::kGates)) {
      result.gates[k] = {gates[k]};
    }
  }
  return result;
}

// Joins the part of each number that `pick` selects. `like` is one gate, for the shape of zeros.
template <typename V, int kGates, typename Pick>
StepInput join_gates(const CellInput<V, kGates>& x, const Tensor& like, Pick pick) {
  std::vector<Tensor> gates;
  for (const V& gate : x.gates) {
    const Tensor t = pick(gate);
    gates.push_back(t.defined() ? t : zeros_beside(like, -1, like.sym_size(-1)));
  }
  return {kGates == 1 ? gates[0] : at::cat(gates, -1), pick(x.carry)};
}

Tensor as_matrices(const Tensor& x) {
  return x.flatten(1, -2);
}

} // namespace

StepOutput Step::value() const {
  return dispatch_cell(mode, [&](auto cell) {
    using Cell = decltype(cell);
    const auto y = Cell::forward(split_gates<Cell>(x));
    return StepOutput{y.out.t, y.c.t};
  });
}

StepOutput Step::jvp(const StepInput& dx) const {
  if (!dx.gates.defined() && !dx.carry.defined()) {
    return {};
  }
  return dispatch_cell(mode, [&](auto cell) {
    using Cell = decltype(cell);
    const auto dy = cell_jvp<Cell>(split_gates<Cell>(x), split_gates<Cell>(dx));
    return StepOutput{dy.out.t, dy.c.t};
  });
}

StepInput Step::vjp(const StepOutput& g) const {
  return dispatch_cell(mode, [&](auto cell) {
    using Cell = decltype(cell);
    const auto point = split_gates<Cell>(x);
    return join_gates(
        Cell::vjp(point, CellOutput<Term>{{g.out}, {g.c}}), point.gates[0].t,
        [](const Term& v) { return v.t; });
  });
}

StepOutput Step::jvp_slope(const StepInput& v, const StepInput& dx) const {
  return dispatch_cell(mode, [&](auto cell) {
    using Cell = decltype(cell);
    const auto dy = cell_jvp<Cell>(
        moving(split_gates<Cell>(x), split_gates<Cell>(dx)),
        moving(split_gates<Cell>(v), split_gates<Cell>({})));
    return StepOutput{dy.out.slope.t, dy.c.slope.t};
  });
}

StepInput Step::vjp_slope(const StepOutput& g, const StepInput& dx) const {
  return dispatch_cell(mode, [&](auto cell) {
    using Cell = decltype(cell);
    const auto point = split_gates<Cell>(x);
    return join_gates(
        Cell::vjp(moving(point, split_gates<Cell>(dx)), fixed(CellOutput<Term>{{g.out}, {g.c}})),
        point.gates[0].t, [](const Dual<Term>& v) { return v.slope.t; });
  });
}

StepInput Step::hvp(const StepOutput& g, const StepInput& dx) const {
  if ((!g.out.defined() && !g.c.defined()) || (!dx.gates.defined() && !dx.carry.defined())) {
    return {};
  }
  const auto [gates, carry] = at::_rnn_cell_hvp(
      x.gates, or_nullopt(x.carry), or_nullopt(g.out), or_nullopt(g.c), or_nullopt(dx.gates),
      or_nullopt(dx.carry), static_cast<int64_t>(mode));
  return {gates, x.carry.defined() ? carry : Tensor()};
}

StepInput Step::hvp_slope(const StepOutput& g, const StepInput& v, const StepInput& dx) const {
  return dispatch_cell(mode, [&](auto cell) {
    using Cell = decltype(cell);
    const auto point = split_gates<Cell>(x);
    const auto moving_twice = moving(
        moving(point, split_gates<Cell>(v)), moving(split_gates<Cell>(dx), split_gates<Cell>({})));
    return join_gates(
        Cell::vjp(moving_twice, fixed(fixed(CellOutput<Term>{{g.out}, {g.c}}))), point.gates[0].t,
        [](const Dual<Dual<Term>>& y) { return y.slope.slope.t; });
  });
}

Tensor Timeline::first(const Tensor& sequence) const {
  return sequence.defined() ? sequence.select(2, reverse ? -1 : 0) : sequence;
}

Tensor Timeline::impulse(const Tensor& value) const {
  if (!value.defined()) {
    return value;
  }
  const Tensor head = value.unsqueeze(2);
  const Tensor rest = zeros_beside(head, 2, steps - 1);
  return reverse ? at::cat({rest, head}, 2) : at::cat({head, rest}, 2);
}

Tensor Timeline::previous(const Tensor& sequence, const Tensor& initial) const {
  if (!sequence.defined()) {
    return impulse(initial);
  }
  const Tensor head = initial.defined() ? initial.unsqueeze(2) : zeros_beside(sequence, 2, 1);
  const Tensor rest = sequence.narrow_symint(2, reverse ? 1 : 0, steps - 1);
  return reverse ? at::cat({rest, head}, 2) : at::cat({head, rest}, 2);
}

std::vector<InputSpan> input_spans(Mode mode, const c10::SymInt& hidden_size) {
  if (mode == Mode::Gru) {
    return {{0, 0, hidden_size * 2}, {hidden_size * 2, hidden_size * 3, hidden_size}};
  }
  return {{0, 0, hidden_size * gate_count(mode)}};
}

Tensor gates_from_input(Mode mode, const Tensor& x) {
  if (mode != Mode::Gru || !x.defined()) {
    return x;
  }
  const auto rzn = x.chunk(3, -1);
  return at::cat({rzn[0], rzn[1], zeros_beside(x, -1, x.sym_size(-1) / 3), rzn[2]}, -1);
}

Tensor gates_from_hidden(Mode mode, const Tensor& x) {
  if (mode != Mode::Gru || !x.defined()) {
    return x;
  }
  return at::cat({x, zeros_beside(x, -1, x.sym_size(-1) / 3)}, -1);
}

Tensor hidden_gates(Mode mode, const Tensor& gates) {
  if (mode != Mode::Gru || !gates.defined()) {
    return gates;
  }
  return gates.narrow_symint(-1, 0, gates.sym_size(-1) / 4 * 3);
}

Tensor plus(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined()) {
    return a.defined() ? a : b;
  }
  return a.add(b);
}

Tensor dense(const Tensor& x, const Tensor& w) {
  return w.defined() ? dense_transposed(x, w.mT()) : w;
}

Tensor dense_transposed(const Tensor& g, const Tensor& w) {
  if (!g.defined() || !w.defined()) {
    return {};
  }
  auto sizes = g.sym_sizes().vec();
  sizes.back() = w.sym_size(2);
  // Under vmap, bmm would copy a shared matrix for every sample, where mm folds the samples.
  const bool one_group = w.sym_size(0).maybe_as_int() == 1;
  const Tensor rows = as_matrices(g);
  return (one_group ? rows.squeeze(0).mm(w.squeeze(0)) : rows.bmm(w)).reshape_symint(sizes);
}

Tensor dense_weight_grad(const Tensor& g, const Tensor& x) {
  return g.defined() && x.defined() ? at::_rnn_weight_grad(as_matrices(g), as_matrices(x))
                                    : Tensor();
}

void check_argument(
    const char* op,
    const char* name,
    const Tensor& t,
    c10::SymIntArrayRef sizes,
    const TensorOptions& options) {
  if (!t.defined()) {
    return;
  }
  TORCH_CHECK(
      t.sym_sizes() == sizes, op, ": expected ", name, " of shape ", sizes, ", but got ",
      t.sym_sizes());
  TORCH_CHECK(
      t.dtype() == options.dtype() && t.device() == options.device() && t.layout() == kStrided, op,
      ": expected ", name, " to be a strided ", options.dtype(), " tensor on ", options.device(),
      ", but got a ", t.layout(), " ", t.dtype(), " tensor on ", t.device());
}

} // namespace at::native::rnn
