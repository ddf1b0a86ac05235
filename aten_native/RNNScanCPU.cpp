#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/core/Tensor.h>
#include <ATen/native/RNNScanKernel.h>
#include <ATen/native/RNNScanMath.h>
#include <torch/library.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/NativeFunctions.h>
#else
#include <ATen/ops/_rnn_cell_hvp_native.h>
#include <ATen/ops/_rnn_linear_scan_native.h>
#include <ATen/ops/_rnn_scan_native.h>
#include <ATen/ops/_rnn_weight_grad_native.h>
#endif

// The operators of NOTE [ RNN scan operators ] on the CPU. Their Meta kernels check the arguments.
// A call that the fused kernels do not support runs one time step at a time.

namespace at::native {

DEFINE_DISPATCH(rnn_scan_stub);
DEFINE_DISPATCH(rnn_linear_scan_stub);
DEFINE_DISPATCH(rnn_cell_hvp_stub);
DEFINE_DISPATCH(rnn_weight_grad_stub);

namespace rnn {
namespace {

using Optional = const std::optional<Tensor>&;
using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

bool has_kernels(const Tensor& t) {
  return t.numel() > 0 && (t.scalar_type() == kFloat || t.scalar_type() == kDouble);
}

TensorBase packed(const Tensor& t) {
  return t.defined() ? t.contiguous() : t;
}

// The fused scans repack the weights, which a large matrix repays only if several rows meet it.
bool use_fused_scan(const Tensor& sequence, const Tensor& w_hh) {
  return has_kernels(sequence) && sequence.dim() == 4 && w_hh.dim() == 3 &&
      (sequence.size(1) * sequence.size(2) >= 8 || w_hh.size(1) * w_hh.size(2) <= 1 << 15);
}

// One group, if all groups are views of it.
TensorBase packed_groups(const Tensor& t) {
  return packed(t.defined() && t.stride(0) == 0 ? t.narrow(0, 0, 1) : t);
}

FourTensors scan_cpu(
    const Tensor& input,
    const Tensor& h0,
    Optional c0,
    const Tensor& w_ih,
    const Tensor& w_hh,
    Optional b_ih,
    Optional b_hh,
    Optional w_hr,
    int64_t mode,
    bool reverse) {
  if (!use_fused_scan(input, w_hh)) {
    return native::_rnn_scan(input, h0, c0, w_ih, w_hh, b_ih, b_hh, w_hr, mode, reverse);
  }
  auto results = _rnn_scan_meta(input, h0, c0, w_ih, w_hh, b_ih, b_hh, w_hr, mode, reverse);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Mode cell = to_mode(mode);
  rnn_scan_stub(
      kCPU, Recurrence{cell, reverse, w_hh, or_undefined(w_hr)}, as_sequences(results).map(packed),
      input, packed(h0), packed(or_undefined(c0)), w_ih, packed(joined_biases(cell, b_ih, b_hh)));
  return results;
}

FourTensors linear_scan_cpu(
    Optional u_h,
    Optional u_c,
    Optional u_gates,
    Optional u_out,
    const Tensor& gates,
    Optional carry,
    const Tensor& w_hh,
    Optional w_hr,
    int64_t mode,
    bool reverse,
    bool transpose) {
  const auto through = [&](auto kernel) {
    return kernel(u_h, u_c, u_gates, u_out, gates, carry, w_hh, w_hr, mode, reverse, transpose);
  };
  if (!use_fused_scan(gates, w_hh)) {
    return through(native::_rnn_linear_scan);
  }
  auto results = through(_rnn_linear_scan_meta);
  rnn_linear_scan_stub(
      kCPU, Recurrence{to_mode(mode), reverse, w_hh, or_undefined(w_hr)},
      as_sequences(results).map(packed), given_sequences({u_h, u_c, u_gates, u_out}).map(packed),
      packed_groups(gates), packed_groups(or_undefined(carry)), transpose);
  return results;
}

std::tuple<Tensor, Tensor> cell_hvp_cpu(
    const Tensor& gates,
    Optional carry,
    Optional g_out,
    Optional g_c,
    Optional v_gates,
    Optional v_carry,
    int64_t mode) {
  if (!has_kernels(gates)) {
    return native::_rnn_cell_hvp(gates, carry, g_out, g_c, v_gates, v_carry, mode);
  }
  const auto [to_gates, to_carry] =
      _rnn_cell_hvp_meta(gates, carry, g_out, g_c, v_gates, v_carry, mode);
  using Input = Joined<TensorBase>;
  const auto given = [](Optional t) { return packed(or_undefined(t)); };
  rnn_cell_hvp_stub(
      kCPU, to_mode(mode), Input{to_gates, to_carry}, Input{packed(gates), given(carry)},
      CellOutput<TensorBase>{given(g_out), given(g_c)}, Input{given(v_gates), given(v_carry)});
  return {to_gates, to_carry};
}

Tensor weight_grad_cpu(const Tensor& grad, const Tensor& input) {
  // The kernel does not cut up R, so it wants a sample's input to stay in cache.
  if (!has_kernels(grad) || !has_kernels(input) || grad.dim() != 3 || input.dim() != 3 ||
      input.size(2) > (1 << 19) / input.element_size() / grad.size(1)) {
    return native::_rnn_weight_grad(grad, input);
  }
  Tensor result = _rnn_weight_grad_meta(grad, input);
  rnn_weight_grad_stub(kCPU, result, grad, input);
  return result;
}

TORCH_LIBRARY_IMPL(aten, CPU, m) {
  m.impl("_rnn_scan", TORCH_FN(scan_cpu));
  m.impl("_rnn_linear_scan", TORCH_FN(linear_scan_cpu));
  m.impl("_rnn_cell_hvp", TORCH_FN(cell_hvp_cpu));
  m.impl("_rnn_weight_grad", TORCH_FN(weight_grad_cpu));
}

} // namespace
} // namespace rnn
} // namespace at::native
