#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/NativeFunctions.h>

namespace at::native {
namespace {

// _cdist_backward checks nothing, and reads as much of each argument as the points call for.
void check_arguments(
    const Tensor& grad_output,
    const Tensor& x1,
    const Tensor& x2,
    double p,
    const Tensor& cdist) {
  TORCH_CHECK(p >= 0, "_cdist_gradient: expected a non-negative p, but got ", p);
  for (const Tensor* t : {&x1, &x2, &cdist, &grad_output}) {
    TORCH_CHECK(
        t->defined() && t->layout() == kStrided && t->dim() >= 2 && t->is_floating_point() &&
            t->device() == x1.device(),
        "_cdist_gradient: expected strided floating point tensors of 2 or more dimensions, on one "
        "device");
    // cdist itself lets the types differ where there is nothing to compute.
    TORCH_CHECK(
        t->dtype() == x1.dtype() || x1.sym_numel() == 0 || x2.sym_numel() == 0,
        "_cdist_gradient: expected one dtype, but got ", x1.dtype(), " and ", t->dtype());
  }
  const auto batch = [](const Tensor& t) { return t.sym_sizes().slice(0, t.dim() - 2); };
  TORCH_CHECK(
      cdist.dim() == std::max(x1.dim(), x2.dim()) && x1.sym_size(-1) == x2.sym_size(-1) &&
          cdist.sym_size(-2) == x1.sym_size(-2) && cdist.sym_size(-1) == x2.sym_size(-2) &&
          is_expandable_to(batch(x1), batch(cdist)) && is_expandable_to(batch(x2), batch(cdist)),
      "_cdist_gradient: points of shapes ", x1.sym_sizes(), " and ", x2.sym_sizes(),
      " do not have distances of shape ", cdist.sym_sizes());
  TORCH_CHECK(
      grad_output.sym_sizes() == cdist.sym_sizes(),
      "_cdist_gradient: expected grad_output of shape ", cdist.sym_sizes(), ", but got ",
      grad_output.sym_sizes());
}

} // namespace

// _cdist_backward under a schema that can be differentiated. In derivatives.yaml `grad` means the
// incoming gradient, so a formula cannot read an argument of that name.
Tensor _cdist_gradient(
    const Tensor& grad_output,
    const Tensor& x1,
    const Tensor& x2,
    double p,
    const Tensor& cdist) {
  check_arguments(grad_output, x1, x2, p, cdist);
  // _cdist_backward broadcasts its result unless a size is zero. The formulas always do.
  auto shape = cdist.sym_sizes().vec();
  shape.back() = x1.sym_size(-1);
  return at::_cdist_backward(
      grad_output.contiguous(), x1.expand_symint(shape), x2, p, cdist.contiguous());
}

} // namespace at::native
