#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

// Types are promoted first, since a 0-D sample stops being 0-D once the samples are stacked.
void promote_and_broadcast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto operands = c10::fmap(torch::jit::pop(*stack, op.schema().arguments().size()), [](auto& x) {
    return x.toTensor();
  });
  const auto type = native::result_type(operands[0], operands[1]);
  const auto device = operands[operands[0].is_cpu() ? 1 : 0].device();
  for (auto& x : operands) {
    x = x.to(x.dim() == 0 ? device : x.device(), type);
  }
  operands = at::broadcast_tensors(operands);
  const Samples samples(operands);
  for (const auto& x : operands) {
    stack->emplace_back(samples.stacked(x));
  }
  op.callBoxed(stack);
  stack->back() = samples.logical(stack->back().toTensor());
}

Tensor& polygamma_(Tensor& self, int64_t n) {
  with_batch_dim([&](const Tensor& all) { return all.polygamma_(n); }, self);
  return self;
}

} // namespace

#define POLYNOMIAL(name)                            \
  m.impl(#name, like_eager(promote_and_broadcast)); \
  OP_DECOMPOSE2(name, n_scalar)                     \
  OP_DECOMPOSE2(name, x_scalar)

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  POLYNOMIAL(special_chebyshev_polynomial_t)
  POLYNOMIAL(special_chebyshev_polynomial_u)
  POLYNOMIAL(special_chebyshev_polynomial_v)
  POLYNOMIAL(special_chebyshev_polynomial_w)
  POLYNOMIAL(special_hermite_polynomial_h)
  POLYNOMIAL(special_hermite_polynomial_he)
  POLYNOMIAL(special_laguerre_polynomial_l)
  POLYNOMIAL(special_legendre_polynomial_p)
  POLYNOMIAL(special_shifted_chebyshev_polynomial_t)
  POLYNOMIAL(special_shifted_chebyshev_polynomial_u)
  POLYNOMIAL(special_shifted_chebyshev_polynomial_v)
  POLYNOMIAL(special_shifted_chebyshev_polynomial_w)
  UNARY_POINTWISE(special_airy_ai);
  UNARY_POINTWISE(special_log_ndtr);
  m.impl("polygamma_", like_eager(polygamma_));
  m.impl("_dirichlet_grad", like_eager(promote_and_broadcast));
  m.impl("_standard_gamma_grad", like_eager(promote_and_broadcast));
}

} // namespace at::functorch
