#include <torch/csrc/autograd/FunctionsBlockDiag.h>

#include <ATen/ATen.h>
#include <c10/util/irange.h>

#include <algorithm>

namespace torch::autograd::generated::details {

using at::Tensor;

std::vector<Tensor> diagonal_blocks_vjp(
    const Tensor& grad,
    const std::vector<std::vector<c10::SymInt>>& sizes,
    const std::vector<at::ScalarType>& dtypes) {
  std::vector<Tensor> grads(sizes.size());
  c10::SymInt row = 0, column = 0;
  for (const auto i : c10::irange(grad.defined() ? sizes.size() : 0)) {
    const auto rank = sizes[i].size();
    // A vector is one row, even if it is empty.
    const auto rows = rank >= 2 ? sizes[i][rank - 2] : 1;
    const auto columns = rank >= 1 ? sizes[i][rank - 1] : 1;
    const Tensor block = grad.narrow_symint(-2, row, rows)
                             .narrow_symint(-1, column, columns)
                             .reshape_symint(sizes[i]);
    grads[i] = block.is_complex() && !at::isComplexType(dtypes[i]) ? at::real(block) : block;
    row += rows;
    column += columns;
  }
  return grads;
}

Tensor diagonal_blocks_jvp(at::TensorList blocks, Tensor (*assemble)(at::TensorList)) {
  const auto is_dual = [](const Tensor& block) { return block._fw_grad(/*level=*/0).defined(); };
  if (std::none_of(blocks.begin(), blocks.end(), is_dual)) {
    return {};
  }
  return assemble(c10::fmap(blocks, [&](const Tensor& block) {
    return is_dual(block) ? block._fw_grad(/*level=*/0)
                          : at::zeros({}, block.options()).expand_symint(block.sym_sizes());
  }));
}

} // namespace torch::autograd::generated::details
