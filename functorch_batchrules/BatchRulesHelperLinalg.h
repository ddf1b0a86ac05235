#pragma once

#include <ATen/functorch/BatchRulesHelper.h>

namespace at::functorch {

// An argument of a linear algebra operator: batch dimensions, then `core` more of its own.
struct MatrixOperand {
  const Tensor& tensor;
  std::optional<int64_t> bdim;
  int64_t core;

  int64_t batch_rank() const {
    return rankWithoutBatchDim(tensor, bdim) - core;
  }

  // A meta tensor of the logical shape.
  Tensor logical() const {
    auto sizes = tensor.sym_sizes().vec();
    if (bdim) {
      sizes.erase(sizes.begin() + *bdim);
    }
    return at::empty_symint(sizes, tensor.options().device(kMeta));
  }

  // With the mapped dimension first, of size 1 if there is none, and `rank` batch dimensions after
  // it.
  Tensor aligned(int64_t rank) const {
    Tensor t = bdim ? moveBatchDimToFront(tensor, bdim) : tensor.unsqueeze(0);
    for (auto r = batch_rank(); r < rank; ++r) {
      t = t.unsqueeze(1);
    }
    return t;
  }

  // The same, expanded to `samples`.
  Tensor expanded(int64_t rank, const c10::SymInt& samples) const {
    const Tensor t = aligned(rank);
    auto sizes = t.sym_sizes().vec();
    sizes[0] = samples;
    return t.expand_symint(sizes);
  }
};

inline c10::SymInt sample_count(std::initializer_list<MatrixOperand> operands) {
  for (const auto& operand : operands) {
    if (operand.bdim) {
      return operand.tensor.sym_size(*operand.bdim);
    }
  }
  TORCH_INTERNAL_ASSERT(false, "no operand is batched");
}

// Solves for all samples of B with one shared matrix, as further columns of the right-hand side
// (further rows, if not `left`), so that the matrix is factored once. Returns the mapped dimension
// too.
template <typename Solve>
std::tuple<Tensor, int64_t>
solve_as_one_system(const Tensor& B, int64_t bdim, bool left, const Solve& solve) {
  const int64_t dim = left ? -2 : -3;
  const Tensor wide = B.movedim(bdim, dim);
  const Tensor X = solve(wide.flatten(dim, dim + 1));
  auto sizes = X.sym_sizes().vec();
  const auto position = static_cast<int64_t>(sizes.size()) + dim + 1;
  sizes[position] = wide.sym_size(dim + 1);
  sizes.insert(sizes.begin() + position, wide.sym_size(dim));
  return {X.reshape_symint(sizes), position};
}

} // namespace at::functorch
