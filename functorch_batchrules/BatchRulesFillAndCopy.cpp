#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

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

} // namespace

Tensor& front_mode::fill_diagonal_(Tensor& self, const Scalar& value, bool wrap) {
  TORCH_CHECK(self.dim() >= 2, "dimensions must larger than 1");
  if (self.dim() == 2 && wrap && self.sym_size(1) > 0) {
    // The diagonal starts again after each square, and one row more.
    const auto height = self.sym_size(0), width = self.sym_size(1);
    const auto steps = at::arange(height - height / (width + 1), self.options().dtype(kLong));
    const auto squares = steps.div(width, "floor");
    return self.index_put_(
        {steps + squares, steps - squares * width}, at::full({}, value, self.options()));
  }
  auto diagonal = self;
  while (diagonal.dim() > 1) {
    TORCH_CHECK(
        self.dim() == 2 || diagonal.sym_size(0) == diagonal.sym_size(1),
        "all dimensions of input must be of equal length");
    diagonal = diagonal.diagonal();
  }
  diagonal.fill_(value);
  return self;
}

// The composite returns a strided tensor as it is, and stock 2.6 calls every BatchedTensor strided.
static Tensor
to_dense(const Tensor& self, std::optional<ScalarType> dtype, std::optional<bool> masked) {
  const auto* batched = maybeGetBatchedImpl(self);
  return self.layout() == kStrided && batched && batched->value().is_sparse()
      ? self._to_dense(dtype, masked)
      : native::to_dense(self, dtype, masked);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("copy", like_eager(copy));
  m.impl("fill.Scalar", fill_scalar);
  m.impl("fill.Tensor", like_eager(fill_tensor));
  m.impl("zero", zero);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  register_composites(m, {"chalf", "to_dense_backward"});
  m.impl("to_dense", to_dense);
}

} // namespace at::functorch
