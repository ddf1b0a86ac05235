#pragma once

#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {

// A kernel for FuncTorchVmapMode, for index and the index_put operators. True if it has made the
// call, as it does where a mask is mapped.
bool took_mapped_masks(const RuleCall& call);

} // namespace at::functorch
