#include <ATen/native/LinalgCofactor.h>

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/NativeFunctions.h>
#include <ATen/native/LinearAlgebraUtils.h>
#include <c10/util/irange.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

// NOTE [ Derivatives of det ]
// _linalg_cofactor(A [*, n, n], directions [*, k, n, n]) is the k-th derivative of A's cofactor
// matrix along the k directions; with none, the cofactor matrix itself, which is det's gradient.
// Batch dimensions broadcast. Its own derivatives are the same operator with one direction more.
//
// det is a polynomial, so all of these exist everywhere. But the usual det(A) A^-T fails at a
// singular matrix and its derivatives cancel near one, while an SVD cannot be differentiated where
// singular values repeat. Being an operator of its own, this one can choose by the data between the
// two, and neither is ever differentiated.
//
// The cofactors themselves need the SVD only if a pivot is zero. Where det(A) and A^-1 come from
// the same LU factors, the error of a tiny pivot cancels in their product. Nor does it matter that
// det(A) is out of range, since its exponent is kept apart until the end.

namespace at::native {
namespace {

constexpr int64_t kMaxDirections = 8;

Tensor scalars(const Tensor& per_matrix) {
  return per_matrix.unsqueeze(-1).unsqueeze(-1);
}

// The type in which to compute. Other accelerators than CUDA's may have no double precision.
ScalarType widest_type(const Tensor& A) {
  return A.is_cpu() || A.is_cuda() ? promoteTypes(A.scalar_type(), kDouble) : A.scalar_type();
}

Tensor largest_entry(const Tensor& A) {
  return A.abs().amax({-2, -1});
}

// Differentiating A adj = det I along a set S of directions gives
//   adj_S = A^-1 (det_S I - sum over r in S of E_r adj_{S - r}),   det_S = tr(E_r adj_{S - r}).
Tensor from_inverse(const Tensor& inverse, const Tensor& det, TensorList directions) {
  std::vector<Tensor> adjugates{inverse * scalars(det)};
  for (const auto set : c10::irange<size_t>(1, size_t{1} << directions.size())) {
    Tensor sum, det_slope;
    for (const auto r : c10::irange(directions.size())) {
      if ((set >> r) & 1) {
        const Tensor product = directions[r].matmul(adjugates[set ^ (size_t{1} << r)]);
        sum = sum.defined() ? sum + product : product;
        det_slope = det_slope.defined() ? det_slope : product.diagonal(0, -2, -1).sum(-1);
      }
    }
    adjugates.push_back(inverse * scalars(det_slope) - inverse.matmul(sum));
  }
  return adjugates.back().mT();
}

// The largest k for which 2^k and 2^-k are both normal numbers of t's type.
int64_t exponent_limit(const Tensor& t) {
  return toRealValueType(t.scalar_type()) == kFloat ? 1 - std::numeric_limits<float>::min_exponent
                                                    : 1 - std::numeric_limits<double>::min_exponent;
}

// Three factors span the whole range, and none is zero or infinite.
void multiply_by_power_of_two(const Tensor& t, Tensor exponent) {
  const auto limit = exponent_limit(t);
  for ([[maybe_unused]] const auto i : c10::irange(3)) {
    const Tensor step = exponent.clamp(-limit, limit);
    t.mul_(step.exp2());
    exponent = exponent - step;
  }
}

// The determinant as m and k in m 2^k. Every running product is kept near 1. A zero pivot makes m
// NaN.
std::pair<Tensor, Tensor> split_det(const Tensor& LU, const Tensor& pivots) {
  const Tensor diagonal = LU.diagonal(0, -2, -1);
  const Tensor swapped = pivots.ne(at::arange(1, LU.size(-1) + 1, pivots.options()));
  const Tensor exponents = diagonal.abs().log2().cumsum(-1).round();
  const Tensor steps = exponents.diff(1, -1, at::zeros_like(exponents.narrow(-1, 0, 1)));
  const Tensor factors = at::where(swapped, diagonal.neg(), diagonal) * steps.neg().exp2();
  return {factors.cumprod(-1).select(-1, -1), exponents.select(-1, -1)};
}

// The result by way of the inverse, and for which of A's matrices it can be trusted. Rows are
// evened out by powers of two first; the scale of a column has no effect on LU factors.
std::pair<Tensor, Tensor> from_lu(const Tensor& A, std::vector<Tensor> directions) {
  const auto order = static_cast<int64_t>(directions.size());
  const auto limit = exponent_limit(A);
  const Tensor rows = A.abs().amax(-1, /*keepdim=*/true).log2().floor().clamp(-limit, limit);
  const auto [LU, pivots, info] = at::linalg_lu_factor_ex(A * rows.neg().exp2());
  const Tensor inverse =
      at::linalg_lu_solve(LU, pivots, at::eye(A.size(-1), A.options()).expand_as(A));
  const auto [mantissa, det_exponent] = split_det(LU, pivots);
  Tensor exponent = scalars(det_exponent) + rows.sum(-2, /*keepdim=*/true) - rows;
  for (auto& E : directions) {
    const Tensor typical = rows.mean(-2, /*keepdim=*/true).round();
    E = E * (typical - rows).exp2();
    exponent = exponent - typical;
  }
  const Tensor result = from_inverse(inverse, mantissa, directions);
  multiply_by_power_of_two(result, exponent);

  // Each direction multiplies the rounding errors by the condition number. They may take a quarter
  // of the digits.
  const double eps = toRealValueType(A.scalar_type()) == kFloat
      ? std::numeric_limits<float>::epsilon()
      : std::numeric_limits<double>::epsilon();
  const double worst = order == 0 ? std::ldexp(1.0, static_cast<int>(limit))
                                  : std::pow(eps, -0.25 / static_cast<double>(order));
  return {result, (largest_entry(inverse) * mantissa.abs()).lt(worst)};
}

// The rest of this namespace is also traced, and runs on tensor subclasses. So it writes nothing in
// place, reads no size, and makes each new tensor from an old one.

// For s [*, n], the product of all entries but those at `count` distinct indices: [*, n, ..., n],
// and zero where indices repeat. Summing logarithms keeps partial products in range.
Tensor products_without(const Tensor& s, const Tensor& log_factor, int64_t count) {
  Tensor is_zero = s.eq(0);
  Tensor logs = s.masked_fill(is_zero, 1).log();
  Tensor index = at::ones_like(s, kLong).cumsum(-1);
  Tensor log_product = logs.sum(-1) + log_factor;
  Tensor zeros_left = is_zero.sum(-1);
  Tensor repeated = at::zeros_like(zeros_left, kBool);
  std::vector<Tensor> earlier;
  for ([[maybe_unused]] const auto r : c10::irange(count)) {
    log_product = log_product.unsqueeze(-1) - logs;
    zeros_left = zeros_left.unsqueeze(-1) - is_zero.to(kLong);
    repeated = repeated.unsqueeze(-1);
    for (auto& other : earlier) {
      other = other.unsqueeze(-1);
      repeated = repeated.logical_or(other.eq(index));
    }
    earlier.push_back(index);
    for (Tensor* along_the_last : {&is_zero, &logs, &index}) {
      *along_the_last = along_the_last->unsqueeze(-2);
    }
  }
  return log_product.exp().masked_fill(repeated.logical_or(zeros_left.gt(0)), 0);
}

// At diag(s), the derivative of det along F_0, ..., F_k is the sum, over distinct rows i_r and
// permutations p, of sign(p) prod_r F_r[i_r, i_p(r)] times the entries of s in all other rows.
// Nothing is divided. The result is its gradient in F_0, times exp(log_factor).
Tensor
at_diagonal(const Tensor& s, const Tensor& log_factor, TensorList directions, ScalarType dtype) {
  const auto count = static_cast<int64_t>(directions.size()) + 1;
  std::vector<Tensor> operands{products_without(s, log_factor, count).to(dtype)};
  operands.insert(operands.end(), directions.begin(), directions.end());
  std::string rows(count, 'a');
  std::iota(rows.begin(), rows.end(), 'a');
  std::string columns = rows;
  Tensor result;
  do {
    std::string equation = "..." + rows;
    int64_t sign = 1;
    for (const auto r : c10::irange(int64_t{1}, count)) {
      equation += c10::str(",...", rows[r], columns[r]);
      for (const auto q : c10::irange(r)) {
        sign = columns[q] > columns[r] ? -sign : sign;
      }
    }
    const Tensor term = columns[0] == 'a' ? at::einsum(equation + "->...a", operands).diag_embed()
                                          : at::einsum(equation + "->...a" + columns[0], operands);
    // The first permutation is the identity, whose sign is positive.
    result = result.defined() ? result.add(term, sign) : term;
  } while (std::next_permutation(columns.begin(), columns.end()));
  return result;
}

// With A = R U diag(s) Vh C, det(A + E) is a constant times det(diag(s) + F),
// where F = U^H R^-1 E C^-1 Vh^H. The diagonal R and C even out the rows and columns, because an
// SVD is accurate only relative to the largest entry.
Tensor from_svd(const Tensor& matrices, std::vector<Tensor> directions) {
  const Tensor finite = scalars(largest_entry(matrices).isfinite());
  Tensor A = at::where(finite, matrices, 0);
  const auto even_out = [&](int64_t dim) {
    const Tensor largest = A.abs().amax(dim, /*keepdim=*/true);
    const Tensor scale = largest.masked_fill(largest.eq(0), 1).log2().floor().exp2();
    A = A / scale;
    return scale;
  };
  const Tensor R = even_out(-1);
  const Tensor C = even_out(-2);
  const auto [U, s, Vh] = at::linalg_svd(A);
  for (auto& E : directions) {
    E = U.mH().matmul(E / R / C).matmul(Vh.mH());
  }
  const Tensor log_scale = R.log().sum({-2, -1}) + C.log().sum({-2, -1});
  // Part of the scale is held back, so that the product is in range wherever the cofactors are.
  const Tensor R_mean = R.log().mean({-2, -1}, /*keepdim=*/true).exp();
  const Tensor G =
      at_diagonal(s, log_scale - R_mean.log().sum({-2, -1}), directions, A.scalar_type());
  const Tensor phase = at::linalg_det(U).mul(at::linalg_det(Vh)).sgn();
  const Tensor result = U.conj().matmul(G).matmul(Vh.conj()) * scalars(phase) * (R_mean / R) / C;
  return at::where(finite, result, NAN);
}

} // namespace

Tensor cofactor_by_svd(const Tensor& A, const Tensor& directions) {
  const auto order = directions.sym_size(-3).guard_int(__FILE__, __LINE__);
  const auto sizes = _linalg_cofactor_meta(A, directions).sym_sizes().vec();
  if (A.sym_size(-1) <= order) {
    return A.new_zeros_symint(sizes);
  }
  const NoTF32Guard disable_tf32;
  const auto wide = widest_type(A);
  const auto each = order > 0 ? directions.to(wide).unbind(-3) : std::vector<Tensor>();
  return from_svd(A.to(wide), each).to(A.scalar_type()).expand_symint(sizes).contiguous();
}

Tensor _linalg_cofactor_meta(const Tensor& A, const Tensor& directions) {
  TORCH_CHECK(
      A.layout() == kStrided && directions.layout() == kStrided,
      "_linalg_cofactor: expected strided tensors");
  squareCheckInputs(A, "_linalg_cofactor");
  checkFloatingOrComplex(A, "_linalg_cofactor", /*allow_low_precision_dtypes=*/false);
  const auto n = A.sym_size(-1);
  TORCH_CHECK(
      directions.dim() >= 3 && directions.sym_size(-2) == n && directions.sym_size(-1) == n &&
          directions.dtype() == A.dtype() && directions.device() == A.device(),
      "_linalg_cofactor: expected directions of shape [*, k, ", n, ", ", n,
      "] with A's dtype and device, but got ", directions.sym_sizes());
  TORCH_CHECK(
      directions.sym_size(-3) <= kMaxDirections, "linalg.det: derivatives beyond order ",
      kMaxDirections + 1, " are not supported");
  auto sizes = infer_size_symdimvector(
      A.sym_sizes().slice(0, A.dim() - 2), directions.sym_sizes().slice(0, directions.dim() - 3));
  sizes.append({n, n});
  return at::empty_symint(sizes, A.options());
}

Tensor _linalg_cofactor(const Tensor& matrices, const Tensor& stacked_directions) {
  Tensor result = _linalg_cofactor_meta(matrices, stacked_directions);
  const auto order = stacked_directions.size(-3);
  // Cofactors are polynomials of degree n - 1.
  if (result.numel() == 0 || order >= matrices.size(-1)) {
    return result.zero_();
  }
  if (matrices.size(-1) == 1) {
    return result.fill_(1);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const NoTF32Guard disable_tf32;
  // Double precision is much cheaper than the SVDs that it spares. Cofactors seldom need either, so
  // they are first tried as they are.
  const auto wide = widest_type(matrices);
  const auto dtype = order == 0 ? matrices.scalar_type() : wide;
  const Tensor A = matrices.to(dtype);
  const auto directions = stacked_directions.to(dtype).unbind(-3);
  const auto [quick, regular] = from_lu(A, directions);
  result.copy_(quick);
  if (regular.all().item<bool>()) {
    return result;
  }
  const auto n = A.size(-1);
  const auto batch = result.sizes().slice(0, result.dim() - 2);
  const Tensor which = regular.expand(batch).flatten().logical_not().nonzero().squeeze(1);
  const auto pick = [&](const Tensor& t) {
    return t.expand_as(result).reshape({-1, n, n}).index_select(0, which).to(wide);
  };
  const Tensor careful = dtype == wide
      ? from_svd(pick(A), c10::fmap(directions, pick))
      : native::_linalg_cofactor(pick(A), at::empty({0, n, n}, A.options().dtype(wide)));
  result.view({-1, n, n}).index_copy_(0, which, careful.to(result.scalar_type()));
  return result;
}

} // namespace at::native
