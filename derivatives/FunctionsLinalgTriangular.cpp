#include <torch/csrc/autograd/FunctionsLinalgTriangular.h>

#include <ATen/ATen.h>

namespace torch::autograd::generated::details {

at::Tensor triangular_solution_jvp(
    const at::Tensor& X,
    const at::Tensor& A,
    const at::Tensor& dA,
    const at::Tensor& dB,
    bool upper,
    bool transpose,
    bool unitriangular) {
  const at::NoTF32Guard disable_tf32;
  // What the solver does not read of A has no effect.
  const int64_t skip = unitriangular ? 1 : 0;
  const auto read = upper ? dA.triu(skip) : dA.tril(-skip);
  const auto change = dB - (transpose ? read.mT() : read).matmul(X);
  return std::get<0>(at::triangular_solve(change, A, upper, transpose, unitriangular));
}

} // namespace torch::autograd::generated::details
