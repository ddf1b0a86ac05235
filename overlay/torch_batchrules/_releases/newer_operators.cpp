// Rules for operators that are newer than the pin.

#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

// For reductions whose schemas begin with self, and have `dim` and `keepdim`.
void reduction(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<int64_t>(op.schema().arguments().size());
  auto& dim = first[op.schema().argumentIndexWithName("dim").value()];
  const auto self = first->toTensor();
  const auto x = pad_rank(self, 1);
  auto dims = dim.isNone() ? DimVector() : dim.toDimVector();
  if (dims.empty()) {
    dims = DimVector(range(0, x.dim()));
  }
  dim = c10::fmap(dims, [&](int64_t d) { return maybe_wrap_dim(d, x.dim()) + 1; });
  const auto run = [&](const Tensor& all) {
    *first = all;
    op.callBoxed(stack);
    return torch::jit::pop(*stack).toTensor();
  };
  const auto result = with_batch_dim(run, x);
  stack->emplace_back(self.dim() == 0 ? result.squeeze() : result);
}

// For upsampling and its backward, whose first argument is their only tensor.
void upsample(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<int64_t>(op.schema().arguments().size());
  const auto run = [&](const Tensor& images) {
    *first = images;
    if (const auto at = op.schema().argumentIndexWithName("input_size")) {
      auto size = first[*at].toSymIntVector();
      size.at(0) = images.sym_size(0);
      first[*at] = size;
    }
    op.callBoxed(stack);
    return torch::jit::pop(*stack).toTensor();
  };
  auto result = with_folded(run, Tensor(first->toTensor()));
  stack->emplace_back(std::move(result));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("hash_tensor", like_eager(reduction));
  m.impl("linalg__powsum", like_eager(reduction));
  m.impl("_upsample_lanczos2d_aa", like_eager(upsample));
  m.impl("_upsample_lanczos2d_aa_backward", like_eager(upsample));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("_upsample_lanczos2d_aa.vec", composite_kernel());
}

} // namespace at::functorch
