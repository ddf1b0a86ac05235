#include <torch/csrc/autograd/FunctionsWeightNorm.h>

#include <ATen/ATen.h>
#include <ATen/native/Differentiation.h>
#include <torch/csrc/autograd/FunctionsOrders.h>

namespace torch::autograd::generated::details {

using at::Tensor;

namespace {

// The shape of one number for each slice of v.
c10::SymDimVector slice_shape(const WeightNormCall& call) {
  c10::SymDimVector shape(call.v.dim(), 1);
  shape[call.dim] = call.v.sym_size(call.dim);
  return shape;
}

Tensor differentiable_norms(const WeightNormCall& call) {
  const auto shape = slice_shape(call);
  auto norms = call.norms.detach().reshape_symint(shape);
  if (!at::native::is_differentiated(call.v)) {
    return norms;
  }
  const auto one = (call.v / norms).square().sum_to_size_symint(shape);
  return norms * (1 + (one - one.detach())).sqrt();
}

} // namespace

std::tuple<Tensor, Tensor> weight_norm_vjp(const WeightNormCall& call, const Tensor& grad) {
  if (!grad.defined()) {
    return {};
  }
  if (!may_be_differentiated()) {
    return at::_weight_norm_interface_backward(
        grad.contiguous(), call.v, call.g, call.norms, call.dim);
  }
  const auto [to_v, to_g] = at::_weight_norm_differentiable_backward(
      grad.contiguous(), call.v.contiguous(), call.g.reshape_symint(slice_shape(call)).contiguous(),
      differentiable_norms(call).contiguous(), call.dim);
  return {to_v, to_g.reshape_symint(call.g.sym_sizes())};
}

Tensor weight_norm_tangent(const WeightNormCall& call, const Tensor& v_t, const Tensor& g_t) {
  const auto shape = slice_shape(call);
  const auto norms = differentiable_norms(call), unit = call.v / norms;
  const auto across = v_t - unit * (unit * v_t).sum_to_size_symint(shape);
  return (across * (call.g.reshape_symint(shape) / norms) + unit * g_t.reshape_symint(shape))
      .to(call.v.scalar_type());
}

} // namespace torch::autograd::generated::details
