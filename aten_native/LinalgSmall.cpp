#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/native/LinalgSmall.h>

#include <ATen/core/Tensor.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#include <ATen/NativeFunctions.h>
#else
#include <ATen/ops/_linalg_small_det_native.h>
#include <ATen/ops/_linalg_small_lu_native.h>
#include <ATen/ops/_linalg_small_slogdet_native.h>
#include <ATen/ops/_linalg_small_solve_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_det.h>
#include <ATen/ops/linalg_lu_factor_ex.h>
#include <ATen/ops/linalg_slogdet.h>
#include <ATen/ops/linalg_solve_ex.h>
#endif

#include <algorithm>

// See NOTE [ Small matrices ]

namespace at::native {

DEFINE_DISPATCH(small_matrix_stub);

namespace {

// With fewer matrices most lanes would idle.
constexpr int64_t kMinCount = 4;

void check_matrices(const char* op, const Tensor& A) {
  TORCH_CHECK(A.dim() >= 2, op, ": A must have at least 2 dimensions");
  TORCH_CHECK(
      A.sym_size(-2) == A.sym_size(-1) && A.sym_size(-1) >= 1 && A.sym_size(-1) <= kMaxSmallOrder,
      op, ": expected square matrices of order 1 to ", kMaxSmallOrder, ", but got ", A.sym_sizes());
  TORCH_CHECK(
      A.scalar_type() == kFloat || A.scalar_type() == kDouble, op,
      ": expected float32 or float64, but got ", A.scalar_type());
}

// A result with A's batch dimensions and `core` after them; column-major if that is a matrix.
Tensor result_for(const Tensor& A, c10::SymIntArrayRef core, ScalarType dtype) {
  auto sizes = A.sym_sizes().slice(0, A.dim() - 2).vec();
  sizes.insert(sizes.end(), core.rbegin(), core.rend());
  const Tensor t = at::empty_symint(sizes, A.options().dtype(dtype));
  return core.size() == 2 ? t.mT() : t;
}

class Batch {
 public:
  explicit Batch(const Tensor& A)
      : rank_(A.dim() - 2),
        count_(c10::multiply_integers(A.sizes().slice(0, rank_))),
        A_(flat(A)),
        doubtful_(at::empty({count_}, A.options().dtype(kBool))) {
    job.A = A_;
    job.doubtful = doubtful_;
  }

  // With one batch dimension. A view, for the results.
  Tensor flat(const Tensor& t) const {
    DimVector sizes{count_};
    sizes.append(t.sizes().begin() + rank_, t.sizes().end());
    return t.reshape(sizes);
  }

  // Runs the kernel. `lapack` maps a selection among the flat arguments to the same results.
  template <typename F>
  void run(std::initializer_list<Tensor> results, const F& lapack) {
    if (count_ >= kMinCount) {
      small_matrix_stub(kCPU, job);
    } else {
      doubtful_.fill_(true);
    }
    const bool* flags = doubtful_.const_data_ptr<bool>();
    if (std::find(flags, flags + count_, true) == flags + count_) {
      return;
    }
    const Tensor which = doubtful_.nonzero().squeeze(1);
    // Eager factors the transpose of a row-major matrix, so each matrix keeps its kind of layout.
    const Tensor A = A_.select(0, 0).is_contiguous() ? A_.index_select(0, which)
                                                     : A_.mT().index_select(0, which).mT();
    auto result = results.begin();
    std::apply(
        [&](const auto&... values) { (flat(*result++).index_copy_(0, which, values), ...); },
        lapack(A, which));
  }

  SmallMatrixJob job;

 private:
  int64_t rank_;
  int64_t count_;
  Tensor A_;
  Tensor doubtful_;
};

} // namespace

std::tuple<Tensor, Tensor, Tensor> _linalg_small_lu_meta(const Tensor& A) {
  check_matrices("_linalg_small_lu", A);
  const auto n = A.sym_size(-1);
  return {
      result_for(A, {n, n}, A.scalar_type()), result_for(A, {n}, kInt), result_for(A, {}, kInt)};
}

std::tuple<Tensor, Tensor> _linalg_small_solve_meta(const Tensor& A, const Tensor& B) {
  check_matrices("_linalg_small_solve", A);
  TORCH_CHECK(
      B.dim() == A.dim() &&
          B.sym_sizes().slice(0, B.dim() - 1) == A.sym_sizes().slice(0, A.dim() - 1) &&
          B.dtype() == A.dtype() && B.device() == A.device(),
      "_linalg_small_solve: expected B to have A's batch shape, rows, dtype and device, but got ",
      B.sym_sizes(), " for ", A.sym_sizes());
  return {
      result_for(A, B.sym_sizes().slice(B.dim() - 2), A.scalar_type()), result_for(A, {}, kInt)};
}

Tensor _linalg_small_det_meta(const Tensor& A) {
  check_matrices("_linalg_small_det", A);
  return result_for(A, {}, A.scalar_type());
}

std::tuple<Tensor, Tensor> _linalg_small_slogdet_meta(const Tensor& A) {
  check_matrices("_linalg_small_slogdet", A);
  return {result_for(A, {}, A.scalar_type()), result_for(A, {}, A.scalar_type())};
}

std::tuple<Tensor, Tensor, Tensor> _linalg_small_lu(const Tensor& A) {
  auto results = _linalg_small_lu_meta(A);
  const auto& [LU, pivots, info] = results;
  Batch batch(A);
  batch.job.LU = batch.flat(LU);
  batch.job.pivots = batch.flat(pivots);
  batch.run({LU, pivots, info.zero_()}, [](const Tensor& some, const Tensor& /*which*/) {
    return at::linalg_lu_factor_ex(some);
  });
  return results;
}

std::tuple<Tensor, Tensor> _linalg_small_solve(const Tensor& A, const Tensor& B) {
  auto results = _linalg_small_solve_meta(A, B);
  const auto& [X, info] = results;
  Batch batch(A);
  const Tensor flat_B = batch.flat(B);
  batch.job.B = flat_B;
  batch.job.X = batch.flat(X);
  batch.run({X, info.zero_()}, [&](const Tensor& some, const Tensor& which) {
    return at::linalg_solve_ex(some, flat_B.index_select(0, which));
  });
  return results;
}

Tensor _linalg_small_det(const Tensor& A) {
  Tensor det = _linalg_small_det_meta(A);
  Batch batch(A);
  batch.job.det = det;
  batch.run({det}, [](const Tensor& some, const Tensor& /*which*/) {
    return std::make_tuple(at::linalg_det(some));
  });
  return det;
}

std::tuple<Tensor, Tensor> _linalg_small_slogdet(const Tensor& A) {
  auto results = _linalg_small_slogdet_meta(A);
  const auto& [sign, logabsdet] = results;
  Batch batch(A);
  batch.job.sign = sign;
  batch.job.logabsdet = logabsdet;
  batch.run({sign, logabsdet}, [](const Tensor& some, const Tensor& /*which*/) {
    return at::linalg_slogdet(some);
  });
  return results;
}

} // namespace at::native
