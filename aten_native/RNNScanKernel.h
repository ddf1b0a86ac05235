#pragma once

#include <ATen/core/TensorBase.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/native/RNNCells.h>

// The CPU kernels of the operators in NOTE [ RNN scan operators ]. Weights and `input` have any
// strides, all other tensors are contiguous, and absent ones are undefined.

namespace at::native {
namespace rnn {

struct Recurrence {
  Mode mode;
  bool reverse;
  TensorBase w_hh, w_hr;
};

} // namespace rnn

// `bias` is both biases in the order of the gates.
using rnn_scan_fn = void (*)(
    const rnn::Recurrence& recurrence,
    const rnn::Unknowns<TensorBase>& z,
    const TensorBase& input,
    const TensorBase& h0,
    const TensorBase& c0,
    const TensorBase& w_ih,
    const TensorBase& bias);
DECLARE_DISPATCH(rnn_scan_fn, rnn_scan_stub)

// `gates` and `carry` may each have one group, which then serves all.
using rnn_linear_scan_fn = void (*)(
    const rnn::Recurrence& recurrence,
    const rnn::Unknowns<TensorBase>& z,
    const rnn::Unknowns<TensorBase>& u,
    const TensorBase& gates,
    const TensorBase& carry,
    bool transpose);
DECLARE_DISPATCH(rnn_linear_scan_fn, rnn_linear_scan_stub)

using rnn_cell_hvp_fn = void (*)(
    rnn::Mode mode,
    const rnn::Joined<TensorBase>& result,
    const rnn::Joined<TensorBase>& x,
    const rnn::CellOutput<TensorBase>& g,
    const rnn::Joined<TensorBase>& v);
DECLARE_DISPATCH(rnn_cell_hvp_fn, rnn_cell_hvp_stub)

// Both arguments have any strides.
using rnn_weight_grad_fn =
    void (*)(const TensorBase& result, const TensorBase& grad, const TensorBase& input);
DECLARE_DISPATCH(rnn_weight_grad_fn, rnn_weight_grad_stub)

} // namespace at::native
