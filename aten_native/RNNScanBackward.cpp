#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/native/RNNScanBackward.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#else
#include <ATen/ops/_rnn_linear_scan.h>
#include <ATen/ops/_rnn_scan.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones_like.h>
#endif

namespace at::native::rnn {

Sequences scan(const ScanInputs& x, Mode mode, bool reverse) {
  return as_sequences(at::_rnn_scan(
      x.input, x.h0, or_nullopt(x.c0), x.w.w_ih, x.w.w_hh, or_nullopt(x.w.b_ih),
      or_nullopt(x.w.b_hh), or_nullopt(x.w.w_hr), static_cast<int64_t>(mode), reverse));
}

Sequences LinearScan::solve(const Sequences& u, bool transpose) const {
  return as_sequences(at::_rnn_linear_scan(
      or_nullopt(u.h), or_nullopt(u.c), or_nullopt(u.gates), or_nullopt(u.out), cells.x.gates,
      or_nullopt(cells.x.carry), w_hh, or_nullopt(w_hr), static_cast<int64_t>(cells.mode),
      time.reverse, transpose));
}

namespace {

thread_local WeightFactors* collected = nullptr;
constexpr size_t kInputWeight = 3, kHiddenWeight = 4, kProjection = 7;

// One step's gradients of its input and states. A Jacobian pulls many gradients back through each
// point, so the cell's slopes are worked out once, and the gates are never held all together.
ScanInputs step_backward(
    const Step& cell,
    const StepOutput& grad,
    const Weights& w,
    bool want_input,
    bool want_h0) {
  const Mode mode = cell.mode;
  const Tensor like = cell.x.gates.chunk(gate_count(mode), -1)[0];
  const auto slopes = [&](const Tensor& g, const StepOutput& unit) {
    return g.defined() ? cell.vjp(unit) : StepInput();
  };
  const StepInput by_out = slopes(grad.out, {at::ones_like(like), {}});
  const StepInput by_c = slopes(grad.c, {{}, at::ones_like(like)});
  const auto pulled = [&](const auto& part) {
    const auto term = [&](const Tensor& g, const StepInput& by) {
      return g.defined() ? g.mul(part(by)) : g;
    };
    return plus(term(grad.out, by_out), term(grad.c, by_c));
  };
  const auto size = like.sym_size(-1);
  ScanInputs result;
  for (int64_t k = 0; k < gate_count(mode); ++k) {
    // A GRU's third gate comes from h0 alone, and its fourth from the input alone.
    const bool to_input = want_input && (mode != Mode::Gru || k != 2);
    const bool to_h0 = want_h0 && k < weight_gate_count(mode);
    if (!to_input && !to_h0) {
      continue;
    }
    const Tensor g =
        pulled([&](const StepInput& by) { return by.gates.narrow_symint(-1, size * k, size); });
    const auto rows = size * std::min(k, weight_gate_count(mode) - 1);
    if (to_input) {
      result.input = plus(result.input, dense_transposed(g, w.w_ih.narrow_symint(1, rows, size)));
    }
    if (to_h0) {
      result.h0 = plus(result.h0, dense_transposed(g, w.w_hh.narrow_symint(1, rows, size)));
    }
  }
  if (mode == Mode::Lstm || (mode == Mode::Gru && want_h0)) {
    Tensor& initial = mode == Mode::Gru ? result.h0 : result.c0;
    initial = plus(initial, pulled([](const StepInput& by) { return by.carry; }));
  }
  return result;
}

} // namespace

void WeightFactors::collect_into(WeightFactors* factors) {
  collected = factors;
}

// With z = F(z, x), the multipliers m = (I - L^T)^-1 grad give the gradient (dF/dx)^T m.
//
// NOTE [ Complex RNN gradients ]
// Every step is holomorphic and has real coefficients, so the conjugate transpose of a Jacobian is
// its plain transpose at the conjugate point. Backward formulas conjugate what they saved, and
// then go on as for real numbers.
ScanInputs scan_backward(
    const Sequences& grad,
    const ScanInputs& x,
    const Sequences& z,
    Mode mode,
    bool reverse,
    std::array<bool, 8> wanted) {
  if (!any_defined(grad)) {
    return {};
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  WeightFactors* const factors = std::exchange(collected, nullptr);
  for (const auto matrix : {kInputWeight, kHiddenWeight, kProjection}) {
    wanted[matrix] &= !factors || !factors->wanted[matrix];
  }
  const auto [want_input, want_h0, want_c0, want_w_ih, want_w_hh, want_b_ih, want_b_hh, want_w_hr] =
      wanted;
  const Timeline time{x.input.sym_size(2), reverse};
  const Tensor h_prev =
      want_w_hh || factors || mode == Mode::Gru ? conjugate(time.previous(z.h, x.h0)) : Tensor();
  const Tensor c_prev = mode == Mode::Lstm ? conjugate(time.previous(z.c, x.c0)) : Tensor();
  const LinearScan system{
      {mode, {conjugate(z.gates), carry_of(mode, h_prev, c_prev)}},
      conjugate(x.w.w_hh),
      conjugate(x.w.w_hr),
      time};
  const bool want_weights =
      factors || want_w_ih || want_w_hh || want_b_ih || want_b_hh || want_w_hr;
  if (time.steps.maybe_as_int() == 1 && !want_weights && !x.w.w_hr.defined() &&
      !grad.gates.defined() && (grad.h.defined() || (mode == Mode::Lstm && grad.c.defined()))) {
    const Weights w{conjugate(x.w.w_ih), system.w_hh, {}, {}, {}};
    const ScanInputs g =
        step_backward(system.cells, cell_part(mode, grad, {}), w, want_input, want_h0);
    return {g.input, time.first(g.h0), time.first(g.c0), {}};
  }
  const Sequences m = system.solve(grad, /*transpose=*/true);

  ScanInputs result;
  const auto spans = input_spans(mode, z.gates.sym_size(3) / gate_count(mode));
  const auto join_spans = [&](const auto& piece) {
    std::vector<Tensor> pieces;
    for (const auto& span : spans) {
      pieces.push_back(piece(span));
    }
    return pieces.size() == 1 ? pieces[0] : at::cat(pieces, 1);
  };
  const auto columns = [](const Tensor& gates, const InputSpan& span) {
    return gates.narrow_symint(-1, span.column, span.size);
  };
  if (want_input) {
    for (const auto& span : spans) {
      const Tensor w = conjugate(x.w.w_ih).narrow_symint(1, span.row, span.size);
      result.input = plus(result.input, dense_transposed(columns(m.gates, span), w));
    }
  }
  if (factors && factors->wanted[kInputWeight]) {
    const auto by_rows = [&](const InputSpan& span) {
      return columns(m.gates, span).flatten(1, 2).mT();
    };
    factors->found[kInputWeight] = {join_spans(by_rows).mT(), conjugate(x.input).flatten(1, 2)};
  }
  if (factors && factors->wanted[kHiddenWeight]) {
    factors->found[kHiddenWeight] = {
        hidden_gates(mode, m.gates).flatten(1, 2), h_prev.flatten(1, 2)};
  }
  if (factors && factors->wanted[kProjection]) {
    factors->found[kProjection] = {m.h.flatten(1, 2), conjugate(z.out).flatten(1, 2)};
  }
  if (want_w_ih) {
    const Tensor input = conjugate(x.input).flatten(1, 2);
    result.w.w_ih = join_spans(
        [&](const InputSpan& span) { return dense_weight_grad(columns(m.gates, span), input); });
  }
  if (want_w_hh) {
    result.w.w_hh = dense_weight_grad(hidden_gates(mode, m.gates), h_prev);
  }
  if (want_b_ih || want_b_hh) {
    const Tensor total = m.gates.sum({1, 2});
    if (want_b_ih) {
      result.w.b_ih = join_spans([&](const InputSpan& span) { return columns(total, span); });
    }
    if (want_b_hh) {
      // A copy, since callers scale each gradient in place.
      result.w.b_hh = hidden_gates(mode, total).clone();
    }
  }
  if (want_w_hr) {
    result.w.w_hr = dense_weight_grad(m.h, conjugate(z.out));
  }
  if (want_h0) {
    result.h0 = dense_transposed(hidden_gates(mode, time.first(m.gates)), system.w_hh);
  }
  if (mode == Mode::Gru ? want_h0 : want_c0) {
    const Step first{mode, {time.first(system.cells.x.gates), time.first(system.cells.x.carry)}};
    const Sequences m_first = m.map([&](const Tensor& t) { return time.first(t); });
    Tensor& initial = mode == Mode::Gru ? result.h0 : result.c0;
    initial = plus(initial, first.vjp(cell_part(mode, m_first, system.w_hr)).carry);
  }
  return result;
}

} // namespace at::native::rnn
