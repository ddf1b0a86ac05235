#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace torch::autograd::generated::details {

// Serves block_diag, whose blocks may have fewer than two dimensions, and stacks of blocks.
std::vector<at::Tensor> diagonal_blocks_vjp(
    const at::Tensor& grad,
    const std::vector<std::vector<c10::SymInt>>& sizes,
    const std::vector<at::ScalarType>& dtypes);

// `assemble` is the operator itself. Undefined if no block has a tangent.
at::Tensor diagonal_blocks_jvp(at::TensorList blocks, at::Tensor (*assemble)(at::TensorList));

} // namespace torch::autograd::generated::details
