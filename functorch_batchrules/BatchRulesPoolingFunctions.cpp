#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

// An image has channels and `dims` spatial dimensions. The minibatch is optional.
void check_images(const Tensor& t, int64_t dims) {
  TORCH_CHECK(
      t.dim() == dims + 1 || t.dim() == dims + 2, "Expected a ", dims + 1, "D or ", dims + 2,
      "D tensor for input, but got: ", t.sym_sizes());
}

template <typename Body, typename... Tensors>
auto on_images(int64_t dims, Body body, const Tensor& first, const Tensors&... rest) {
  check_images(first, dims);
  return first.dim() == dims + 1 ? with_batch_dim(body, first, rest...)
                                 : with_folded(body, first, rest...);
}

// Where overlapping windows name one position twice the last value stays. In the kernel that would
// depend on how its threads divide the samples.
template <int64_t dims>
Tensor max_unpool(const Tensor& self, const Tensor& indices, SymIntArrayRef output_size) {
  check_images(self, dims);
  TORCH_CHECK(
      output_size.size() == dims, "There should be exactly ", dims, " elements in output_size");
  TORCH_CHECK(
      indices.scalar_type() == kLong,
      "elements in indices should be type int64 but got: ", indices.scalar_type());
  TORCH_CHECK(
      self.sym_sizes() == indices.sym_sizes(),
      "Expected shape of indices to be same as that of the input tensor (", self.sym_sizes(),
      ") but got indices tensor with shape: ", indices.sym_sizes());
  TORCH_CHECK(
      c10::multiply_integers(self.sym_sizes().slice(1)) > 0,
      "max_unpool: Expected input to have non-zero size for non-batch dimensions, but got ",
      self.sym_sizes());
  SymDimVector planes(self.sym_sizes().slice(0, self.dim() - dims));
  planes.push_back(c10::multiply_integers(output_size));
  check_all(indices.ge(0) & indices.lt(planes.back()), "Found an invalid max index");
  return self.new_zeros_symint(planes)
      .scatter(-1, indices.flatten(-dims), self.flatten(-dims))
      .unflatten_symint(-1, output_size);
}

// As in eager, stride and padding are checked, and have no effect on the result.
Tensor max_unpool3d(
    const Tensor& self,
    const Tensor& indices,
    SymIntArrayRef output_size,
    IntArrayRef stride,
    IntArrayRef padding) {
  TORCH_CHECK(
      stride.size() == 3 && padding.size() == 3,
      "There should be exactly three elements in stride and in padding");
  TORCH_CHECK(
      stride[0] > 0 && stride[1] > 0 && stride[2] > 0,
      "strides should be greater than zero, but got stride: ", stride);
  return max_unpool<3>(self, indices, output_size);
}

template <int64_t dims, auto pool>
std::tuple<Tensor, Tensor> fractional_max_pool(
    const Tensor& self,
    IntArrayRef kernel_size,
    IntArrayRef output_size,
    const Tensor& random_samples) {
  TORCH_CHECK(
      random_samples.dim() == 3, "Expect _random_samples to have 3 dimensions, got ",
      random_samples.dim());
  // The kernel ignores rows of random_samples beyond the minibatch.
  const auto draws = self.dim() == dims + 2 ? random_samples.narrow_symint(0, 0, self.sym_size(0))
                                            : random_samples.select(0, 0);
  const auto run = [&](auto x, auto r) { return pool(x, kernel_size, output_size, r); };
  return on_images(dims, run, self, draws);
}

template <int64_t dims, auto backward>
Tensor fractional_max_pool_backward(
    const Tensor& grad,
    const Tensor& self,
    IntArrayRef kernel_size,
    IntArrayRef output_size,
    const Tensor& indices) {
  const auto run = [&](const Tensor& g, const Tensor& x, const Tensor& i) {
    return backward(g, x, kernel_size, output_size, i.contiguous());
  };
  return on_images(dims, run, grad, self, indices);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl(
      "fractional_max_pool2d",
      in_groups(fractional_max_pool<2, &ATEN_FN(fractional_max_pool2d)>, shared_elements));
  m.impl(
      "fractional_max_pool3d",
      in_groups(fractional_max_pool<3, &ATEN_FN(fractional_max_pool3d)>, shared_elements));
  m.impl(
      "fractional_max_pool2d_backward",
      fractional_max_pool_backward<2, &ATEN_FN(fractional_max_pool2d_backward)>);
  m.impl(
      "fractional_max_pool3d_backward",
      fractional_max_pool_backward<3, &ATEN_FN(fractional_max_pool3d_backward)>);
  m.impl("max_unpool2d", like_eager(max_unpool<2>));
  m.impl("max_unpool3d", like_eager(max_unpool3d));
}

} // namespace at::functorch
