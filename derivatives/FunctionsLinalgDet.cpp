#include <torch/csrc/autograd/FunctionsLinalgDet.h>

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/util/irange.h>

#include <cfloat>

namespace torch::autograd::generated::details {

using at::Tensor;

namespace {

// The cofactors as det(A) A^-1 plus `others`. A term is undefined if no matrix takes its route, and
// otherwise zero for the matrices that take the other.
struct Cofactors {
  SavedLU saved;
  Tensor det;
  Tensor others;
  // If defined, the matrices where `split` is true have the determinant det * rest, and `saved`
  // holds the factors of A after `reordered`.
  Tensor split = {}, rest = {}, order = {};
};

Tensor for_each_matrix(const Tensor& factor) {
  return factor.unsqueeze(-1).unsqueeze(-1);
}

// Reorders the lines of `t` that are columns in the matrix which `saved` has factored.
Tensor reordered(const Tensor& t, const Tensor& order, const SavedLU& saved) {
  const Tensor index = order.unsqueeze(saved.transposed ? -1 : -2);
  return t.gather(saved.transposed ? -2 : -1, index.expand_symint(t.sym_sizes()));
}

// cuBLAS stops at a zero pivot, and leaves the columns after it unfactored. So a singular matrix is
// factored again, with the column of that pivot exchanged for the last. If another pivot than the
// last is then zero, two columns depend on the others, and all cofactors are zero.
// Returns the order of the columns, and what to multiply the cofactors by: 1, -1 or 0.
std::pair<Tensor, Tensor> complete_factors(SavedLU& saved) {
  const Tensor places = at::ones_like(saved.pivots).cumsum(-1) - 1, last = places.slice(-1, -1);
  const auto first_zero = [&](const Tensor& LU) {
    return at::where(LU.diagonal(0, -2, -1).eq(0), places, last).amin(-1, /*keepdim=*/true);
  };
  const Tensor column = first_zero(saved.LU), is_exchanged = column.ne(last);
  const Tensor order =
      at::where(places.eq(column), last, at::where(places.eq(last), column, places));
  const Tensor A = reordered(saved.A, order, saved);
  const auto [LU, pivots, info] = at::linalg_lu_factor_ex(saved.transposed ? A.mT() : A);
  const Tensor vanishes = is_exchanged & first_zero(LU).ne(last);
  const Tensor identity = places.unsqueeze(-1).eq(places.unsqueeze(-2));
  const Tensor finished = at::where(vanishes.unsqueeze(-1), identity, LU);
  saved.LU = at::where(is_exchanged.unsqueeze(-1), finished, saved.LU);
  saved.pivots = at::where(is_exchanged, pivots, saved.pivots);
  return {order, at::where(vanishes, 0, at::where(is_exchanged, -1, 1)).squeeze(-1)};
}

// For a device, where choosing a route by the values would stall the stream. Cofactors are
// polynomials, so a zero pivot may be moved by a rounding error. The smallest pivot then stays with
// A^-1, and cancels there.
Cofactors without_reading_values(SavedLU saved, const Tensor& det, double tiny, double epsilon) {
  const auto [order, factor] = complete_factors(saved);
  const Tensor pivots = saved.LU.diagonal(0, -2, -1), zero = pivots.eq(0);
  const Tensor largest = saved.A.abs().amax({-2, -1}).unsqueeze(-1);
  const Tensor nudge = at::where(zero, largest, pivots.abs()).amin(-1, true) * epsilon;
  const Tensor moved = at::where(zero, nudge.clamp_min(tiny / epsilon), pivots);
  const Tensor smallest = moved.abs().argmin(-1, /*keepdim=*/true);
  const Tensor unswapped = at::ones_like(saved.pivots).cumsum(-1);
  const Tensor signs = at::where(saved.pivots.eq(unswapped), 1, -1);
  const Tensor rest = moved.scatter(-1, smallest, 1).mul(signs).prod(-1) * factor;
  const Tensor size = det.abs(), split = (size.ge(tiny) & size.isfinite()).logical_not();
  saved.LU = saved.LU.diagonal_scatter(moved, 0, -2, -1);
  const Tensor kept = at::where(split, moved.gather(-1, smallest).squeeze(-1), det);
  return {saved, kept, {}, split, rest, order};
}

// The value of det(A) A^-1 needs only a determinant that is in range and not zero, but its
// derivatives cancel, the worse the more the pivots differ in size.
Cofactors cofactors_of(const SavedLU& saved, const Tensor& det, bool differentiated) {
  const Tensor& A = saved.A;
  const auto without_inverse = [&] { return Cofactors{saved, {}, cofactor_matrix(A)}; };
  if (A.sym_size(-1) == 0 ||
      (!at::isTensorSubclassLike(A) && (A.numel() == 0 || (A.size(-1) == 1 && !differentiated)))) {
    // The determinant is one, or the only element, whatever that is.
    return {saved, {}, at::ones_like(A)};
  }
  const bool single = c10::toRealValueType(A.scalar_type()) == at::kFloat;
  const double tiny = single ? FLT_MIN : DBL_MIN;
  // A dispatch mode may be recording the operators, to run them on other values.
  const bool watched = at::isTensorSubclassLike(A) && !A.key_set().has(c10::DispatchKey::Python);
  if (!differentiated && (!A.is_cpu() || watched)) {
    return without_reading_values(saved, det, tiny, single ? FLT_EPSILON : DBL_EPSILON);
  }
  if (saved.is_transformed() || at::isTensorSubclassLike(A)) {
    return without_inverse();
  }
  const Tensor size = det.detach().abs();
  const auto [smallest, largest] = at::aminmax(size);
  if (smallest.item<double>() >= tiny && std::isfinite(largest.item<double>())) {
    if (differentiated) {
      const Tensor pivot = saved.LU.diagonal(0, -2, -1).abs().amin(-1);
      const Tensor scale = A.detach().abs().amax({-2, -1});
      if (!pivot.ge(scale * (single ? 1e-2 : 1e-3)).all().item<bool>()) {
        return without_inverse();
      }
    }
    return {saved, det, {}};
  }
  const Tensor outside = size.ge(tiny).logical_and(size.isfinite()).logical_not();
  if (differentiated || outside.all().item<bool>()) {
    return without_inverse();
  }
  Cofactors mixed{saved, det.masked_fill(outside, 0), at::zeros_like(A)};
  mixed.saved.LU = saved.LU.clone().index_put_({outside}, at::eye(A.size(-1), A.options()));
  mixed.others.index_put_({outside}, cofactor_matrix(A.index({outside})));
  return mixed;
}

Tensor sum_of(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() ? a + b : a.defined() ? a : b;
}

// The directions with `extra` in place of the one at r, or after the last.
Tensor with_direction(const Tensor& directions, const Tensor& extra, int64_t r) {
  auto all = directions.unbind(-3);
  if (r < static_cast<int64_t>(all.size())) {
    all[r] = extra;
  } else {
    all.push_back(extra);
  }
  // The older vmap, on which is_grads_batched runs, has no broadcast_tensors.
  c10::SymDimVector sizes(directions.sym_sizes());
  sizes.erase(sizes.end() - 3);
  for (const Tensor& t : all) {
    sizes = at::infer_size_symdimvector(sizes, t.sym_sizes());
  }
  for (Tensor& t : all) {
    t = t.expand_symint(sizes);
  }
  return at::stack(all, -3);
}

} // namespace

Tensor cofactor_matrix(const Tensor& A) {
  return at::_linalg_cofactor(
      A, at::zeros_symint({0, A.sym_size(-2), A.sym_size(-1)}, A.options()));
}

Tensor det_jvp(const SavedLU& saved, const Tensor& dA, const Tensor& det) {
  const Cofactors c = cofactors_of(saved, det, !saved.serves_forward());
  if (c.split.defined()) {
    const Tensor scaled = dA * for_each_matrix(at::where(c.split, c.det, 1));
    const Tensor solved = c.saved.solve_forward(reordered(scaled, c.order, saved));
    return solved.diagonal(0, -2, -1).sum(-1) * at::where(c.split, c.rest, c.det);
  }
  return sum_of(
      c.det.defined() ? c.saved.solve_forward(dA).diagonal(0, -2, -1).sum(-1) * c.det : Tensor(),
      c.others.defined() ? c.others.mul(dA).sum({-2, -1}) : Tensor());
}

Tensor det_vjp(const SavedLU& saved, const Tensor& grad, const Tensor& det) {
  if (!grad.defined()) {
    return {};
  }
  const at::NoTF32Guard disable_tf32;
  const Cofactors c = cofactors_of(saved, det, !saved.serves_backward());
  const Tensor solved = c.det.defined()
      ? c.saved.solve_backward(scaled_identity(grad * c.det.conj(), saved.A))
      : Tensor();
  if (c.split.defined()) {
    return reordered(solved, c.order, saved) *
        for_each_matrix(at::where(c.split, c.rest, 1).conj());
  }
  return sum_of(solved, c.others.defined() ? c.others.conj() * for_each_matrix(grad) : Tensor());
}

// The operator is linear in each direction, and moving A adds one.
Tensor cofactor_jvp(
    const Tensor& A,
    const Tensor& directions,
    const Tensor& dA,
    const Tensor& ddirections) {
  const auto count = directions.sym_size(-3).guard_int(__FILE__, __LINE__);
  Tensor result = at::_linalg_cofactor(A, with_direction(directions, dA, count));
  for (const auto r : c10::irange(count)) {
    result =
        result + at::_linalg_cofactor(A, with_direction(directions, ddirections.select(-3, r), r));
  }
  return result;
}

// Derivatives are symmetric in their directions, so the cotangent can take the place of any.
std::tuple<Tensor, Tensor> cofactor_vjp(
    const Tensor& grad,
    const Tensor& A,
    const Tensor& directions,
    std::array<bool, 2> wanted) {
  if (!grad.defined()) {
    return {};
  }
  const auto count = directions.sym_size(-3).guard_int(__FILE__, __LINE__);
  const auto in_place_of = [&](int64_t r) {
    return at::_linalg_cofactor(A.conj(), with_direction(directions.conj(), grad, r));
  };
  std::vector<Tensor> grad_directions;
  for (const auto r : c10::irange(wanted[1] ? count : 0)) {
    grad_directions.push_back(in_place_of(r));
  }
  return {
      wanted[0] ? in_place_of(count) : Tensor(),
      grad_directions.empty() ? Tensor() : at::stack(grad_directions, -3)};
}

} // namespace torch::autograd::generated::details
