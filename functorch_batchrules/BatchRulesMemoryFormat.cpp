#include <ATen/functorch/BatchRulesHelperBatchDim.h>

// Operators that make a tensor like `self` in a given memory format. The format describes each
// sample; the samples then lie one after the other.

namespace at::functorch {
namespace {

// Calls the operator once for all samples, and keeps the mapped dimension where it is.
void preserving(const c10::OperatorHandle& op, torch::jit::Stack* stack, IValue& self) {
  const c10::impl::ExcludeDispatchKeyGuard guard(DispatchKey::FuncTorchBatched);
  if (!is_mapped(self.toTensor())) {
    op.callBoxed(stack);
    return;
  }
  const auto level = maybeCurrentDynamicLayer()->layerId();
  const auto [value, bdim] = unwrapTensorAtLevel(self.toTensor(), level);
  self = value;
  op.callBoxed(stack);
  stack->back() = makeBatched(stack->back().toTensor(), bdim, level);
}

void in_memory_format(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // In all these schemas self comes first, and the format last.
  auto& self = *(stack->end() - static_cast<int64_t>(op.schema().arguments().size()));
  const auto format = stack->back().toOptional<MemoryFormat>().value_or(MemoryFormat::Preserve);
  if (format == MemoryFormat::Preserve) {
    preserving(op, stack, self);
    return;
  }
  const Tensor logical = self.toTensor();
  const bool channels_last = format != MemoryFormat::Contiguous;
  const bool flat = format == MemoryFormat::ChannelsLast;
  TORCH_CHECK(
      !channels_last || logical.dim() == (flat ? 4 : 5),
      flat ? "required rank 4 tensor to use channels_last format"
           : "required rank 5 tensor to use channels_last_3d format");
  const auto run = [&](const Tensor& all) {
    self = channels_last ? all.movedim(2, -1) : all;
    stack->back() = MemoryFormat::Contiguous;
    op.callBoxed(stack);
    const auto result = torch::jit::pop(*stack).toTensor();
    return channels_last ? result.movedim(-1, 2) : result;
  };
  auto result = with_batch_dim(run, logical);
  stack->emplace_back(std::move(result));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  for (const char* name :
       {"_to_copy", "clone", "empty_like", "full_like", "ones_like", "zeros_like"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&in_memory_format>());
  }
}

} // namespace at::functorch
