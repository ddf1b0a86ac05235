#define TORCH_ASSERT_NO_OPERATORS
#include <ATen/native/LinalgSmall.h>

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <limits>

// See NOTE [ Small matrices ]. Lanes never meet, so no matrix can affect another's result.

// GCC does not unroll at -O2, and ignores the request where the bound is a function call.
#ifdef __GNUC__
#define UNROLLED _Pragma("GCC unroll 8")
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define UNROLLED
#define PREFETCH(address)
#endif

namespace at::native {
namespace {

// The fewest matrix entries that are worth a thread.
constexpr int64_t kGrain = 8192;

// A stack of matrices with any strides; all null if the tensor is undefined.
template <typename T>
struct Stack {
  T* data = nullptr;
  int64_t count = 0, stride = 0, row_stride = 0, column_stride = 0, columns = 0;

  explicit Stack(const TensorBase& t) {
    if (t.defined()) {
      data = const_cast<T*>(t.const_data_ptr<std::remove_const_t<T>>());
      count = t.size(0);
      stride = t.stride(0);
      row_stride = t.stride(1);
      column_stride = t.stride(2);
      columns = t.size(2);
    }
  }
};

template <typename T>
T* data_or_null(const TensorBase& t) {
  return t.defined() ? t.mutable_data_ptr<T>() : nullptr;
}

// As many matrices as a vector has lanes, with one vector for each entry. kOrder is their order, so
// that the compiler can unroll the short loops, or 0 for any order.
template <typename T, int kOrder>
class Tile {
  using Vec = vec::Vectorized<T>;
  static constexpr int kMax = kOrder > 0 ? kOrder : kMaxSmallOrder;

 public:
  static constexpr int kLanes = Vec::size();

  explicit Tile(int64_t size) : order_(static_cast<int>(size)) {}

  // Takes `count` matrices from `first` on. Spare lanes repeat the last one.
  void load(const Stack<const T>& A, int64_t first, int count) {
    const int n = order();
    first_ = first;
    count_ = count;
    for (int lane = 0; lane < kLanes; ++lane) {
      const T* matrix = A.data + index(lane) * A.stride;
      const T* next = A.data + std::min(first + kLanes + lane, A.count - 1) * A.stride;
      for (int i = 0; i < n; ++i) {
        PREFETCH(next + i * std::max(A.row_stride, A.column_stride));
        UNROLLED
        for (int j = 0; j < n; ++j) {
          a_[i * n + j][lane] = matrix[i * A.row_stride + j * A.column_stride];
        }
      }
    }
  }

  // Without `keep_lower`, only U and the pivots are right afterwards.
  void factor(bool keep_lower, bool* doubtful) {
    const int n = order();
    Vec largest(T(0));
    // Stays 0 unless an entry is NaN or infinite.
    Vec probe(T(0));
    UNROLLED
    for (int e = 0; e < n * n; ++e) {
      const Vec x = Vec::loadu(a_[e]);
      largest = vec::clamp_min(x.abs(), largest);
      probe = probe + x * Vec(T(0));
    }
    // Above this a pivot is not rounding noise, and has a reciprocal.
    const Vec threshold = vec::clamp_min(
        largest * Vec(T(16 * n) * std::numeric_limits<T>::epsilon()),
        Vec(std::numeric_limits<T>::min()));
    Vec sound = probe == Vec(T(0));

    UNROLLED
    for (int k = 0; k < n; ++k) {
      Vec best = at(k, k).abs();
      Vec row(static_cast<T>(k));
      for (int i = k + 1; i < n; ++i) {
        const Vec size = at(i, k).abs();
        const Vec better = size > best;
        best = Vec::blendv(best, size, better);
        row = Vec::blendv(row, Vec(static_cast<T>(i)), better);
      }
      row.store(pivot_row_[k]);
      sound = sound & (best > threshold) & (best < Vec(1 / std::numeric_limits<T>::min()));
      swap_rows(k, row, keep_lower ? 0 : k);

      const Vec reciprocal = Vec(T(1)) / at(k, k);
      reciprocal.store(reciprocal_[k]);
      for (int i = k + 1; i < n; ++i) {
        const Vec multiplier = at(i, k) * reciprocal;
        multiplier.store(a_[i * n + k]);
        const Vec negated = multiplier.neg();
        UNROLLED
        for (int j = k + 1; j < n; ++j) {
          vec::fmadd(negated, at(k, j), at(i, j)).store(a_[i * n + j]);
        }
      }
    }
    T flags[kLanes];
    Vec::blendv(Vec(T(1)), Vec(T(0)), sound).store(flags);
    for (int lane = 0; lane < count_; ++lane) {
      doubtful[first_ + lane] = flags[lane] != 0;
    }
  }

  void store_factors(const Stack<T>& LU, int* pivots) const {
    const int n = order();
    for (int lane = 0; lane < count_; ++lane) {
      T* matrix = LU.data + index(lane) * LU.stride;
      for (int j = 0; j < n; ++j) {
        pivots[index(lane) * n + j] = static_cast<int>(pivot_row_[j][lane]) + 1;
        for (int i = 0; i < n; ++i) {
          matrix[i * LU.row_stride + j * LU.column_stride] = a_[i * n + j][lane];
        }
      }
    }
  }

  void solve(const Stack<const T>& B, const Stack<T>& X) const {
    const int n = order();
    // The row swaps cost nothing if B is read in their order.
    const T* rows[kLanes][kMax];
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < n; ++i) {
        rows[lane][i] = B.data + index(lane) * B.stride + i * B.row_stride;
      }
      for (int k = 0; k < n; ++k) {
        std::swap(rows[lane][k], rows[lane][static_cast<int>(pivot_row_[k][lane])]);
      }
    }
    // Several columns at a time: each is a long chain of dependent operations.
    constexpr int kColumns = 8;
    alignas(64) T x[kColumns][kMax][kLanes];
    for (int64_t start = 0; start < B.columns; start += kColumns) {
      const int columns = static_cast<int>(std::min<int64_t>(kColumns, B.columns - start));
      for (int c = 0; c < columns; ++c) {
        for (int lane = 0; lane < kLanes; ++lane) {
          UNROLLED
          for (int i = 0; i < n; ++i) {
            x[c][i][lane] = rows[lane][i][(start + c) * B.column_stride];
          }
        }
      }
      for (int c = 0; c < columns; ++c) {
        substitute(x[c]);
      }
      for (int lane = 0; lane < count_; ++lane) {
        for (int c = 0; c < columns; ++c) {
          T* column = X.data + index(lane) * X.stride + (start + c) * X.column_stride;
          UNROLLED
          for (int i = 0; i < n; ++i) {
            column[i * X.row_stride] = x[c][i][lane];
          }
        }
      }
    }
  }

  void store_det(T* det) const {
    const int n = order();
    Vec product(T(1));
    for (int k = 0; k < n; ++k) {
      product = product * signed_pivot(k);
    }
    put(product, det);
  }

  void store_slogdet(T* sign, T* logabsdet) const {
    const int n = order();
    const Vec one(T(1));
    Vec product = one;
    Vec lowest = one;
    for (int k = 0; k < n; ++k) {
      product = product * signed_pivot(k);
      lowest = vec::clamp_max(product.abs(), lowest);
    }
    // A zero or an infinity keeps its sign.
    put(one | (product & Vec(T(-0.0))), sign);

    // One logarithm will do, unless the product left the normal range on the way.
    Vec result = product.abs().log();
    const Vec in_range = (lowest >= Vec(std::numeric_limits<T>::min())) &
        (product.abs() <= Vec(std::numeric_limits<T>::max()));
    if (Vec::blendv(Vec(T(0)), one, in_range).zero_mask() != 0) {
      Vec sum(T(0));
      for (int k = 0; k < n; ++k) {
        sum = sum + at(k, k).abs().log();
      }
      result = Vec::blendv(sum, result, in_range);
    }
    put(result, logabsdet);
  }

 private:
  int order() const {
    return kOrder > 0 ? kOrder : order_;
  }
  int64_t index(int lane) const {
    return first_ + std::min(lane, count_ - 1);
  }
  Vec at(int i, int j) const {
    return Vec::loadu(a_[i * order() + j]);
  }
  void put(const Vec& values, T* out) const {
    count_ == kLanes ? values.store(out + first_) : values.store(out + first_, count_);
  }

  // U's diagonal entry, negated if its step swapped rows.
  Vec signed_pivot(int k) const {
    return Vec::blendv(
        at(k, k).neg(), at(k, k), Vec::loadu(pivot_row_[k]) == Vec(static_cast<T>(k)));
  }

  // Each lane swaps row k with a row of its own choice.
  C10_ALWAYS_INLINE void swap_rows(int k, const Vec& row, int first_column) {
    const int n = order();
    Vec chosen[kMax];
    for (int i = k + 1; i < n; ++i) {
      chosen[i] = row == Vec(static_cast<T>(i));
    }
    for (int j = first_column; j < n; ++j) {
      const Vec old = at(k, j);
      Vec top = old;
      UNROLLED
      for (int i = k + 1; i < n; ++i) {
        const Vec x = at(i, j);
        top = Vec::blendv(top, x, chosen[i]);
        Vec::blendv(x, old, chosen[i]).store(a_[i * n + j]);
      }
      top.store(a_[k * n + j]);
    }
  }

  void substitute(T (&x)[kMax][kLanes]) const {
    const int n = order();
    UNROLLED
    for (int i = 1; i < n; ++i) {
      Vec sum(T(0));
      UNROLLED
      for (int j = 0; j < i; ++j) {
        sum = vec::fmadd(at(i, j), Vec::loadu(x[j]), sum);
      }
      (Vec::loadu(x[i]) - sum).store(x[i]);
    }
    UNROLLED
    for (int i = n - 1; i >= 0; --i) {
      Vec sum(T(0));
      UNROLLED
      for (int j = n - 1; j > i; --j) {
        sum = vec::fmadd(at(i, j), Vec::loadu(x[j]), sum);
      }
      ((Vec::loadu(x[i]) - sum) * Vec::loadu(reciprocal_[i])).store(x[i]);
    }
  }

  alignas(64) T a_[kMax * kMax][kLanes];
  alignas(64) T pivot_row_[kMax][kLanes];
  alignas(64) T reciprocal_[kMax][kLanes];
  int64_t first_ = 0;
  int count_ = 0;
  int order_;
};

template <typename T, int kOrder>
void run(const SmallMatrixJob& job) {
  const int64_t order = job.A.size(1);
  if constexpr (kOrder > 0) {
    if (order != kOrder) {
      return run<T, kOrder - 1>(job);
    }
  }
  const Stack<const T> A(job.A), B(job.B);
  const Stack<T> LU(job.LU), X(job.X);
  bool* doubtful = job.doubtful.mutable_data_ptr<bool>();
  int* pivots = data_or_null<int>(job.pivots);
  T* det = data_or_null<T>(job.det);
  T* sign = data_or_null<T>(job.sign);
  T* logabsdet = data_or_null<T>(job.logabsdet);
  parallel_for(
      0, job.A.size(0), divup(kGrain, order * (order + B.columns)),
      [&](int64_t begin, int64_t end) {
        Tile<T, kOrder> tile(order);
        for (int64_t first = begin; first < end; first += tile.kLanes) {
          tile.load(A, first, static_cast<int>(std::min<int64_t>(tile.kLanes, end - first)));
          tile.factor(/*keep_lower=*/LU.data || X.data, doubtful);
          if (LU.data) {
            tile.store_factors(LU, pivots);
          }
          if (X.data) {
            tile.solve(B, X);
          }
          if (det) {
            tile.store_det(det);
          }
          if (sign) {
            tile.store_slogdet(sign, logabsdet);
          }
        }
      });
}

void small_matrix_kernel(const SmallMatrixJob& job) {
  // Beyond this order the loops are long enough as they are.
  constexpr int kLargestUnrolled = 8;
  AT_DISPATCH_FLOATING_TYPES(
      job.A.scalar_type(), "small_matrix", [&] { run<scalar_t, kLargestUnrolled>(job); });
}

} // namespace

ALSO_REGISTER_AVX512_DISPATCH(small_matrix_stub, &small_matrix_kernel)

} // namespace at::native
