// Stands in for the series' calls of ZeroTensorShapes.h, at the top of stock's kernels, and for its
// edits to ZeroTensorFallback.cpp.

#include <ATen/native/ZeroTensorShapes.h>

#include "fallbacks.h"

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

constexpr DispatchKeySet kBelow(DispatchKeySet::FULL_AFTER, DispatchKey::ZeroTensor);

Tensor times_number(DispatchKeySet keys, const Tensor& self, const Scalar& other) {
  return self.unsafeGetTensorImpl()->is_python_dispatch()
      ? _ops::mul_Scalar::redispatch(keys & kBelow, self, other)
      : at::_efficientzerotensor(
            self.sizes(), self.options().dtype(native::result_type(self, other)));
}

Tensor
plus_number(DispatchKeySet keys, const Tensor& self, const Scalar& other, const Scalar& alpha) {
  return self.unsafeGetTensorImpl()->is_python_dispatch()
      ? _ops::add_Scalar::redispatch(keys & kBelow, self, other, alpha)
      : at::add(self.clone(), other, alpha);
}

const c10::KernelFunction* stock_fallback = nullptr;

Tensor filled_if_symbolic(const Tensor& t) {
  return t._is_zerotensor() && t.unsafeGetTensorImpl()->has_symbolic_sizes_strides()
      ? at::zeros({}, t.options()).expand_symint(t.sym_sizes())
      : t;
}

void fallback(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  for (const auto i : c10::irange(arguments.size())) {
    auto& value = torch::jit::peek(*stack, i, arguments.size());
    if (!arguments[i].alias_info() && value.isTensor()) {
      value = filled_if_symbolic(value.toTensor());
    } else if (!arguments[i].alias_info() && value.isTensorList()) {
      value = c10::fmap(value.toTensorVector(), filled_if_symbolic);
    }
  }
  stock_fallback->callBoxed(op, keys, stack);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, ZeroTensor, m) {
  m.impl("add.Tensor", &first_of<zero_tensor_sum, add_zerotensor, const Tensor&, const Scalar&>);
  m.impl("sub.Tensor", &first_of<difference, sub_zerotensor, const Tensor&, const Scalar&>);
  m.impl("mul.Tensor", &first_of<zero_tensor_product, mul_zerotensor, const Tensor&>);
  m.impl("div.Tensor", &first_of<zero_tensor_quotient, div_zerotensor, const Tensor&>);
  m.impl("add.Scalar", TORCH_FN(plus_number));
  m.impl("mul.Scalar", TORCH_FN(times_number));
  m.impl("view", viewed);
  m.impl("_reshape_alias", aliased);

  constexpr auto kKey = DispatchKey::ZeroTensor;
  stock_fallback = new c10::KernelFunction(
      c10::TypedOperatorHandle<torch_batchrules::Registrar>::take_fallback(kKey));
  (new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__))
      ->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

} // namespace at::native
