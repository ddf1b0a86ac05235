#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

// Each operand lacks the dimensions in its `expand`. The samples become one more, the last, so that
// the others keep their numbers.
Tensor trilinear(
    const Tensor& i1,
    const Tensor& i2,
    const Tensor& i3,
    IntArrayRef expand1,
    IntArrayRef expand2,
    IntArrayRef expand3,
    IntArrayRef sumdim,
    int64_t unroll_dim) {
  const auto rank = i1.dim() + static_cast<int64_t>(expand1.size());
  const auto wrapped = [&](IntArrayRef dims) {
    return c10::fmap(dims, [&](int64_t d) { return maybe_wrap_dim(d, rank); });
  };
  const Samples samples({i1, i2, i3});
  const auto operand = [&](const Tensor& t) {
    return is_mapped(t) ? samples.stacked(t).movedim(0, -1) : t;
  };
  const auto absent = [&](const Tensor& t, IntArrayRef expand) {
    auto dims = wrapped(expand);
    dims.insert(dims.end(), !is_mapped(t), rank);
    return dims;
  };
  const auto result = at::_trilinear(
      operand(i1), operand(i2), operand(i3), absent(i1, expand1), absent(i2, expand2),
      absent(i3, expand3), wrapped(sumdim), unroll_dim);
  return samples.logical(result.movedim(-1, 0).contiguous());
}

// A step of the kernel holds an element for each of the outer operands', in every sample.
int64_t shared_outer_elements(TensorList tensors) {
  return shared_elements({tensors[0], tensors[2]});
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("_trilinear", in_groups(trilinear, shared_outer_elements, Autocast::Parts));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  register_composites(m, {"bilinear"});
}

} // namespace at::functorch
