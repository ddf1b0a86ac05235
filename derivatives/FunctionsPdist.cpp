#include <torch/csrc/autograd/FunctionsPdist.h>

#include <ATen/native/DistancePairs.h>
#include <torch/csrc/autograd/FunctionsDistance.h>
#include <torch/csrc/autograd/FunctionsSecondOrder.h>

namespace torch::autograd::generated::details {

using at::Tensor;

Tensor pdist_jvp(const Tensor& x, double p, const Tensor& x_t) {
  return at::native::condensed_pairs(cdist_jvp({x, x, p}, x_t, x_t));
}

Tensor pdist_vjp(const Tensor& grad, const Tensor& x, double p, const Tensor& result) {
  // The CPU kernel divides by the number of points.
  if (x.sym_size(0) == 0 || differentiated_again({x, grad})) {
    return at::native::pdist_gradient(grad, x, p, result);
  }
  return at::_pdist_backward(grad, x, p, result);
}

} // namespace torch::autograd::generated::details
