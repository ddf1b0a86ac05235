#pragma once

#include <ATen/functorch/BatchRulesHelper.h>
#include <torch/csrc/api/include/torch/version.h>

#include <utility>

namespace torch_batchrules::releases {

// Some releases take the tensor by value.
using TensorToMove = c10::guts::typelist::head_t<
    c10::guts::function_traits<decltype(at::functorch::moveBatchDimToFront)>::parameter_types>;

constexpr std::pair kRelease{TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR};

// Whether vmap's rule for grid_sample's backward raises if only the grid needs a gradient.
constexpr bool kGridSamplerNeedsBothGradients = kRelease < std::pair{2, 13};

// Whether vmap's rules for fill and fill_ raise inside another transform.
constexpr bool kFillReadsStorage = kRelease >= std::pair{2, 14};

// Older releases do not refresh their dispatch table for a late kernel under this alias.
inline c10::DispatchKey runtime_key(c10::DispatchKey key) {
  using c10::DispatchKey;
  return key == DispatchKey::FuncTorchBatchedDecomposition ? DispatchKey::FuncTorchBatched : key;
}

} // namespace torch_batchrules::releases
