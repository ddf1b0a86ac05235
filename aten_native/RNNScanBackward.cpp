#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/native/RNNScanBackward.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#else
#include <ATen/ops/_rnn_linear_scan.h>
#include <ATen/ops/_rnn_scan.h>
#include <ATen/ops/cat.h>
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
  const auto [want_input, want_h0, want_c0, want_w_ih, want_w_hh, want_b_ih, want_b_hh, want_w_hr] =
      wanted;
  const Timeline time{x.input.sym_size(2), reverse};
  const Tensor h_prev =
      want_w_hh || mode == Mode::Gru ? conjugate(time.previous(z.h, x.h0)) : Tensor();
  const Tensor c_prev = mode == Mode::Lstm ? conjugate(time.previous(z.c, x.c0)) : Tensor();
  const LinearScan system{
      {mode, {conjugate(z.gates), carry_of(mode, h_prev, c_prev)}},
      conjugate(x.w.w_hh),
      conjugate(x.w.w_hr),
      time};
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
