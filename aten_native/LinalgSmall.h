#pragma once

#include <ATen/core/TensorBase.h>
#include <ATen/native/DispatchStub.h>

// NOTE [ Small matrices ]
// For a tiny matrix a LAPACK call costs more than its arithmetic. The _linalg_small_* operators
// instead run Gaussian elimination with partial pivoting on several matrices at once, one in each
// lane of a vector. They round differently from LAPACK, so only function transforms use them.
//
// Whether a nearly singular matrix meets an exact zero pivot, and so raises, depends on rounding.
// The kernel therefore only marks such a matrix as doubtful, along with one that is not finite, and
// the operator hands it to LAPACK. For these, results and `info` are those of eager.

namespace at::native {

constexpr int64_t kMaxSmallOrder = 16;

// A is [count, n, n] and B [count, n, k], with any strides. The kernel computes the results that
// are defined: the matrices are column-major, and `doubtful` is one bool per matrix.
struct SmallMatrixJob {
  TensorBase A, B;
  TensorBase doubtful;
  TensorBase LU, pivots, X, det, sign, logabsdet;
};

using small_matrix_fn = void (*)(const SmallMatrixJob&);
DECLARE_DISPATCH(small_matrix_fn, small_matrix_stub)

} // namespace at::native
