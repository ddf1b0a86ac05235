#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/core/Tensor.h>
#include <ATen/native/RNNSteps.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#include <ATen/NativeFunctions.h>
#else
#include <ATen/ops/_rnn_cell_hvp_native.h>
#include <ATen/ops/empty.h>
#endif

// _rnn_cell_hvp is the Hessian of <(g_out, g_c), cell(gates, carry)> applied to the direction
// (v_gates, v_carry); see NOTE [ Recurrent cells ]. It is pointwise, and an absent argument is
// zero. Second derivatives of a scan need it at every step, and spelled out it takes some fifty
// passes over the sequence. For a cell without a carry, the last dimension of the second result is
// 0.

namespace at::native {

std::tuple<Tensor, Tensor> _rnn_cell_hvp_meta(
    const Tensor& gates,
    const std::optional<Tensor>& carry,
    const std::optional<Tensor>& g_out,
    const std::optional<Tensor>& g_c,
    const std::optional<Tensor>& v_gates,
    const std::optional<Tensor>& v_carry,
    int64_t mode) {
  using namespace rnn;
  const Mode cell = to_mode(mode);
  TORCH_CHECK(
      gates.dim() > 0 && gates.sym_size(-1) % gate_count(cell) == 0 && gates.layout() == kStrided &&
          (gates.is_floating_point() || gates.is_complex()),
      "_rnn_cell_hvp: expected strided floating point or complex gates, ", gate_count(cell),
      " of them along the last dimension");
  const bool carries = cell == Mode::Lstm || cell == Mode::Gru;
  TORCH_CHECK(
      or_undefined(carry).defined() == carries && (carries || !or_undefined(v_carry).defined()),
      "_rnn_cell_hvp: a GRU or an LSTM needs carry, and no other cell takes it or v_carry");
  TORCH_CHECK(
      cell == Mode::Lstm || !or_undefined(g_c).defined(), "_rnn_cell_hvp: only an LSTM takes g_c");
  const auto check = [&](const char* name, const Tensor& t, c10::SymIntArrayRef sizes) {
    check_argument("_rnn_cell_hvp", name, t, sizes, gates.options());
  };
  auto sizes = gates.sym_sizes().vec();
  check("v_gates", or_undefined(v_gates), sizes);
  sizes.back() /= gate_count(cell);
  check("carry", or_undefined(carry), sizes);
  check("g_out", or_undefined(g_out), sizes);
  check("g_c", or_undefined(g_c), sizes);
  check("v_carry", or_undefined(v_carry), sizes);
  sizes.back() = carries ? sizes.back() : 0;
  return {
      at::empty_symint(gates.sym_sizes(), gates.options()),
      at::empty_symint(sizes, gates.options())};
}

std::tuple<Tensor, Tensor> _rnn_cell_hvp(
    const Tensor& gates,
    const std::optional<Tensor>& carry,
    const std::optional<Tensor>& g_out,
    const std::optional<Tensor>& g_c,
    const std::optional<Tensor>& v_gates,
    const std::optional<Tensor>& v_carry,
    int64_t mode) {
  using namespace rnn;
  auto results = _rnn_cell_hvp_meta(gates, carry, g_out, g_c, v_gates, v_carry, mode);
  const auto& [to_gates, to_carry] = results;
  if (gates.numel() == 0) {
    return results;
  }
  const CellOperands<Tensor> operands{
      {gates, or_undefined(carry)},
      {or_undefined(v_gates), or_undefined(v_carry)},
      {or_undefined(g_out), or_undefined(g_c)},
      {to_gates, to_carry.numel() > 0 ? to_carry : Tensor()}};
  // Directions often share one point, so the first dimension is kept, with its stride of zero.
  const int64_t groups = gates.dim() > 1 ? gates.size(0) : 1;
  cell_pass(to_mode(mode), Pass::Hvp, operands.map([&](const Tensor& t) {
    return t.defined() ? t.reshape({groups, -1, t.size(-1)}) : t;
  }));
  return results;
}

} // namespace at::native
