#include <torch/csrc/autograd/FunctionsLinalgDet.h>

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/irange.h>

namespace torch::autograd::generated::details {

using at::Tensor;

namespace {

// Whether det(A) A^-1 will do for the cofactors. Its value needs only a determinant that is in
// range and not zero, but its derivatives cancel, the worse the more the pivots differ in size.
bool inverse_will_do(const SavedLU& saved, const Tensor& det, bool differentiated) {
  if (saved.is_transformed() || at::isTensorSubclassLike(saved.A) || det.numel() == 0 ||
      saved.A.numel() == 0) {
    return false;
  }
  const at::NoGradGuard no_grad;
  const auto [smallest, largest] = at::aminmax(det.detach().abs());
  const bool single = smallest.scalar_type() == at::kFloat;
  const double tiny =
      single ? std::numeric_limits<float>::min() : std::numeric_limits<double>::min();
  if (!(smallest.item<double>() >= tiny && std::isfinite(largest.item<double>()))) {
    return false;
  }
  if (!differentiated) {
    return true;
  }
  const Tensor pivot = saved.LU.diagonal(0, -2, -1).abs().amin(-1);
  const Tensor scale = saved.A.detach().abs().amax({-2, -1});
  return pivot.ge(scale * (single ? 1e-2 : 1e-3)).all().item<bool>();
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
  c10::SymDimVector sizes;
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
  if (inverse_will_do(saved, det, !saved.serves_forward())) {
    return saved.solve_forward(dA).diagonal(0, -2, -1).sum(-1) * det;
  }
  return cofactor_matrix(saved.A).mul(dA).sum({-2, -1});
}

Tensor det_vjp(const SavedLU& saved, const Tensor& grad, const Tensor& det) {
  if (!grad.defined()) {
    return {};
  }
  const at::NoTF32Guard disable_tf32;
  if (inverse_will_do(saved, det, !saved.serves_backward())) {
    return saved.solve_backward(scaled_identity(grad * det.conj(), saved.A));
  }
  return cofactor_matrix(saved.A).conj().mul(grad.unsqueeze(-1).unsqueeze(-1));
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
