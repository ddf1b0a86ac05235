#pragma once

#include <ATen/core/TensorBase.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/native/RNNCells.h>

// A cell, or one of its derivatives, as one elementwise kernel; see NOTE [ Recurrent cells ].

namespace at::native {
namespace rnn {

// J is the cell's Jacobian at x, and H the Hessian of <y, cell(x)>.
enum class Pass {
  Value, // y = cell(x)
  Jvp,   // y += J dx
  Vjp,   // dx += J^T y
  Hvp,   // result = H dx
};

// As tensors they are all [groups, rows, features], with any strides. An undefined one is read as
// zero, and is not written.
template <typename T>
struct CellOperands {
  Joined<T> x, dx;
  CellOutput<T> y;
  Joined<T> result;

  template <typename F>
  auto map(const F& f) const -> CellOperands<decltype(f(x.gates))> {
    return {
        {f(x.gates), f(x.carry)},
        {f(dx.gates), f(dx.carry)},
        {f(y.out), f(y.c)},
        {f(result.gates), f(result.carry)}};
  }
};

// Whether the kernel takes this type on this device.
bool has_cell_kernel(const TensorBase& t);

} // namespace rnn

// x.gates is not empty.
using rnn_cell_pass_fn = void (*)(rnn::Mode, rnn::Pass, const rnn::CellOperands<TensorBase>&);
DECLARE_DISPATCH(rnn_cell_pass_fn, rnn_cell_pass_stub)

} // namespace at::native
