#pragma once

#include <ATen/cpu/vec/vec.h>
#include <ATen/native/RNNCells.h>
#include <c10/util/Unroll.h>

#include <type_traits>

namespace at::native::rnn {
inline namespace CPU_CAPABILITY {

// A SIMD vector as a number for the cells; see NOTE [ Recurrent cells ].
template <typename T>
struct Lanes {
  using Vec = vec::Vectorized<T>;
  Vec v = Vec(T(0));

  friend C10_ALWAYS_INLINE Lanes operator+(const Lanes& a, const Lanes& b) {
    return {a.v + b.v};
  }
  friend C10_ALWAYS_INLINE Lanes operator-(const Lanes& a, const Lanes& b) {
    return {a.v - b.v};
  }
  friend C10_ALWAYS_INLINE Lanes operator*(const Lanes& a, const Lanes& b) {
    return {a.v * b.v};
  }
  friend C10_ALWAYS_INLINE Lanes one_minus(const Lanes& x) {
    return {Vec(T(1)) - x.v};
  }
  friend C10_ALWAYS_INLINE Lanes relu(const Lanes& x) {
    return where_positive(x, x);
  }
  // NaN counts as positive, as in threshold_backward.
  friend C10_ALWAYS_INLINE Lanes where_positive(const Lanes& x, const Lanes& y) {
    return {Vec::blendv(y.v, Vec(T(0)), x.v <= Vec(T(0)))};
  }

  friend C10_ALWAYS_INLINE Lanes sigmoid(const Lanes& x) {
    const Vec one(T(1));
    if constexpr (kInlineExp) {
      // At the upper bound the scale is infinite, and the result exactly 0.
      const auto [scale, rest] = exp_parts(vec::clamp(x.v.neg(), Vec(T(-30)), Vec(T(89))));
      return {one / vec::fmadd(scale, rest + one, one)};
    } else {
      return {one / (one + x.v.neg().exp())};
    }
  }

  friend C10_ALWAYS_INLINE Lanes tanh(const Lanes& x) {
    if constexpr (kInlineExp) {
      // expm1(2x) / (expm1(2x) + 2) keeps its relative accuracy near 0.
      const auto [scale, rest] = exp_parts(vec::clamp(x.v + x.v, Vec(T(-30)), Vec(T(30))));
      const Vec expm1 = vec::fmadd(scale, rest, scale - Vec(T(1)));
      return {expm1 / (expm1 + Vec(T(2)))};
    } else {
      return {x.v.tanh()};
    }
  }

 private:
  // A call into Sleef spills every register, and in a small layer outweighs the matrix product.
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  static constexpr bool kInlineExp = std::is_same_v<T, float>;
#else
  static constexpr bool kInlineExp = false;
#endif

  struct ExpParts {
    Vec scale;
    Vec rest;
  };

  // exp(x) = scale * (1 + rest) in float, where scale = 2^n and n is the integer nearest x / ln 2.
  static C10_ALWAYS_INLINE ExpParts exp_parts(const Vec& x) {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves n + 127 in the lowest bits.
    const Vec shift(T(12582912 + 127));
    const Vec shifted = vec::fmadd(x, Vec(T(1.4426950408889634)), shift);
    const Vec n = shifted - shift;
    // ln 2 in two parts, the first so short that its product with n is exact.
    Vec r = vec::fmadd(n, Vec(T(-0.693359375)), x);
    r = vec::fmadd(n, Vec(T(2.1219444005469057e-4)), r);
    // Taylor's series to r^7, for |r| <= ln 2 / 2.
    Vec p(T(1.0 / 5040));
    p = vec::fmadd(p, r, Vec(T(1.0 / 720)));
    p = vec::fmadd(p, r, Vec(T(1.0 / 120)));
    p = vec::fmadd(p, r, Vec(T(1.0 / 24)));
    p = vec::fmadd(p, r, Vec(T(1.0 / 6)));
    p = vec::fmadd(p, r, Vec(T(1.0 / 2)));
    const auto exponent = vec::cast<int32_t>(shifted) << vec::Vectorized<int32_t>(23);
    return {vec::cast<T>(exponent), vec::fmadd(p, r * r, r)};
  }
};

// The same vector's worth of columns in any row. Null rows read as zero.
template <typename T, bool kFull>
struct Columns {
  using Vec = vec::Vectorized<T>;
  int64_t begin;
  int64_t count;

  C10_ALWAYS_INLINE Lanes<T> load(const T* row, int64_t offset = 0) const {
    if (row == nullptr) {
      return {};
    }
    return {kFull ? Vec::loadu(row + offset + begin) : Vec::loadu(row + offset + begin, count)};
  }
  template <int kGates>
  C10_ALWAYS_INLINE CellInput<Lanes<T>, kGates> load_input(
      const Joined<const T*>& row,
      int64_t hidden) const {
    CellInput<Lanes<T>, kGates> x;
    c10::ForcedUnroll<kGates>{}(
        [&](auto k) C10_ALWAYS_INLINE_ATTRIBUTE { x.gates[k] = load(row.gates, k * hidden); });
    x.carry = load(row.carry);
    return x;
  }
  C10_ALWAYS_INLINE void store(const Lanes<T>& x, T* row, int64_t offset = 0) const {
    kFull ? x.v.store(row + offset + begin) : x.v.store(row + offset + begin, count);
  }
};

template <typename T, typename F>
C10_ALWAYS_INLINE void for_columns(int64_t size, F&& f) {
  constexpr int64_t kWidth = vec::Vectorized<T>::size();
  int64_t begin = 0;
  for (; begin + kWidth <= size; begin += kWidth) {
    f(Columns<T, true>{begin, kWidth});
  }
  if (begin < size) {
    f(Columns<T, false>{begin, size - begin});
  }
}

} // namespace CPU_CAPABILITY
} // namespace at::native::rnn
