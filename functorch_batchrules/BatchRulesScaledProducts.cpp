#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/functorch/BatchRulesHelper.h>

// addmm and its relatives: beta * self + alpha * product, where the product has a rule of its own.

namespace at::functorch {
namespace {

// The kernels convert the factors to the tensors' type; they never promote the tensors.
Scalar converted(const Scalar& factor, ScalarType type) {
  if (isComplexType(type)) {
    return factor.toComplexDouble();
  }
  return isFloatingType(type) ? Scalar(factor.toDouble()) : Scalar(factor.toLong());
}

// The CPU's autocast leaves addmv alone, but not the matmul that mv becomes under vmap.
Tensor mv_in_own_type(const Tensor& matrix, const Tensor& vector) {
  const Tensor product = matrix.mv(vector);
  return product.is_cpu() ? product.to(matrix.scalar_type()) : product;
}

Tensor summed_bmm(const Tensor& batch1, const Tensor& batch2) {
  const Tensor products = batch1.bmm(batch2);
  return products.sum(0, /*keepdim=*/false, products.scalar_type());
}

template <Tensor (*multiply)(const Tensor&, const Tensor&)>
Tensor scaled_product(
    const Tensor& self,
    const Tensor& a,
    const Tensor& b,
    const Scalar& beta,
    const Scalar& alpha) {
  const Tensor product = multiply(a, b);
  // Autocast comes after vmap, so it has seen the product, and will not see self.
  const auto type = product.scalar_type();
  const auto device = product.device().type();
  TORCH_CHECK(
      self.scalar_type() == type ||
          (autocast::is_autocast_available(device) && autocast::is_autocast_enabled(device)),
      "self and the product must have the same dtype, but got ", self.scalar_type(), " and ", type);
  TORCH_CHECK(
      is_expandable_to(self.sym_sizes(), product.sym_sizes()), "self of size ", self.sym_sizes(),
      " cannot be expanded to the product's size ", product.sym_sizes());

  Tensor start = self.to(type);
  if (const auto factor = converted(beta, type); factor.equal(0)) {
    // Its NaNs are ignored, and its gradient is zero.
    start = at::where(at::zeros({}, self.options().dtype(kBool)), start, 0);
  } else if (!factor.equal(1)) {
    start = start * factor;
  }
  return at::add(start, product, converted(alpha, type));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("addmv", scaled_product<mv_in_own_type>);
  m.impl("addmm", scaled_product<at::mm>);
  m.impl("addbmm", scaled_product<summed_bmm>);
  m.impl("baddbmm", scaled_product<at::bmm>);
}

} // namespace at::functorch
