#include <ATen/native/LinalgRepeatedValues.h>

#include <ATen/ATen.h>
#include <ATen/native/Differentiation.h>

#include <cmath>
#include <limits>

namespace at::native {
namespace {

bool needs_distinct_values(const Tensor& A) {
  return transform_order(A) >= 2 && A.dim() >= 2 && A.sym_size(-1) > 0 && A.sym_size(-2) > 0;
}

// A = left diag(values) right, with the values in ascending order.
struct Decomposition {
  Tensor left, values, right;
};

// Near zero a smooth function of singular values is even in them. So its derivative has full
// relative precision there, and a step of the size of rounding is enough.
Tensor separate(const Tensor& A, const Decomposition& d, bool singular, const char* name) {
  const auto& s = d.values;
  const auto n = s.sym_size(-1).guard_int(__FILE__, __LINE__);
  const double eps = s.scalar_type() == kDouble ? std::numeric_limits<double>::epsilon()
                                                : std::numeric_limits<float>::epsilon();
  const auto largest = s.abs().amax(-1, /*keepdim=*/true);
  const auto noise = largest * (8 * std::sqrt(n) * eps);
  const auto repeats = at::constant_pad_nd(s.diff().le(noise), {1, 0});
  const auto position = at::arange(n, s.options());
  const auto earlier = position - std::get<0>(at::where(repeats, 0, position).cummax(-1));
  const auto nonzero = s.abs().gt(noise);
  auto offsets = at::where(nonzero, earlier * largest.sqrt() * (s.abs() * (eps / n)).sqrt(), 0);
  if (transform_order(A) > 2) {
    TORCH_CHECK(
        !read_any(offsets.ne(0)).value_or(false), name,
        ": derivatives beyond the second are not implemented where values repeat");
    return A;
  }
  if (singular) {
    offsets = at::where(s.eq(0), (position + 1) * largest * (eps / (2 * n)), offsets);
  }
  if (!read_any(offsets.ne(0)).value_or(true)) {
    return A;
  }
  return A + (d.left * offsets.unsqueeze(-2)).matmul(d.right);
}

} // namespace

Tensor with_distinct_singular_values(const Tensor& A) {
  if (!needs_distinct_values(A)) {
    return A;
  }
  const auto [U, S, Vh] = at::_linalg_svd(A.detach());
  return separate(A, {U.flip(-1), S.flip(-1), Vh.flip(-2)}, /*singular=*/true, "linalg.svdvals");
}

Tensor with_distinct_eigenvalues(const Tensor& A, std::string_view uplo) {
  if (!needs_distinct_values(A)) {
    return A;
  }
  const auto [L, V] = at::_linalg_eigh(A.detach(), uplo);
  return separate(A, {V, L, V.mH()}, /*singular=*/false, "linalg.eigvalsh");
}

} // namespace at::native
