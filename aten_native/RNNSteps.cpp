#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/native/RNNSteps.h>

#include <ATen/record_function.h>
#include <c10/util/irange.h>

namespace at::native::rnn {
namespace {

void assign(const Tensor& target, const Tensor& value) {
  if (target.defined()) {
    value.defined() ? target.copy_(value) : target.zero_();
  }
}

void add_to(const Tensor& target, const Tensor& value) {
  if (target.defined() && value.defined()) {
    target.add_(value);
  }
}

void spell_out(Mode mode, Pass pass, const CellOperands<Tensor>& t) {
  const Step step{mode, t.x};
  if (pass == Pass::Value) {
    const StepOutput y = step.value();
    assign(t.y.out, y.out);
    assign(t.y.c, y.c);
  } else if (pass == Pass::Jvp) {
    const StepOutput dy = step.jvp(t.dx);
    add_to(t.y.out, dy.out);
    add_to(t.y.c, dy.c);
  } else if (pass == Pass::Vjp) {
    const StepInput dx = step.vjp(t.y);
    add_to(t.dx.gates, dx.gates);
    add_to(t.dx.carry, dx.carry);
  } else {
    const StepInput slope = step.vjp_slope(t.y, t.dx);
    assign(t.result.gates, slope.gates);
    assign(t.result.carry, slope.carry);
  }
}

// Or BLAS might copy the matrices at every step. Groups that are views of one stay so.
Tensor for_blas(const Tensor& w) {
  if (!w.defined()) {
    return w;
  }
  return w.stride(0) == 0 ? w.narrow(0, 0, 1).contiguous().expand_as(w) : w.contiguous();
}

Tensor select_time(const Tensor& sequence, int64_t t) {
  return sequence.defined() ? sequence.select(2, t) : sequence;
}

} // namespace

void cell_pass(Mode mode, Pass pass, const CellOperands<Tensor>& operands) {
  const Tensor& gates = operands.x.gates;
  if (!has_cell_kernel(gates)) {
    return spell_out(mode, pass, operands);
  }
  RECORD_FUNCTION("rnn_cell_pass", c10::ArrayRef<const IValue>{});
  rnn_cell_pass_stub(
      gates.device().type(), mode, pass, operands.map([](const TensorBase& t) { return t; }));
}

StepwiseScan::StepwiseScan(
    Mode mode,
    bool reverse,
    const Tensor& w_hh,
    const Tensor& w_hr,
    Sequences z)
    : mode_(mode),
      reverse_(reverse),
      steps_(z.gates.size(2)),
      w_hh_(for_blas(w_hh)),
      w_hr_(for_blas(w_hr)),
      z_{z.h, mode == Mode::Lstm ? z.c : Tensor(), z.gates, w_hr.defined() ? z.out : Tensor()} {}

void StepwiseScan::forward(
    const Tensor& input,
    const Tensor& w_ih,
    const Tensor& bias,
    Sequences before) const {
  assign(z_.gates, over_rows_and_steps(bias));
  const Tensor rows = input.flatten(1, 2), gates = z_.gates.flatten(1, 2);
  for (const auto& span : input_spans(mode_, z_.gates.size(3) / gate_count(mode_))) {
    gates.narrow_symint(2, span.column, span.size)
        .baddbmm_(rows, w_ih.narrow_symint(1, span.row, span.size).mT());
  }
  const Tensor w_hh = w_hh_.mT(), w_hr = w_hr_.defined() ? w_hr_.mT() : w_hr_;
  for (const auto step : c10::irange(steps_)) {
    const Sequences z = results_at(step);
    hidden_gates(mode_, z.gates).baddbmm_(before.h, w_hh);
    const StepInput x{z.gates, carry_of(mode_, before.h, before.c)};
    cell_pass(mode_, Pass::Value, {x, {}, cell_part(mode_, z, w_hr), {}});
    if (w_hr.defined()) {
      z.h.baddbmm_(z.out, w_hr, /*beta=*/0);
    }
    before = z;
  }
}

void StepwiseScan::tangent(const Sequences& u, const StepInput& point) const {
  start_from(u);
  const Tensor w_hh = w_hh_.mT(), w_hr = w_hr_.defined() ? w_hr_.mT() : w_hr_;
  Sequences before;
  for (const auto step : c10::irange(steps_)) {
    const Sequences z = results_at(step);
    if (step > 0) {
      hidden_gates(mode_, z.gates).baddbmm_(before.h, w_hh);
    }
    const StepInput dx{z.gates, carry_of(mode_, before.h, before.c)};
    cell_pass(mode_, Pass::Jvp, {point_at(step, point), dx, cell_part(mode_, z, w_hr), {}});
    if (w_hr.defined()) {
      z.h.baddbmm_(z.out, w_hr);
    }
    before = z;
  }
}

void StepwiseScan::adjoint(const Sequences& u, const StepInput& point) const {
  start_from(u);
  Sequences z = results_at(steps_ - 1);
  for (int64_t step = steps_ - 1; step >= 0; --step) {
    const Sequences before = step > 0 ? results_at(step - 1) : Sequences();
    if (w_hr_.defined()) {
      z.out.baddbmm_(z.h, w_hr_);
    }
    const StepInput dx{z.gates, carry_of(mode_, before.h, before.c)};
    cell_pass(mode_, Pass::Vjp, {point_at(step, point), dx, cell_part(mode_, z, w_hr_), {}});
    if (step > 0) {
      before.h.baddbmm_(hidden_gates(mode_, z.gates), w_hh_);
    }
    z = before;
  }
}

int64_t StepwiseScan::time(int64_t step) const {
  return reverse_ ? steps_ - 1 - step : step;
}

Sequences StepwiseScan::results_at(int64_t step) const {
  return z_.map([&](const Tensor& t) { return select_time(t, time(step)); });
}

StepInput StepwiseScan::point_at(int64_t step, const StepInput& point) const {
  return {select_time(point.gates, time(step)), select_time(point.carry, time(step))};
}

void StepwiseScan::start_from(const Sequences& u) const {
  assign(z_.h, u.h);
  assign(z_.c, u.c);
  assign(z_.gates, u.gates);
  assign(z_.out, u.out);
}

} // namespace at::native::rnn
