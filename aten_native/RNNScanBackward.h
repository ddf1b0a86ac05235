#pragma once

#include <ATen/native/RNNScanMath.h>

#include <array>

namespace at::native::rnn {

inline bool any_defined(const Sequences& z) {
  return z.h.defined() || z.c.defined() || z.gates.defined() || z.out.defined();
}

struct Weights {
  Tensor w_ih, w_hh, b_ih, b_hh, w_hr;
};

// The tensor arguments of _rnn_scan, or their tangents or gradients.
struct ScanInputs {
  Tensor input, h0, c0;
  Weights w;
};

TORCH_API Sequences scan(const ScanInputs& x, Mode mode, bool reverse);

// The matrix I - L of NOTE [ RNN scan operators ].
struct TORCH_API LinearScan {
  Step cells;
  Tensor w_hh, w_hr;
  Timeline time;

  Sequences solve(const Sequences& u, bool transpose) const;
};

// While one is collected into on this thread, scan_backward leaves there two factors [G, N * T, *]
// in place of each `wanted` matrix's gradient, which is first^T second. Both arrays are in the
// order of _rnn_scan's arguments. See NOTE [ Deferred gradients ].
struct TORCH_API WeightFactors {
  std::array<bool, 8> wanted{};
  std::array<std::pair<Tensor, Tensor>, 8> found;

  static void collect_into(WeightFactors* factors);
};

// The gradients of _rnn_scan, whose results were z. `wanted` is in the order of its arguments.
TORCH_API ScanInputs scan_backward(
    const Sequences& grad,
    const ScanInputs& x,
    const Sequences& z,
    Mode mode,
    bool reverse,
    std::array<bool, 8> wanted);

} // namespace at::native::rnn
