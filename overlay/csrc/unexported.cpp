// Functions of PyTorch's that the sources call, but that its libraries do not export.

#include <ATen/functorch/BatchRulesHelper.h>
#include <torch/csrc/autograd/FunctionsManual.h>
#include <torch/csrc/autograd/generated/VariableType.h>

#include "differences.h"

namespace at::functorch {

using torch_batchrules::releases::TensorToMove;

Tensor moveBatchDimToFront(TensorToMove tensor, std::optional<int64_t> bdim) {
  return bdim.value_or(0) == 0 ? tensor : tensor.movedim(*bdim, 0);
}

int64_t rankWithoutBatchDim(const Tensor& tensor, std::optional<int64_t> bdim) {
  return tensor.dim() - bdim.has_value();
}

void vmap_check_escaped(const std::optional<DynamicLayer>& layer, const char* what) {
  TORCH_CHECK(layer, what, ": got a tensor that has escaped from a function under vmap");
}

void vmapIncompatibleInplaceError(const char* schema_name) {
  TORCH_CHECK(
      false, "vmap: ", schema_name,
      "(self, *extra_args) is not possible when self is shared by all samples and another "
      "argument is mapped. Use the out-of-place operator.");
}

} // namespace at::functorch

namespace torch::autograd::VariableType {

const at::Tensor& unpack(const Tensor& t, const char* name, int pos) {
  TORCH_CHECK(t.defined(), "Argument #", pos, " '", name, "' must be a tensor, but is None");
  return t;
}

at::Tensor& unpack(Tensor& t, const char* name, int pos) {
  unpack(std::as_const(t), name, pos);
  return t;
}

std::vector<at::Tensor>
unpack(const at::ITensorListRef& tensors, const char* /*name*/, int /*pos*/) {
  return {tensors.begin(), tensors.end()};
}

} // namespace torch::autograd::VariableType

namespace torch::autograd::generated::details {

// With A = L L^H, the matrix L^-1 dA L^-H is L^-1 dL plus its conjugate transpose.
Tensor cholesky_jvp(const Tensor& dA, const Tensor& factor, bool upper) {
  const at::NoTF32Guard disable_tf32;
  const Tensor L = upper ? factor.mH() : factor;
  const Tensor half = at::linalg_solve_triangular(L, dA, /*upper=*/false);
  const Tensor both = at::linalg_solve_triangular(L.mH(), half, /*upper=*/true, /*left=*/false);
  const Tensor dL = L.matmul((both.tril() + both.tril(-1)) / 2);
  return upper ? dL.mH() : dL;
}

} // namespace torch::autograd::generated::details
