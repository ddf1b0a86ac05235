#include <torch/csrc/autograd/FunctionsLinalgCholesky.h>

#include <ATen/Context.h>

namespace torch::autograd::generated::details {

// dX = -X dA X, where dA is half_dA plus its conjugate transpose.
at::Tensor inverse_of_cholesky_jvp(
    const at::Tensor& F,
    const at::Tensor& dF,
    const at::Tensor& X,
    bool upper) {
  const at::NoTF32Guard disable_tf32;
  const auto half_dA = upper ? dF.mH().matmul(F) : dF.matmul(F.mH());
  const auto half = X.matmul(half_dA).matmul(X);
  return half.add(half.mH()).neg();
}

} // namespace torch::autograd::generated::details
