#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/core/Tensor.h>
#include <ATen/native/RNNScanKernel.h>
#include <ATen/native/RNNScanMath.h>
#include <c10/util/irange.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#include <ATen/NativeFunctions.h>
#else
#include <ATen/ops/_rnn_linear_scan_native.h>
#include <ATen/ops/_rnn_scan_native.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#endif

// NOTE [ RNN scan operators ]
// _rnn_scan runs one direction of one recurrent layer, for G independent sets of weights:
//
//   gates_t    = w_ih x_t + b_ih + w_hh h_{t-1} + b_hh
//   (out, c_t) = cell(gates_t, carry_{t-1})                  see NOTE [ Recurrent cells ]
//   h_t        = w_hr out, or out itself without w_hr
//
//   input [G, N, T, I]    w_ih [G, K * H, I]    b_ih, b_hh [G, K * H]    h     [G, N, T, P]
//   h0    [G, N, P]       w_hh [G, K * H, P]    w_hr       [G, P, H]     c     [G, N, T, H or 0]
//   c0    [G, N, H]                                                      gates [G, N, T, gates * H]
//
// Write these equations as z = F(z) for z = (h, c, gates), and let L be F's Jacobian in z with the
// initial state held fixed. _rnn_linear_scan solves (I - L) z = u, or with `transpose`
// (I - L^T) z = u, where L is taken at the given gates and carries (`carry` holds carry_{t-1} at
// step t). The first is forward mode through _rnn_scan and the second is backpropagation through
// time. The derivatives of a linear solve are solves with the same matrix, so the two operators are
// closed under differentiation, and all of their outputs are differentiable.

namespace at::native {

DEFINE_DISPATCH(rnn_scan_stub);
DEFINE_DISPATCH(rnn_linear_scan_stub);

namespace rnn {
namespace {

// The sizes of one call, and the checks of each argument against them.
class ScanShape {
 public:
  // `sequence` is the [G, N, T, *] argument that sets the sizes, dtype and device.
  ScanShape(
      const char* op,
      Mode mode,
      const Tensor& sequence,
      const Tensor& w_hh,
      const Tensor& w_hr)
      : op_(op), options_(sequence.options()) {
    TORCH_CHECK(sequence.dim() == 4, op, ": expected a 4-D sequence, but got ", sequence.dim(), "-D");
    TORCH_CHECK(w_hh.dim() == 3, op, ": expected a 3-D w_hh, but got ", w_hh.dim(), "-D");
    TORCH_CHECK(
        sequence.is_floating_point() || sequence.is_complex(), op,
        ": expected a floating point or complex sequence, but got ", sequence.scalar_type());
    TORCH_CHECK(mode == Mode::Lstm || !w_hr.defined(), op, ": only an LSTM takes w_hr");
    groups = sequence.sym_size(0);
    rows = sequence.sym_size(1);
    steps = sequence.sym_size(2);
    TORCH_CHECK(steps > 0, "Expected sequence length to be larger than 0 in RNN");
    hidden = w_hh.sym_size(1) / weight_gate_count(mode);
    TORCH_CHECK(hidden > 0, op, ": expected a hidden size larger than 0");
    weight_rows = hidden * weight_gate_count(mode);
    h_size = w_hr.defined() ? w_hh.sym_size(2) : hidden;
    c_size = mode == Mode::Lstm ? hidden : 0;
    gates_size = hidden * gate_count(mode);
    check("w_hh", w_hh, {groups, weight_rows, h_size});
    check("w_hr", w_hr, {groups, h_size, hidden});
  }

  void check(const char* name, const Tensor& t, c10::SymIntArrayRef sizes) const {
    if (!t.defined()) {
      return;
    }
    TORCH_CHECK(
        t.sym_sizes() == sizes, op_, ": expected ", name, " of shape ", sizes, ", but got ",
        t.sym_sizes());
    TORCH_CHECK(
        t.dtype() == options_.dtype() && t.device() == options_.device() && t.layout() == kStrided,
        op_, ": expected ", name, " to be a strided ", options_.dtype(), " tensor on ",
        options_.device(), ", but got a ", t.layout(), " ", t.dtype(), " tensor on ", t.device());
  }

  void check_sequence(const char* name, const Tensor& t, const c10::SymInt& size) const {
    check(name, t, {groups, rows, steps, size});
  }

  std::tuple<Tensor, Tensor, Tensor> empty_results() const {
    const auto sequence = [&](const c10::SymInt& size) {
      return at::empty_symint({groups, rows, steps, size}, options_);
    };
    return {sequence(h_size), sequence(c_size), sequence(gates_size)};
  }

  c10::SymInt groups, rows, steps, hidden, weight_rows, h_size, c_size, gates_size;

 private:
  const char* op_;
  TensorOptions options_;
};

bool has_fused_kernel(const Tensor& t) {
  return t.is_cpu() && (t.scalar_type() == kFloat || t.scalar_type() == kDouble);
}

Tensor packed(const Tensor& t) {
  return t.defined() ? t.contiguous() : t;
}

Tensor at_step(const Tensor& sequence, int64_t t) {
  return sequence.defined() ? sequence.select(2, t) : sequence;
}

void store(const Tensor& sequence, int64_t t, const Tensor& value) {
  value.defined() ? sequence.select(2, t).copy_(value) : sequence.select(2, t).zero_();
}

// The generic counterparts of the fused kernels, for any device and dtype.
struct GenericScan {
  Mode mode;
  bool reverse;
  Tensor w_hh, w_hr, h, c, gates;

  template <typename F>
  void for_each_step(bool backwards, F&& f) const {
    const auto steps = h.size(2);
    for (const auto i : c10::irange(steps)) {
      f(backwards ? steps - 1 - i : i);
    }
  }

  void forward(const Tensor& bias, Tensor h_prev, Tensor carry) const {
    if (mode == Mode::Gru) {
      gates.chunk(4, -1)[2].zero_();
    }
    if (bias.defined()) {
      gates.add_(bias.unsqueeze(1).unsqueeze(1));
    }
    for_each_step(reverse, [&](int64_t t) {
      const Tensor gates_t = gates.select(2, t);
      hidden_gates(mode, gates_t).add_(dense(h_prev, w_hh));
      const auto y = Step{mode, {gates_t, carry}}.value();
      h_prev = project(y.out, w_hr);
      carry = carry_of(mode, h_prev, y.c);
      store(h, t, h_prev);
      store(c, t, y.c);
    });
  }

  void linear(
      const Tensor& u_h,
      const Tensor& u_c,
      const Tensor& u_gates,
      const StepInput& point,
      bool transpose) const {
    Tensor z_h, z_c, z_gates, z_carry;
    for_each_step(reverse != transpose, [&](int64_t t) {
      const Step step{mode, {at_step(point.gates, t), at_step(point.carry, t)}};
      if (transpose) {
        z_h = plus(at_step(u_h, t), dense_transposed(hidden_gates(mode, z_gates), w_hh));
        z_h = plus(z_h, only_for(Mode::Gru, mode, z_carry));
        z_c = only_for(Mode::Lstm, mode, plus(at_step(u_c, t), z_carry));
        const auto g = step.vjp({project_transposed(z_h, w_hr), z_c});
        z_gates = plus(at_step(u_gates, t), g.gates);
        z_carry = g.carry;
      } else {
        z_gates = plus(at_step(u_gates, t), gates_from_hidden(mode, dense(z_h, w_hh)));
        const auto dy = step.jvp({z_gates, carry_of(mode, z_h, z_c)});
        z_h = plus(at_step(u_h, t), project(dy.out, w_hr));
        z_c = only_for(Mode::Lstm, mode, plus(at_step(u_c, t), dy.c));
      }
      store(h, t, z_h);
      store(c, t, z_c);
      store(gates, t, z_gates);
    });
  }
};

} // namespace
} // namespace rnn

// The Meta kernels check the arguments and allocate the results, for every device.

std::tuple<Tensor, Tensor, Tensor> _rnn_scan_meta(
    const Tensor& input,
    const Tensor& h0,
    const std::optional<Tensor>& c0,
    const Tensor& w_ih,
    const Tensor& w_hh,
    const std::optional<Tensor>& b_ih,
    const std::optional<Tensor>& b_hh,
    const std::optional<Tensor>& w_hr,
    int64_t mode,
    bool /*reverse*/) {
  using namespace rnn;
  const ScanShape s("_rnn_scan", to_mode(mode), input, w_hh, or_undefined(w_hr));
  TORCH_CHECK(h0.defined() && w_ih.defined(), "_rnn_scan: h0 and w_ih are required");
  TORCH_CHECK(
      or_undefined(c0).defined() == (to_mode(mode) == Mode::Lstm),
      "_rnn_scan: an LSTM needs c0, and no other cell takes it");
  s.check("h0", h0, {s.groups, s.rows, s.h_size});
  s.check("c0", or_undefined(c0), {s.groups, s.rows, s.hidden});
  s.check("w_ih", w_ih, {s.groups, s.weight_rows, input.sym_size(3)});
  s.check("b_ih", or_undefined(b_ih), {s.groups, s.weight_rows});
  s.check("b_hh", or_undefined(b_hh), {s.groups, s.weight_rows});
  return s.empty_results();
}

std::tuple<Tensor, Tensor, Tensor> _rnn_linear_scan_meta(
    const std::optional<Tensor>& u_h,
    const std::optional<Tensor>& u_c,
    const std::optional<Tensor>& u_gates,
    const Tensor& gates,
    const std::optional<Tensor>& carry,
    const Tensor& w_hh,
    const std::optional<Tensor>& w_hr,
    int64_t mode,
    bool /*reverse*/,
    bool /*transpose*/) {
  using namespace rnn;
  const Mode cell = to_mode(mode);
  const ScanShape s("_rnn_linear_scan", cell, gates, w_hh, or_undefined(w_hr));
  TORCH_CHECK(
      or_undefined(carry).defined() == (cell == Mode::Lstm || cell == Mode::Gru),
      "_rnn_linear_scan: a GRU or an LSTM needs carry, and no other cell takes it");
  s.check_sequence("u_h", or_undefined(u_h), s.h_size);
  s.check_sequence("u_c", or_undefined(u_c), s.c_size);
  s.check_sequence("u_gates", or_undefined(u_gates), s.gates_size);
  s.check_sequence("gates", gates, s.gates_size);
  s.check_sequence("carry", or_undefined(carry), s.hidden);
  return s.empty_results();
}

std::tuple<Tensor, Tensor, Tensor> _rnn_scan(
    const Tensor& input,
    const Tensor& h0,
    const std::optional<Tensor>& c0,
    const Tensor& w_ih,
    const Tensor& w_hh,
    const std::optional<Tensor>& b_ih,
    const std::optional<Tensor>& b_hh,
    const std::optional<Tensor>& w_hr,
    int64_t mode,
    bool reverse) {
  using namespace rnn;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  auto results = _rnn_scan_meta(input, h0, c0, w_ih, w_hh, b_ih, b_hh, w_hr, mode, reverse);
  const auto& [h, c, gates] = results;
  if (gates.numel() == 0) {
    return results;
  }
  const Mode cell = to_mode(mode);
  const Tensor inputs = input.flatten(1, 2);
  for (const auto& span : input_spans(cell, gates.size(3) / gate_count(cell))) {
    Tensor columns = gates.flatten(1, 2).narrow_symint(2, span.column, span.size);
    at::bmm_out(columns, inputs, w_ih.narrow_symint(1, span.row, span.size).mT());
  }
  const Tensor bias = plus(
      gates_from_input(cell, or_undefined(b_ih)), gates_from_hidden(cell, or_undefined(b_hh)));
  const Tensor carry0 = carry_of(cell, h0, or_undefined(c0));
  const Tensor projection = or_undefined(w_hr);
  if (has_fused_kernel(input)) {
    rnn_scan_stub(
        kCPU, ScanBuffers{cell, reverse, w_hh, projection, h, c, gates}, packed(bias),
        packed(dense(h0, w_hh)), packed(carry0));
  } else {
    GenericScan{cell, reverse, w_hh, projection, h, c, gates}.forward(bias, h0, carry0);
  }
  return results;
}

std::tuple<Tensor, Tensor, Tensor> _rnn_linear_scan(
    const std::optional<Tensor>& u_h,
    const std::optional<Tensor>& u_c,
    const std::optional<Tensor>& u_gates,
    const Tensor& gates,
    const std::optional<Tensor>& carry,
    const Tensor& w_hh,
    const std::optional<Tensor>& w_hr,
    int64_t mode,
    bool reverse,
    bool transpose) {
  using namespace rnn;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  auto results =
      _rnn_linear_scan_meta(u_h, u_c, u_gates, gates, carry, w_hh, w_hr, mode, reverse, transpose);
  const auto& [z_h, z_c, z_gates] = results;
  if (gates.numel() == 0) {
    return results;
  }
  const Mode cell = to_mode(mode);
  const Tensor projection = or_undefined(w_hr);
  if (has_fused_kernel(gates)) {
    rnn_linear_scan_stub(
        kCPU, ScanBuffers{cell, reverse, w_hh, projection, z_h, z_c, z_gates},
        packed(or_undefined(u_h)), packed(or_undefined(u_c)), packed(or_undefined(u_gates)),
        packed(gates), packed(or_undefined(carry)), transpose);
  } else {
    GenericScan{cell, reverse, w_hh, projection, z_h, z_c, z_gates}.linear(
        or_undefined(u_h), or_undefined(u_c), or_undefined(u_gates), {gates, or_undefined(carry)},
        transpose);
  }
  return results;
}

} // namespace at::native
