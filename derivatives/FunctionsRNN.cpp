#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <torch/csrc/autograd/FunctionsRNN.h>

#include <ATen/functorch/TensorWrapper.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#else
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>
#endif

namespace torch::autograd::generated::details {

using at::Tensor;
using namespace at::native::rnn;

namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> as_tuple(Sequences z) {
  return {std::move(z.h), std::move(z.c), std::move(z.gates), std::move(z.out)};
}

// What the cells receive when a linear scan's solution is z.
StepInput cell_arguments(const LinearScan& system, const Sequences& z) {
  return {z.gates, system.time.previous(carry_of(system.cells.mode, z.h, z.c))};
}

// An absent tangent reaches a formula as a ZeroTensor, which a transform's wrapper conceals.
Tensor unless_zero(const Tensor& tangent) {
  Tensor value = tangent;
  while (const auto* wrapper =
             value.defined() ? at::functorch::maybeGetTensorWrapper(value) : nullptr) {
    value = wrapper->value();
  }
  return value.defined() && value._is_zerotensor() ? Tensor() : tangent;
}

StepInput unless_zero(const StepInput& tangent) {
  return {unless_zero(tangent.gates), unless_zero(tangent.carry)};
}

// A sum of products with the gates' columns. The gates are the widest of all sequences, so the
// factors are joined instead, and the sum is written once.
class GateSum {
 public:
  // `place` is gates_from_input or gates_from_hidden.
  void add(const Tensor& x, const Tensor& w, Tensor (*place)(Mode, const Tensor&), Mode mode) {
    if (x.defined() && w.defined()) {
      inputs_.push_back(x);
      weights_.push_back(place(mode, w.mT()));
    }
  }

  Tensor total() const {
    if (inputs_.size() < 2) {
      return inputs_.empty() ? Tensor() : dense_transposed(inputs_[0], weights_[0]);
    }
    return dense_transposed(at::cat(inputs_, -1), at::cat(weights_, 1));
  }

 private:
  std::vector<Tensor> inputs_, weights_;
};

} // namespace

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> rnn_scan_backward(
    const Sequences& grad,
    const Tensor& input,
    const Tensor& h0,
    const std::optional<Tensor>& c0,
    const Tensor& w_ih,
    const Tensor& w_hh,
    const std::optional<Tensor>& w_hr,
    const Sequences& z,
    int64_t mode,
    bool reverse,
    std::array<bool, 8> wanted) {
  const ScanInputs x{input, h0, or_undefined(c0), {w_ih, w_hh, {}, {}, or_undefined(w_hr)}};
  const ScanInputs g = scan_backward(grad, x, z, to_mode(mode), reverse, wanted);
  return {g.input, g.h0, g.c0, g.w.w_ih, g.w.w_hh, g.w.b_ih, g.w.b_hh, g.w.w_hr};
}

// z = F(z, x), so (I - L) dz = (dF/dx) dx.
std::tuple<Tensor, Tensor, Tensor, Tensor> rnn_scan_jvp(
    const ScanInputs& tangent,
    const Tensor& input,
    const Tensor& h0,
    const Tensor& c0,
    const Tensor& w_ih,
    const Tensor& w_hh,
    const Tensor& w_hr,
    const Sequences& z,
    int64_t mode,
    bool reverse) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Mode cell = to_mode(mode);
  const Timeline time{input.sym_size(2), reverse};
  const Tensor h_prev = time.previous(z.h, h0);
  const Tensor carry = cell == Mode::Lstm ? time.previous(z.c, c0) : carry_of(cell, h_prev, {});
  const LinearScan system{{cell, {z.gates, carry}}, w_hh, w_hr, time};
  const Tensor dh0 = unless_zero(tangent.h0), dc0 = unless_zero(tangent.c0);
  const Weights& dw = tangent.w;

  GateSum gates;
  gates.add(unless_zero(tangent.input), w_ih, gates_from_input, cell);
  gates.add(input, unless_zero(dw.w_ih), gates_from_input, cell);
  gates.add(h_prev, unless_zero(dw.w_hh), gates_from_hidden, cell);
  gates.add(time.impulse(dh0), w_hh, gates_from_hidden, cell);
  const Tensor ones = at::ones({}, input.options())
                          .expand_symint({input.sym_size(0), input.sym_size(1), time.steps, 1});
  const auto as_column = [](const Tensor& bias) {
    return bias.defined() ? bias.unsqueeze(2) : bias;
  };
  gates.add(ones, as_column(unless_zero(dw.b_ih)), gates_from_input, cell);
  gates.add(ones, as_column(unless_zero(dw.b_hh)), gates_from_hidden, cell);
  const Step first{cell, {time.first(z.gates), time.first(carry)}};
  const StepOutput from_start = first.jvp({Tensor(), carry_of(cell, dh0, dc0)});

  Sequences u = from_cell({time.impulse(from_start.out), time.impulse(from_start.c)}, w_hr);
  u.gates = gates.total();
  u.h = plus(u.h, dense(z.out, unless_zero(dw.w_hr)));
  return as_tuple(system.solve(u, /*transpose=*/false));
}

// One more solve, in the other orientation, gives the gradient of u. Of the two solutions call the
// untransposed one v and the transposed one m: the other gradients are those of m^T L v. In the
// cells' point that is a Hessian applied to v, and so the slope of their vjp along v.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> rnn_linear_scan_backward(
    const Sequences& grad,
    const Tensor& gates,
    const std::optional<Tensor>& carry,
    const Tensor& w_hh,
    const std::optional<Tensor>& w_hr,
    const Sequences& z,
    int64_t mode,
    bool reverse,
    bool transpose,
    std::array<bool, 8> wanted) {
  if (!any_defined(grad)) {
    return {};
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto
      [want_h, want_c, want_u_gates, want_out, want_gates, want_carry, want_w_hh, want_w_hr] =
          wanted;
  const Mode cell = to_mode(mode);
  // See NOTE [ Complex RNN gradients ]
  const LinearScan system{
      {cell, {conjugate(gates), conjugate(or_undefined(carry))}},
      conjugate(w_hh),
      conjugate(or_undefined(w_hr)),
      {gates.sym_size(2), reverse}};
  const Sequences saved = z.map(conjugate);
  const Sequences grad_u = system.solve(grad, !transpose);
  const Sequences& v = transpose ? grad_u : saved;
  const Sequences& m = transpose ? saved : grad_u;

  StepInput grad_point;
  if (want_gates || want_carry) {
    grad_point = system.cells.hvp(cell_part(cell, m, system.w_hr), cell_arguments(system, v));
  }
  return {
      want_h ? grad_u.h : Tensor(),
      want_c ? grad_u.c : Tensor(),
      want_u_gates ? grad_u.gates : Tensor(),
      want_out ? grad_u.out : Tensor(),
      grad_point.gates,
      grad_point.carry,
      want_w_hh ? dense_weight_grad(hidden_gates(cell, m.gates), system.time.previous(v.h))
                : Tensor(),
      want_w_hr ? dense_weight_grad(m.h, v.out) : Tensor()};
}

// (I - L) z = u, so (I - L) dz = du + dL z, and likewise for the transpose.
std::tuple<Tensor, Tensor, Tensor, Tensor> rnn_linear_scan_jvp(
    const Sequences& du,
    const StepInput& dpoint,
    const Tensor& w_hh_t,
    const Tensor& w_hr_t,
    const StepInput& point,
    const Tensor& w_hh,
    const Tensor& w_hr,
    const Sequences& z,
    int64_t mode,
    bool reverse,
    bool transpose) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Mode cell = to_mode(mode);
  const LinearScan system{{cell, point}, w_hh, w_hr, {point.gates.sym_size(2), reverse}};
  const Tensor dw_hh = unless_zero(w_hh_t), dw_hr = unless_zero(w_hr_t);
  Sequences dl_z;
  if (transpose) {
    const StepInput slope = system.cells.hvp(cell_part(cell, z, w_hr), unless_zero(dpoint));
    dl_z = from_carry(cell, slope.carry);
    dl_z.h = plus(dl_z.h, dense_transposed(hidden_gates(cell, z.gates), dw_hh));
    dl_z = dl_z.map([&](const Tensor& t) { return system.time.flipped().previous(t); });
    dl_z.gates = slope.gates;
    dl_z.out = dense_transposed(z.h, dw_hr);
  } else {
    dl_z = from_cell(system.cells.jvp_slope(cell_arguments(system, z), dpoint), w_hr);
    dl_z.h = plus(dl_z.h, dense(z.out, dw_hr));
    dl_z.gates = gates_from_hidden(cell, dense(system.time.previous(z.h), dw_hh));
  }
  return as_tuple(
      system.solve(plus(du.map([](const Tensor& t) { return unless_zero(t); }), dl_z), transpose));
}

// The result is linear in g and in v, and the cell's derivatives are symmetric in their directions.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> rnn_cell_hvp_backward(
    const StepInput& grad,
    const Tensor& gates,
    const std::optional<Tensor>& carry,
    const CellOutput<std::optional<Tensor>>& saved_g,
    const Joined<std::optional<Tensor>>& saved_v,
    int64_t mode,
    std::array<bool, 6> wanted) {
  // See NOTE [ Complex RNN gradients ]
  const auto saved = [](const std::optional<Tensor>& t) { return conjugate(or_undefined(t)); };
  const Step cell{to_mode(mode), {conjugate(gates), saved(carry)}};
  const StepOutput g{saved(saved_g.out), saved(saved_g.c)};
  const StepInput v{saved(saved_v.gates), saved(saved_v.carry)};
  const StepInput w{grad.gates, cell.x.carry.defined() ? grad.carry : Tensor()};
  const StepInput to_x = wanted[0] || wanted[1] ? cell.hvp_slope(g, v, w) : StepInput();
  const StepOutput to_g = wanted[2] || wanted[3] ? cell.jvp_slope(v, w) : StepOutput();
  const StepInput to_v = wanted[4] || wanted[5] ? cell.hvp(g, w) : StepInput();
  return {to_x.gates, to_x.carry, to_g.out, to_g.c, to_v.gates, to_v.carry};
}

std::tuple<Tensor, Tensor> rnn_cell_hvp_jvp(
    const StepInput& dx,
    const StepOutput& dg,
    const StepInput& dv,
    const StepInput& x,
    const StepOutput& g,
    const StepInput& v,
    const Tensor& result_carry,
    int64_t mode) {
  const Step cell{to_mode(mode), x};
  StepInput total = cell.hvp_slope(g, v, unless_zero(dx));
  for (const StepInput& term :
       {cell.hvp({unless_zero(dg.out), unless_zero(dg.c)}, v), cell.hvp(g, unless_zero(dv))}) {
    total = {plus(total.gates, term.gates), plus(total.carry, term.carry)};
  }
  return {total.gates, total.carry.defined() ? total.carry : at::zeros_like(result_carry)};
}

} // namespace torch::autograd::generated::details
