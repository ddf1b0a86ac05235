// What the series changes inside the kernels of lu_solve and ldl_solve, wrapped around the stock
// ones.

#include <ATen/ExpandUtils.h>
#include <ATen/RedispatchFunctions.h>

namespace at::native {
namespace {

// The kernels step by the stride of the last batch dimension, which is arbitrary if its size is 1.
Tensor with_dense_strides(const Tensor& t, int64_t core) {
  if (t.is_meta() || t.dim() <= core || t.size(-core - 1) != 1) {
    return t;
  }
  const bool column_major = core == 2;
  const Tensor dense = (column_major ? t.mT() : t).contiguous();
  const Tensor restrided = dense.as_strided(dense.sizes(), c10::contiguous_strides(dense.sizes()));
  return column_major ? restrided.mT() : restrided;
}

// ldl_solve's kernels do not broadcast the factors at all.
std::tuple<Tensor, Tensor>
ldl_factors_for(const Tensor& LD, const Tensor& pivots, const Tensor& B) {
  if (LD.is_meta() || LD.dim() < 2 || B.dim() < 2 ||
      pivots.sizes() != LD.sizes().slice(0, LD.dim() - 1)) {
    return {LD, pivots};
  }
  auto sizes = infer_size(LD.sizes().slice(0, LD.dim() - 2), B.sizes().slice(0, B.dim() - 2));
  sizes.push_back(LD.size(-2));
  const Tensor all_pivots = pivots.expand(sizes);
  sizes.push_back(LD.size(-1));
  return {with_dense_strides(LD.expand(sizes), 2), with_dense_strides(all_pivots, 1)};
}

Tensor& conjugate_in_memory(Tensor& X) {
  if (X.is_conj()) {
    X._set_conj(false);
    X.conj_physical_();
  }
  return X;
}

DispatchKeySet below(DispatchKeySet keys) {
  return keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
}

Tensor lu_solve_fixed(
    DispatchKeySet keys,
    const Tensor& LU,
    const Tensor& pivots,
    const Tensor& B,
    bool left,
    bool adjoint) {
  Tensor X = redispatch::linalg_lu_solve(
      below(keys), with_dense_strides(LU, 2), with_dense_strides(pivots, 1), B, left, adjoint);
  return conjugate_in_memory(X);
}

Tensor& lu_solve_out_fixed(
    DispatchKeySet keys,
    const Tensor& LU,
    const Tensor& pivots,
    const Tensor& B,
    bool left,
    bool adjoint,
    Tensor& out) {
  return conjugate_in_memory(redispatch::linalg_lu_solve_outf(
      below(keys), with_dense_strides(LU, 2), with_dense_strides(pivots, 1), B, left, adjoint,
      out));
}

Tensor ldl_solve_fixed(
    DispatchKeySet keys,
    const Tensor& LD,
    const Tensor& pivots,
    const Tensor& B,
    bool hermitian) {
  const auto [all_LD, all_pivots] = ldl_factors_for(LD, pivots, B);
  return redispatch::linalg_ldl_solve(below(keys), all_LD, all_pivots, B, hermitian);
}

Tensor& ldl_solve_out_fixed(
    DispatchKeySet keys,
    const Tensor& LD,
    const Tensor& pivots,
    const Tensor& B,
    bool hermitian,
    Tensor& out) {
  const auto [all_LD, all_pivots] = ldl_factors_for(LD, pivots, B);
  return redispatch::linalg_ldl_solve_outf(below(keys), all_LD, all_pivots, B, hermitian, out);
}

} // namespace

// This key lies just above the kernels of every device.
TORCH_LIBRARY_IMPL(aten, BackendSelect, m) {
  m.impl("linalg_lu_solve", lu_solve_fixed);
  m.impl("linalg_lu_solve.out", lu_solve_out_fixed);
  m.impl("linalg_ldl_solve", ldl_solve_fixed);
  m.impl("linalg_ldl_solve.out", ldl_solve_out_fixed);
}

} // namespace at::native
