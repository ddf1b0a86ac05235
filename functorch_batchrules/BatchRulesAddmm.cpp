#include <ATen/ExpandUtils.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>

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

// The sum of products is one product with a longer inner dimension.
Tensor summed_bmm(const Tensor& batch1, const Tensor& batch2) {
  TORCH_CHECK(
      batch1.dim() == 3 && batch2.dim() == 3 && batch1.sym_size(0) == batch2.sym_size(0) &&
          batch1.sym_size(2) == batch2.sym_size(1),
      "Incompatible matrix sizes for bmm (", batch1.sym_sizes(), " and ", batch2.sym_sizes(), ")");
  return batch1.transpose(0, 1).flatten(1).mm(batch2.flatten(0, 1));
}

template <Tensor (*multiply)(const Tensor&, const Tensor&)>
Tensor scaled_product(
    const Tensor& self,
    const Tensor& a,
    const Tensor& b,
    const Scalar& beta,
    const Scalar& alpha) {
  const Tensor product = multiply(a, b);
  const auto type = product.scalar_type();
  TORCH_CHECK(
      self.scalar_type() == type, "self and the product must have the same dtype, but got ",
      self.scalar_type(), " and ", type);
  TORCH_CHECK(
      is_expandable_to(self.sym_sizes(), product.sym_sizes()), "self of size ", self.sym_sizes(),
      " cannot be expanded to the product's size ", product.sym_sizes());

  Tensor start = self;
  if (const auto factor = converted(beta, type); factor.equal(0)) {
    // With beta=0, eager ignores NaN in `self`, and gives it a gradient of zero.
    start = at::where(at::zeros({}, self.options().dtype(kBool)), start, 0);
  } else if (!factor.equal(1)) {
    start = start * factor;
  }
  return at::add(start, product, converted(alpha, type));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("addmv", like_eager(scaled_product<at::mv>));
  m.impl("addmm", like_eager(scaled_product<at::mm>));
  m.impl("addbmm", like_eager(scaled_product<summed_bmm>));
  m.impl("baddbmm", like_eager(scaled_product<at::bmm>));
  for (const std::string name : {"addbmm", "addmm", "addmv", "baddbmm"}) {
    m.impl((name + "_").c_str(), through_copy(name));
  }
  m.impl("addr_", through_copy("addr", /*casts=*/true));
}

} // namespace at::functorch
