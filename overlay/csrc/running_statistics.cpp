// Stands in for the series' edit to batch norm's rule, which updates a copy of the running
// statistics unless the samples' lie end to end. This key lies just above the rule.

#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

void batch_norm(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto first = stack->end() - static_cast<int64_t>(schema.arguments().size());
  const auto argument = [&](const char* name) -> IValue& {
    return first[schema.argumentIndexWithName(name).value()];
  };
  std::vector<std::pair<Tensor, Tensor>> copies;
  if (keys.has(DispatchKey::FuncTorchBatched) && argument("training").toBool()) {
    for (const char* name : {"running_mean", "running_var"}) {
      const auto given = argument(name).toOptional<Tensor>().value_or(Tensor());
      if (is_mapped(given) && !Samples(given).stacked(given).is_contiguous()) {
        argument(name) = copies.emplace_back(given, given.clone(MemoryFormat::Contiguous)).second;
      }
    }
  }
  op.redispatchBoxed(keys.remove(DispatchKey::FuncTorchVmapMode), stack);
  for (const auto& [given, updated] : copies) {
    given.copy_(updated);
  }
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  for (const char* name : {"cudnn_batch_norm", "miopen_batch_norm", "native_batch_norm"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&batch_norm>());
  }
}

} // namespace at::functorch
