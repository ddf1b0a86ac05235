// Stands in for the series' calls of ZeroTensorShapes.h, at the top of stock's kernels.

#include <ATen/native/ZeroTensorShapes.h>

namespace at::native {
namespace {

template <auto ours, auto stock, typename... Arguments>
Tensor first_of(const Tensor& self, Arguments... arguments) {
  auto result = ours(self, arguments...);
  return result.defined() ? result : stock(self, arguments...);
}

Tensor difference(const Tensor& self, const Tensor& other, const Scalar& alpha) {
  return alpha.isBoolean() ? Tensor() : zero_tensor_sum(self, other, -alpha);
}

Tensor viewed(const Tensor& self, SymIntArrayRef size) {
  auto result = fake_zero_tensor_view(self, size);
  return result.defined() ? result : view(self, C10_AS_INTARRAYREF_SLOW(size));
}

Tensor aliased(const Tensor& self, SymIntArrayRef size, SymIntArrayRef stride) {
  auto result = fake_zero_tensor_view(self, size);
  return result.defined()
      ? result
      : native::_reshape_alias(
            self, C10_AS_INTARRAYREF_SLOW(size), C10_AS_INTARRAYREF_SLOW(stride));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, ZeroTensor, m) {
  m.impl("add.Tensor", &first_of<zero_tensor_sum, add_zerotensor, const Tensor&, const Scalar&>);
  m.impl("sub.Tensor", &first_of<difference, sub_zerotensor, const Tensor&, const Scalar&>);
  m.impl("mul.Tensor", &first_of<zero_tensor_product, mul_zerotensor, const Tensor&>);
  m.impl("div.Tensor", &first_of<zero_tensor_quotient, div_zerotensor, const Tensor&>);
  m.impl("view", viewed);
  m.impl("_reshape_alias", aliased);
}

} // namespace at::native
