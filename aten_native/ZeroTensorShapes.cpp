#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/InferSize.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/native/ZeroTensorShapes.h>
#include <torch/library.h>

namespace at::native {
namespace {

struct Result {
  SymDimVector sizes;
  TensorOptions options;
};

std::optional<Result> result_of(const Tensor& self, const Tensor& other) {
  const auto type =
      result_type(update_result_type_state(other, update_result_type_state(self, {})));
  if (!isFloatingType(type) && !isComplexType(type)) {
    return std::nullopt;
  }
  if (self.layout() != kStrided || other.layout() != kStrided) {
    return std::nullopt;
  }
  return Result{
      infer_size_symdimvector(self.sym_sizes(), other.sym_sizes()),
      TensorOptions(type).device(self.is_cpu() ? other.device() : self.device())};
}

// Not a ZeroTensor, since callers such as matmul go on to change the result in place.
template <int64_t kRank>
Tensor matrix_product(const Tensor& a, const Tensor& b) {
  const bool fits = a.dim() == kRank && b.dim() == kRank && a.sym_size(-1) == b.sym_size(-2) &&
      (kRank == 2 || a.sym_size(0) == b.sym_size(0)) && a.options().type_equal(b.options()) &&
      a.device() == b.device() && a.layout() == kStrided;
  if (!fits) {
    const auto dense = [](const Tensor& t) { return t._is_zerotensor() ? t.clone() : t; };
    return kRank == 2 ? dense(a).mm(dense(b)) : dense(a).bmm(dense(b));
  }
  SymDimVector sizes(a.sym_sizes());
  sizes.back() = b.sym_size(-1);
  return at::zeros_symint(sizes, a.options());
}

} // namespace

TORCH_LIBRARY_IMPL(aten, ZeroTensor, m) {
  m.impl("bmm", matrix_product<3>);
  m.impl("mm", matrix_product<2>);
}

Tensor zero_tensor_product(const Tensor& self, const Tensor& other) {
  const auto result = result_of(self, other);
  return result ? at::_efficientzerotensor_symint(result->sizes, result->options) : Tensor();
}

Tensor zero_tensor_quotient(const Tensor& self, const Tensor& other) {
  return other._is_zerotensor() ? Tensor() : zero_tensor_product(self, other);
}

Tensor zero_tensor_sum(const Tensor& self, const Tensor& other, const Scalar& alpha) {
  if (alpha.isBoolean() || alpha.isComplex()) {
    return {};
  }
  if (self._is_zerotensor() && other._is_zerotensor()) {
    return zero_tensor_product(self, other);
  }
  const auto result = result_of(self, other);
  if (!result) {
    return {};
  }
  const bool is_second = self._is_zerotensor();
  auto copy =
      at::_to_copy((is_second ? other : self).expand_symint(result->sizes), result->options);
  return is_second && !alpha.equal(1) ? copy.mul(alpha) : copy;
}

Tensor fake_zero_tensor_view(const Tensor& self, SymIntArrayRef size) {
  if (!self.unsafeGetTensorImpl()->is_python_dispatch()) {
    return {};
  }
  return at::_efficientzerotensor_symint(infer_size_dv(size, self.sym_numel()), self.options());
}

} // namespace at::native
