#include <ATen/functorch/BatchRulesHelperBatchDim.h>

// Operators that make a tensor like `self` in a given memory format. The format describes each
// sample; the samples then lie one after the other.

namespace at::functorch {
namespace {

void in_memory_format(const RuleCall& call) {
  // In all these schemas self comes first, and the format last.
  auto* stack = call.stack;
  const auto format = stack->back().toOptional<MemoryFormat>().value_or(MemoryFormat::Preserve);
  if (format == MemoryFormat::Preserve) {
    call.run_rule();
    return;
  }
  const Tensor logical = call[0].toTensor();
  const bool channels_last = format != MemoryFormat::Contiguous;
  const bool flat = format == MemoryFormat::ChannelsLast;
  TORCH_CHECK(
      !channels_last || logical.dim() == (flat ? 4 : 5),
      flat ? "required rank 4 tensor to use channels_last format"
           : "required rank 5 tensor to use channels_last_3d format");
  const auto run = [&](const Tensor& all) {
    call[0] = channels_last ? all.movedim(2, -1) : all;
    stack->back() = MemoryFormat::Contiguous;
    call.op.callBoxed(stack);
    const auto result = torch::jit::pop(*stack).toTensor();
    return channels_last ? result.movedim(-1, 2) : result;
  };
  auto result = with_batch_dim(run, logical);
  stack->emplace_back(std::move(result));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  for (const char* name :
       {"_to_copy", "clone", "empty_like", "full_like", "ones_like", "zeros_like"}) {
    m.impl(name, before_rule<in_memory_format>());
  }
}

} // namespace at::functorch
