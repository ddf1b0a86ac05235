#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/functorch/BatchRulesHelperLinalg.h>
#include <ATen/native/Differentiation.h>

// Linear algebra that has no file of its own: factorisations, what takes their results, composites.

namespace at::functorch {
namespace {

using BatchDim = std::optional<int64_t>;
using ThreeResults = std::tuple<Tensor, BatchDim, Tensor, BatchDim, Tensor, BatchDim>;

void check_rank(const MatrixOperand& operand, const char* op, const char* name) {
  TORCH_CHECK(
      operand.batch_rank() >= 0, op, ": Expected ", name, " to have at least ", operand.core,
      " dimensions, but it has ", operand.batch_rank() + operand.core, " dimensions instead");
}

// cuBLAS, which factors a batch, stops at a zero pivot. The kernel for one matrix goes on.
bool may_be_unfinished(const Tensor& U) {
  return !U.is_cpu() && native::read_any(U.diagonal(0, -2, -1).slice(-1, 0, -1).eq(0)) == true;
}

std::tuple<Tensor, Tensor, Tensor> lu_one_by_one(const Tensor& A) {
  std::array<std::vector<Tensor>, 3> factors;
  for (const Tensor& matrix : A.unbind(0)) {
    const auto [P, L, U] = at::linalg_lu(matrix);
    factors[0].push_back(P);
    factors[1].push_back(L);
    factors[2].push_back(U);
  }
  return {at::stack(factors[0]), at::stack(factors[1]), at::stack(factors[2])};
}

ThreeResults lu_batch_rule(const Tensor& A, BatchDim A_bdim, bool pivot) {
  check_rank({A, A_bdim, 2}, "linalg.lu", "A");
  const Tensor all = moveBatchDimToFront(A, A_bdim);
  auto [P, L, U] = at::linalg_lu(all, pivot);
  if (pivot && may_be_unfinished(U)) {
    std::tie(P, L, U) = lu_one_by_one(all);
  }
  // Without pivoting P is an empty vector, the same for all samples.
  return {P, pivot ? BatchDim(0) : std::nullopt, L, 0, U, 0};
}

std::tuple<Tensor, BatchDim> ldl_solve_batch_rule(
    const Tensor& LD,
    BatchDim LD_bdim,
    const Tensor& pivots,
    BatchDim pivots_bdim,
    const Tensor& B,
    BatchDim B_bdim,
    bool hermitian) {
  const MatrixOperand ld{LD, LD_bdim, 2};
  const MatrixOperand p{pivots, pivots_bdim, 1};
  const MatrixOperand b{B, B_bdim, 2};
  check_rank(ld, "torch.linalg.ldl_solve", "LD");
  check_rank(b, "torch.linalg.ldl_solve", "B");
  TORCH_CHECK(
      ld.logical().sym_sizes().slice(0, ld.batch_rank() + 1) == p.logical().sym_sizes(),
      "torch.linalg.ldl_solve: Expected LD.shape[:-1] and pivots.shape to be the same, but got "
      "pivots with shape ",
      p.logical().sym_sizes(), " instead");
  const auto rank = std::max(ld.batch_rank(), b.batch_rank());
  if (!LD_bdim && !pivots_bdim) {
    return solve_as_one_system(B, *B_bdim, /*left=*/true, [&](const Tensor& wide) {
      return at::linalg_ldl_solve(LD, pivots, wide, hermitian);
    });
  }
  const auto samples = sample_count({ld, p, b});
  return {
      at::linalg_ldl_solve(
          ld.expanded(rank, samples), p.expanded(rank, samples), b.aligned(rank), hermitian),
      0};
}

std::tuple<Tensor, BatchDim> ormqr_batch_rule(
    const Tensor& reflectors,
    BatchDim reflectors_bdim,
    const Tensor& tau,
    BatchDim tau_bdim,
    const Tensor& other,
    BatchDim other_bdim,
    bool left,
    bool transpose) {
  const MatrixOperand v{reflectors, reflectors_bdim, 2};
  const MatrixOperand t{tau, tau_bdim, 1};
  const MatrixOperand c{other, other_bdim, 2};
  TORCH_CHECK(v.batch_rank() >= 0, "torch.ormqr: input must have at least 2 dimensions.");
  TORCH_CHECK(c.batch_rank() >= 0, "torch.ormqr: other must have at least 2 dimensions.");
  if (!reflectors_bdim && !tau_bdim) {
    return solve_as_one_system(other, *other_bdim, left, [&](const Tensor& wide) {
      return at::ormqr(reflectors, tau, wide, left, transpose);
    });
  }
  const auto samples = sample_count({v, t, c});
  // ormqr does not broadcast, so batch ranks that differ are left for it to refuse.
  const auto whole = [&](const MatrixOperand& x) { return x.expanded(x.batch_rank(), samples); };
  return {at::ormqr(whole(v), whole(t), whole(c), left, transpose), 0};
}

// The rule for linalg_lu_solve repeats shared factors for each sample.
Tensor lu_solve(const Tensor& B, const Tensor& LU, const Tensor& pivots) {
  TORCH_CHECK(
      B.dim() >= 2 && LU.dim() >= 2 && LU.sym_sizes().slice(0, LU.dim() - 1) == pivots.sym_sizes(),
      "lu_solve: Expected matrices, and pivots of shape LU.shape[:-1]");
  if (is_mapped(LU) || is_mapped(pivots)) {
    return native::lu_solve(B, LU, pivots);
  }
  const auto run = [&](const Tensor& all) {
    const auto solve = [&](const Tensor& wide) { return at::lu_solve(wide, LU, pivots); };
    const auto [X, bdim] = solve_as_one_system(all, 0, /*left=*/true, solve);
    return X.movedim(bdim, 0);
  };
  return with_batch_dim(run, B);
}

// A shared matrix of factors is repeated only if the vector that goes with it is mapped.
template <size_t matrix>
int64_t repeated_factors(TensorList tensors) {
  return !is_mapped(tensors[matrix]) && is_mapped(tensors[matrix + 1]) ? tensors[matrix].numel()
                                                                       : 0;
}

// tril_ and triu_, which backward formulas use to keep one triangle of a factor.
void keep_triangle_batch_rule(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(DispatchKey::FuncTorchBatched);
  const auto layer = maybeCurrentDynamicLayer();
  vmap_check_escaped(layer, "keep_triangle_batch_rule");
  IValue& argument = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  const Tensor self = argument.toTensor();
  TORCH_CHECK(
      self.dim() >= 2, op.schema().name(), ": input tensor must have at least 2 dimensions");
  const auto [value, bdim] = unwrapTensorAtLevel(self, layer->layerId());
  argument = moveBatchDimToFront(value, bdim);
  op.callBoxed(stack);
  stack->back() = self;
}

// An empty result does not depend on the tolerance, which the rule for its parts assumes.
Tensor pinv(const Tensor& self, const Tensor& rcond, bool hermitian) {
  return self.sym_numel() == 0 ? at::linalg_pinv(self, 0.0, hermitian)
                               : native::linalg_pinv(self, rcond, hermitian);
}

} // namespace

Tensor front_mode::vander(const Tensor& x, std::optional<int64_t> N, bool increasing) {
  TORCH_CHECK(x.dim() == 1, "x must be a one-dimensional tensor.");
  TORCH_CHECK(N.value_or(0) >= 0, "N must be non-negative.");
  const auto first =
      at::arange(N ? c10::SymInt(*N) : x.sym_size(0), x.options().dtype(kLong)).eq(0);
  const auto powers = at::where(first, 1, x.unsqueeze(1)).cumprod(1);
  return increasing ? powers : powers.flip(1);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  VMAP_SUPPORT(linalg_lu, lu_batch_rule);
  m.impl(
      "linalg_ldl_solve",
      in_groups(
          linalg_ldl_solve_generated_plumbing<
              decltype(&ldl_solve_batch_rule), &ldl_solve_batch_rule>,
          repeated_factors<0>));
  m.impl(
      "ormqr",
      in_groups(
          ormqr_generated_plumbing<decltype(&ormqr_batch_rule), &ormqr_batch_rule>,
          repeated_factors<0>));
  m.impl("tril_", torch::CppFunction::makeFromBoxedFunction<keep_triangle_batch_rule>());
  m.impl("triu_", torch::CppFunction::makeFromBoxedFunction<keep_triangle_batch_rule>());
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("lu_solve", in_groups(lu_solve, repeated_factors<1>));
  OP_DECOMPOSE(matrix_exp);
  m.impl("linalg_pinv.rcond_tensor", like_eager(pinv, Autocast::Parts));
  register_composites(
      m,
      {"chain_matmul", "linalg_cond.p_str", "linalg_matrix_rank", "linalg_matrix_rank.tol_tensor",
       "matrix_exp_backward"});
}

} // namespace at::functorch
