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
  return differentiated_again({x, grad}) ? at::native::pdist_gradient(grad, x, p, result)
                                         : at::_pdist_backward(grad, x, p, result);
}

} // namespace torch::autograd::generated::details
