#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/native/RNNCells.h>

#include <optional>
#include <vector>

// The pieces of a recurrent step as differentiable tensor operations, for the scans' derivatives
// and for devices with no kernel. Shapes are those of NOTE [ RNN scan operators ]. Throughout, an
// undefined tensor stands for zero, both as an argument and as a result.

namespace at::native::rnn {

using Sequences = Unknowns<Tensor>;

inline Sequences as_sequences(const std::tuple<Tensor, Tensor, Tensor, Tensor>& z) {
  return std::apply([](const auto&... t) { return Sequences{t...}; }, z);
}

// The two ends of a cell.
using StepInput = Joined<Tensor>;
using StepOutput = CellOutput<Tensor>;

// A cell at the point x, and its derivatives there.
struct TORCH_API Step {
  Mode mode;
  StepInput x;

  StepOutput value() const;
  StepOutput jvp(const StepInput& dx) const;
  StepInput vjp(const StepOutput& g) const;
  // The rate of change of jvp(v) as x moves along dx.
  StepOutput jvp_slope(const StepInput& v, const StepInput& dx) const;
  // The rate of change of vjp(g) as x moves along dx.
  StepInput vjp_slope(const StepOutput& g, const StepInput& dx) const;
  // The same through _rnn_cell_hvp, which is one pass over the data.
  StepInput hvp(const StepOutput& g, const StepInput& dx) const;
  // The rate of change of vjp_slope(g, v) as x moves along dx.
  StepInput hvp_slope(const StepOutput& g, const StepInput& v, const StepInput& dx) const;
};

// The time axis of [G, N, T, F] tensors, in the order in which a scan visits it.
struct TORCH_API Timeline {
  c10::SymInt steps;
  bool reverse;

  Timeline flipped() const {
    return {steps, !reverse};
  }
  Tensor first(const Tensor& sequence) const;
  Tensor last(const Tensor& sequence) const {
    return flipped().first(sequence);
  }
  // The sequence that is `value` at the first step and zero afterwards.
  Tensor impulse(const Tensor& value) const;
  // At each step the value of the step before, and `initial` at the first.
  Tensor previous(const Tensor& sequence, const Tensor& initial = {}) const;
};

// Rows [row, row + size) of w_ih feed the gates' columns from `column` on.
struct InputSpan {
  c10::SymInt row;
  c10::SymInt column;
  c10::SymInt size;
};
TORCH_API std::vector<InputSpan> input_spans(Mode mode, const c10::SymInt& hidden_size);

// Place values that are ordered like the rows of w_ih, or of w_hh, among the gates.
TORCH_API Tensor gates_from_input(Mode mode, const Tensor& x);
TORCH_API Tensor gates_from_hidden(Mode mode, const Tensor& x);
// The transpose of gates_from_hidden.
TORCH_API Tensor hidden_gates(Mode mode, const Tensor& gates);

TORCH_API Tensor plus(const Tensor& a, const Tensor& b);
inline Sequences plus(const Sequences& a, const Sequences& b) {
  return {plus(a.h, b.h), plus(a.c, b.c), plus(a.gates, b.gates), plus(a.out, b.out)};
}

inline Tensor over_rows_and_steps(const Tensor& bias) {
  return bias.defined() ? bias.unsqueeze(1).unsqueeze(1) : bias;
}

// x [G, ..., in] times the transpose of w [G, out, in].
TORCH_API Tensor dense(const Tensor& x, const Tensor& w);
// g [G, ..., out] times w [G, out, in].
TORCH_API Tensor dense_transposed(const Tensor& g, const Tensor& w);
// The gradient of dense(x, w) in w. It is one matrix product over all rows and steps, so under
// vmap a per-sample gradient costs no more arithmetic than the summed one.
TORCH_API Tensor dense_weight_grad(const Tensor& g, const Tensor& x);

// A cell's results among the unknowns, and back. Without a projection its output is h itself.
inline Sequences from_cell(const StepOutput& y, const Tensor& w_hr) {
  return w_hr.defined() ? Sequences{{}, y.c, {}, y.out} : Sequences{y.out, y.c, {}, {}};
}
inline StepOutput cell_part(Mode mode, const Sequences& z, const Tensor& w_hr) {
  return {w_hr.defined() ? z.out : z.h, mode == Mode::Lstm ? z.c : Tensor()};
}

// Likewise the state that a cell carries; see NOTE [ Recurrent cells ].
inline Sequences from_carry(Mode mode, const Tensor& carry) {
  return mode == Mode::Gru ? Sequences{carry, {}, {}, {}} : Sequences{{}, carry, {}, {}};
}
inline Tensor carry_of(Mode mode, const Tensor& h, const Tensor& c) {
  return mode == Mode::Gru ? h : mode == Mode::Lstm ? c : Tensor();
}

inline Tensor or_undefined(const std::optional<Tensor>& x) {
  return x.value_or(Tensor());
}

inline std::optional<Tensor> or_nullopt(const Tensor& x) {
  return x.defined() ? std::make_optional(x) : std::nullopt;
}

inline Tensor conjugate(const Tensor& x) {
  return x.defined() && x.is_complex() ? x.conj() : x;
}

// For the operators themselves: a check of an optional argument, and two ways of reading them.
void check_argument(
    const char* op,
    const char* name,
    const Tensor& t,
    c10::SymIntArrayRef sizes,
    const TensorOptions& options);

inline Tensor
joined_biases(Mode mode, const std::optional<Tensor>& b_ih, const std::optional<Tensor>& b_hh) {
  return plus(
      gates_from_input(mode, or_undefined(b_ih)), gates_from_hidden(mode, or_undefined(b_hh)));
}

inline Sequences given_sequences(const Unknowns<std::optional<Tensor>>& u) {
  return u.map([](const auto& t) { return t && t->defined() && t->numel() > 0 ? *t : Tensor(); });
}

} // namespace at::native::rnn
