#include <ATen/functorch/BatchRulesSamples.h>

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

torch::CppFunction pointwise_kernel() {
  return like_eager(promote_and_broadcast);
}

Tensor fill_scalar(const Tensor& self, const Scalar& value) {
  return at::full_like(self, value);
}

Tensor copy(const Tensor& self, const Tensor& src, bool non_blocking) {
  return src.to(self.options(), non_blocking).expand_as(self).clone(MemoryFormat::Contiguous);
}

Tensor fill_tensor(const Tensor& self, const Tensor& value) {
  TORCH_CHECK(
      value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ",
      value.dim(), " dimensions.");
  return functorch::copy(self, value, false);
}

Tensor zero(const Tensor& self) {
  return at::zeros_like(self);
}

Tensor& polygamma_(Tensor& self, int64_t n) {
  with_batch_dim([&](const Tensor& all) { return all.polygamma_(n); }, self);
  return self;
}

void assert_async_msg(const Tensor& self, std::string_view message) {
  TORCH_CHECK(self.sym_numel() == 1, "Boolean value of Tensor with no or many values is ambiguous");
  at::_assert_async(at::_is_all_true(self.ne(0)), message);
}

void assert_async(const Tensor& self) {
  assert_async_msg(self, "Expected Tensor with single nonzero value, but got zero");
}

} // namespace

#define POLYNOMIAL(name) m.impl(#name, pointwise_kernel());

#define FOR_EACH_POLYNOMIAL(_)              \
  _(special_chebyshev_polynomial_t)         \
  _(special_chebyshev_polynomial_u)         \
  _(special_chebyshev_polynomial_v)         \
  _(special_chebyshev_polynomial_w)         \
  _(special_hermite_polynomial_h)           \
  _(special_hermite_polynomial_he)          \
  _(special_laguerre_polynomial_l)          \
  _(special_legendre_polynomial_p)          \
  _(special_shifted_chebyshev_polynomial_t) \
  _(special_shifted_chebyshev_polynomial_u) \
  _(special_shifted_chebyshev_polynomial_v) \
  _(special_shifted_chebyshev_polynomial_w)

#define WITH_A_SCALAR(name)     \
  OP_DECOMPOSE2(name, n_scalar) \
  OP_DECOMPOSE2(name, x_scalar)

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  FOR_EACH_POLYNOMIAL(POLYNOMIAL)
  FOR_EACH_POLYNOMIAL(WITH_A_SCALAR)
  UNARY_POINTWISE(special_airy_ai);
  UNARY_POINTWISE(special_log_ndtr);
  UNARY_POINTWISE(_conj_physical);
  m.impl("_dirichlet_grad", pointwise_kernel());
  m.impl("_standard_gamma_grad", pointwise_kernel());
  m.impl("copy", like_eager(copy));
  m.impl("fill.Scalar", fill_scalar);
  m.impl("fill.Tensor", like_eager(fill_tensor));
  m.impl("zero", zero);
  m.impl("polygamma_", like_eager(polygamma_));
  m.impl("_assert_async", assert_async);
  m.impl("_assert_async.msg", assert_async_msg);
}

} // namespace at::functorch
