#include <ATen/functorch/BatchRulesHelper.h>
#include <ATen/native/TypeProperties.h>

namespace at::functorch {
namespace {

// The generated plumbing does not unwrap lists, so this does its own.
Tensor block_diag_batched_batch_rule(TensorList blocks) {
  const c10::impl::ExcludeDispatchKeyGuard guard(DispatchKey::FuncTorchBatched);
  const auto layer = maybeCurrentDynamicLayer();
  vmap_check_escaped(layer, "block_diag");
  const auto level = layer->layerId();
  if (!isBatchedAtLevel(blocks, level)) {
    return at::_block_diag_batched(blocks);
  }
  const auto samples = layer->batchSize();
  const auto result = at::_block_diag_batched(c10::fmap(blocks, [&](const Tensor& block) {
    TORCH_CHECK(block.dim() >= 2, "_block_diag_batched: expected batches of matrices");
    const auto [value, bdim] = unwrapTensorAtLevel(block, level);
    return ensure_has_bdim(moveBatchDimToFront(value, bdim), bdim.has_value(), samples);
  }));
  return makeBatched(result, 0, level);
}

Tensor block_diag_decomp(TensorList tensors) {
  // Logical 0-D blocks count as scalars in the promotion, as in eager.
  const auto dtype = native::result_type(tensors);
  std::vector<Tensor> blocks;
  for (const auto& t : tensors) {
    TORCH_CHECK(
        t.device() == tensors[0].device(),
        "torch.block_diag: input tensors must all be on the same device. Input 0 is on device ",
        tensors[0].device(), " and input ", blocks.size(), " is on device ", t.device());
    TORCH_CHECK(
        t.dim() <= 2, "torch.block_diag: Input tensors must have 2 or fewer dimensions. Input ",
        blocks.size(), " has ", t.dim(), " dimensions");
    blocks.push_back(at::atleast_2d(t.to(dtype)));
  }
  return at::_block_diag_batched(blocks);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("block_diag", block_diag_decomp);
  m.impl("_block_diag_batched", block_diag_batched_batch_rule);
}

} // namespace at::functorch
