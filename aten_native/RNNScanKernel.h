#pragma once

#include <ATen/core/TensorBase.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/native/RNNCells.h>

// The time loops behind _rnn_scan and _rnn_linear_scan; see NOTE [ RNN scan operators ].
// Every tensor but the weights is contiguous, and absent ones are undefined.

namespace at::native {
namespace rnn {

struct ScanBuffers {
  Mode mode;
  bool reverse;
  const TensorBase& w_hh;
  const TensorBase& w_hr;
  // The results.
  const TensorBase& h;
  const TensorBase& c;
  const TensorBase& gates;
};

} // namespace rnn

// On entry `out.gates` holds the input's product with w_ih; a GRU's n_h, which has none, is unset.
// `bias` is [G, gates * H], `first_product` is h0's product with w_hh, `carry0` the first carry.
using rnn_scan_fn = void (*)(
    const rnn::ScanBuffers& out,
    const TensorBase& bias,
    const TensorBase& first_product,
    const TensorBase& carry0);
DECLARE_DISPATCH(rnn_scan_fn, rnn_scan_stub)

using rnn_linear_scan_fn = void (*)(
    const rnn::ScanBuffers& out,
    const TensorBase& u_h,
    const TensorBase& u_c,
    const TensorBase& u_gates,
    const TensorBase& gates,
    const TensorBase& carry,
    bool transpose);
DECLARE_DISPATCH(rnn_linear_scan_fn, rnn_linear_scan_stub)

} // namespace at::native
