#include <ATen/ATen.h>
#include <ATen/NativeFunctions.h>

namespace at::native {

// _cdist_backward under a schema that can be differentiated. In derivatives.yaml `grad` means the
// incoming gradient, so a formula cannot read an argument of that name.
Tensor _cdist_gradient(
    const Tensor& grad_output,
    const Tensor& x1,
    const Tensor& x2,
    double p,
    const Tensor& cdist) {
  // _cdist_backward broadcasts its result unless a size is zero. The formulas always do.
  auto shape = cdist.sym_sizes().vec();
  shape.back() = x1.sym_size(-1);
  return at::_cdist_backward(
      grad_output.contiguous(), x1.expand_symint(shape), x2, p, cdist.contiguous());
}

} // namespace at::native
