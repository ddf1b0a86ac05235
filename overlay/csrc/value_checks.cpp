// Stands in for the series' edits to quantile and istft, which check values with at::equal. Inside
// those two, and only there, `equal` on mapped tensors raises or gives the answer that passes.

#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <c10/util/ScopeExit.h>

namespace at::functorch {
namespace {

struct Check {
  bool passes;
  const char* message;
};

constexpr Check kQuantile{true, "quantile() q values must be in the range [0, 1]"};
constexpr Check kIstft{false, "istft(): window overlap add min is zero"};
thread_local const Check* current = nullptr;

void equal(const RuleCall& call) {
  if (!current) {
    return call.run_rule();
  }
  check_all(call[0].toTensor().eq(call[1].toTensor()).eq(current->passes), current->message);
  torch::jit::drop(*call.stack, 2);
  call.stack->emplace_back(current->passes);
}

template <const Check* check>
void checked(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto restore = c10::make_scope_exit([old = current] { current = old; });
  current = check;
  run_composite(op, stack);
}

// Newer releases skip the check of a mapped q.
void quantile(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto q = torch::jit::peek(*stack, 1, op.schema().arguments().size()).toTensor();
  if (q.is_cpu() && q.layout() == kStrided && q.is_floating_point()) {
    check_all(q.ge(0) & q.le(1), kQuantile.message);
  }
  checked<&kQuantile>(op, stack);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  m.impl("equal", before_rule<equal>());
}

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("quantile", as_kernel(with_autocast(quantile, Autocast::Parts)));
  m.impl("nanquantile", as_kernel(with_autocast(quantile, Autocast::Parts)));
  m.impl("istft", as_kernel(with_autocast(checked<&kIstft>, Autocast::Parts)));
}

} // namespace at::functorch
