#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/core/Tensor.h>
#include <ATen/native/RNNSteps.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#include <ATen/NativeFunctions.h>
#else
#include <ATen/ops/_rnn_linear_scan_native.h>
#include <ATen/ops/_rnn_scan_native.h>
#include <ATen/ops/_rnn_weight_grad_native.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#endif

// NOTE [ RNN scan operators ]
// _rnn_scan runs one direction of one recurrent layer, for G independent sets of weights:
//
//   gates_t      = w_ih x_t + b_ih + w_hh h_{t-1} + b_hh
//   (out_t, c_t) = cell(gates_t, carry_{t-1})                see NOTE [ Recurrent cells ]
//   h_t          = w_hr out_t, or out_t itself without w_hr
//
//   input [G, N, T, I]    w_ih [G, K * H, I]    b_ih, b_hh [G, K * H]    h     [G, N, T, P]
//   h0    [G, N, P]       w_hh [G, K * H, P]    w_hr       [G, P, H]     c     [G, N, T, H]
//   c0    [G, N, H]                                                      gates [G, N, T, gates * H]
//                                                                        out   [G, N, T, H]
//
// Only an LSTM has c, and only one with w_hr has out; otherwise their last dimension is 0.
//
// Write these equations as z = F(z) for z = (h, c, gates, out), and let L be F's Jacobian in z with
// the initial state held fixed. _rnn_linear_scan solves (I - L) z = u, or with `transpose` (I -
// L^T) z = u, where L is taken at the given gates and carries (`carry` holds carry_{t-1} at step
// t). The first is forward mode through _rnn_scan and the second is backpropagation through time.
// The derivatives of a linear solve are solves with the same matrix, so the two operators are
// closed under differentiation, and all of their outputs are differentiable.
//
// _rnn_weight_grad(grad [G, R, out], input [G, R, in]) is bmm(grad.mT, input). Per-sample gradients
// make G large, R short and the result the largest tensor of all, which BLAS handles poorly.

namespace at::native {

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
    TORCH_CHECK(
        sequence.dim() == 4, op, ": expected a 4-D sequence, but got ", sequence.dim(), "-D");
    TORCH_CHECK(w_hh.dim() == 3, op, ": expected a 3-D w_hh, but got ", w_hh.dim(), "-D");
    TORCH_CHECK(
        sequence.layout() == kStrided && (sequence.is_floating_point() || sequence.is_complex()),
        op, ": expected a strided floating point or complex sequence, but got a ",
        sequence.layout(), " ", sequence.dtype(), " one");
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
    out_size = w_hr.defined() ? hidden : 0;
    gates_size = hidden * gate_count(mode);
    check("w_hh", w_hh, {groups, weight_rows, h_size});
    check("w_hr", w_hr, {groups, h_size, hidden});
  }

  void check(const char* name, const Tensor& t, c10::SymIntArrayRef sizes) const {
    check_argument(op_, name, t, sizes, options_);
  }

  void check_sequence(const char* name, const Tensor& t, const c10::SymInt& size) const {
    check(name, t, {groups, rows, steps, size});
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor> empty_results() const {
    const auto sequence = [&](const c10::SymInt& size) {
      return at::empty_symint({groups, rows, steps, size}, options_);
    };
    return {sequence(h_size), sequence(c_size), sequence(gates_size), sequence(out_size)};
  }

  c10::SymInt groups, rows, steps, hidden, weight_rows, h_size, c_size, gates_size, out_size;

 private:
  const char* op_;
  TensorOptions options_;
};

} // namespace
} // namespace rnn

// The Meta kernels check the arguments and allocate the results, for every device.

std::tuple<Tensor, Tensor, Tensor, Tensor> _rnn_scan_meta(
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

std::tuple<Tensor, Tensor, Tensor, Tensor> _rnn_linear_scan_meta(
    const std::optional<Tensor>& u_h,
    const std::optional<Tensor>& u_c,
    const std::optional<Tensor>& u_gates,
    const std::optional<Tensor>& u_out,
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
  s.check_sequence("u_out", or_undefined(u_out), s.out_size);
  s.check_sequence("gates", gates, s.gates_size);
  s.check_sequence("carry", or_undefined(carry), s.hidden);
  return s.empty_results();
}

std::tuple<Tensor, Tensor, Tensor, Tensor> _rnn_scan(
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
  const Sequences z = as_sequences(results);
  if (z.gates.numel() == 0) {
    return results;
  }
  const Mode cell = to_mode(mode);
  StepwiseScan(cell, reverse, w_hh, or_undefined(w_hr), z)
      .forward(input, w_ih, joined_biases(cell, b_ih, b_hh), {h0, or_undefined(c0), {}, {}});
  return results;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> _rnn_linear_scan(
    const std::optional<Tensor>& u_h,
    const std::optional<Tensor>& u_c,
    const std::optional<Tensor>& u_gates,
    const std::optional<Tensor>& u_out,
    const Tensor& gates,
    const std::optional<Tensor>& carry,
    const Tensor& w_hh,
    const std::optional<Tensor>& w_hr,
    int64_t mode,
    bool reverse,
    bool transpose) {
  using namespace rnn;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  auto results = _rnn_linear_scan_meta(
      u_h, u_c, u_gates, u_out, gates, carry, w_hh, w_hr, mode, reverse, transpose);
  if (gates.numel() == 0) {
    return results;
  }
  const StepwiseScan scan(to_mode(mode), reverse, w_hh, or_undefined(w_hr), as_sequences(results));
  const Sequences u = given_sequences({u_h, u_c, u_gates, u_out});
  const StepInput point{gates, or_undefined(carry)};
  transpose ? scan.adjoint(u, point) : scan.tangent(u, point);
  return results;
}

Tensor _rnn_weight_grad_meta(const Tensor& grad, const Tensor& input) {
  TORCH_CHECK(
      grad.dim() == 3 && input.dim() == 3 &&
          grad.sym_sizes().slice(0, 2) == input.sym_sizes().slice(0, 2),
      "_rnn_weight_grad: expected 3-D tensors that agree in two dimensions, but got ",
      grad.sym_sizes(), " and ", input.sym_sizes());
  TORCH_CHECK(
      grad.dtype() == input.dtype() && grad.device() == input.device() &&
          grad.layout() == kStrided && input.layout() == kStrided,
      "_rnn_weight_grad: expected strided tensors of one dtype on one device");
  TORCH_CHECK(
      grad.is_floating_point() || grad.is_complex(),
      "_rnn_weight_grad: expected floating point or complex tensors, but got ", grad.dtype());
  return at::empty_symint({grad.sym_size(0), grad.sym_size(2), input.sym_size(2)}, grad.options());
}

Tensor _rnn_weight_grad(const Tensor& grad, const Tensor& input) {
  Tensor result = _rnn_weight_grad_meta(grad, input);
  return at::bmm_out(result, grad.mT(), input);
}

} // namespace at::native
