#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/TensorBase.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/Unroll.h>

#include <algorithm>

namespace at::native {
inline namespace CPU_CAPABILITY {

// A stack of matrices, laid out once for many products with a few rows each. BLAS would redo the
// layout in every product, and would synchronise its threads each time.
//
// Each matrix is cut into panels of kPanel columns, and a panel is contiguous. A result element is
// always summed in the same order, whichever rows it is computed with.
template <typename T>
class PackedMatrix {
  using Vec = vec::Vectorized<T>;
  // 6 x 2 accumulators, 2 loads and a broadcast fit AVX2's 16 registers.
  static constexpr int kTileRows = 6;
  static constexpr int kTileVectors = 2;
  // The fewest elements that are worth a thread to pack.
  static constexpr int64_t kGrain = 16384;

 public:
  static constexpr int64_t kPanel = kTileVectors * Vec::size();

  // The row length that a product with so many columns writes.
  static int64_t padded(int64_t columns) {
    return divup(columns, kPanel) * kPanel;
  }

  PackedMatrix() = default;

  // w is [G, depth, columns], or with `transpose` [G, columns, depth].
  PackedMatrix(const TensorBase& w, bool transpose)
      : depth_(w.size(transpose ? 2 : 1)),
        panels_(divup(w.size(transpose ? 1 : 2), kPanel)),
        shared_(w.stride(0) == 0) {
    const int64_t columns = w.size(transpose ? 1 : 2);
    const int64_t depth_stride = w.stride(transpose ? 2 : 1);
    const int64_t column_stride = w.stride(transpose ? 1 : 2);
    const int64_t group_stride = w.stride(0);
    const int64_t count = (shared_ ? 1 : w.size(0)) * panels_;
    const T* source = w.const_data_ptr<T>();
    data_ = c10::GetCPUAllocator()->allocate(count * depth_ * kPanel * sizeof(T));
    const int64_t grain = divup(kGrain, std::max<int64_t>(depth_, 1) * kPanel);
    parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t column = i % panels_ * kPanel;
        const int64_t width = std::min(kPanel, columns - column);
        const T* from = source + i / panels_ * group_stride + column * column_stride;
        T* to = static_cast<T*>(data_.get()) + i * depth_ * kPanel;
        for (int64_t k = 0; k < depth_; ++k) {
          for (int64_t j = 0; j < kPanel; ++j) {
            to[k * kPanel + j] = j < width ? from[k * depth_stride + j * column_stride] : T(0);
          }
        }
      }
    });
  }

  // out[rows, padded(columns)] = x[rows, depth] times the matrix of one group.
  void multiply(int64_t group, int64_t rows, const T* x, int64_t ldx, T* out, int64_t ldo) const {
    const T* panel = static_cast<const T*>(data_.get()) +
        (shared_ ? 0 : group) * panels_ * depth_ * kPanel;
    // Tiles of even height: one of a row or two would wait on its own additions.
    const int64_t tiles = divup(rows, kTileRows);
    const int64_t height = rows / tiles;
    const int64_t taller = rows % tiles;
    for (int64_t p = 0; p < panels_; ++p, panel += depth_ * kPanel) {
      for (int64_t i = 0, row = 0; i < tiles; ++i) {
        const int64_t count = height + (i < taller);
        tile<kTileRows>(count, x + row * ldx, ldx, panel, out + row * ldo + p * kPanel, ldo);
        row += count;
      }
    }
  }

 private:
  template <int kRows>
  void tile(int64_t rows, const T* x, int64_t ldx, const T* panel, T* out, int64_t ldo) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) {
        return tile<kRows - 1>(rows, x, ldx, panel, out, ldo);
      }
    }
    Vec sums[kRows * kTileVectors];
    c10::ForcedUnroll<kRows * kTileVectors>{}([&](auto i) { sums[i] = Vec(T(0)); });
    for (int64_t k = 0, depth = depth_; k < depth; ++k) {
      Vec w[kTileVectors];
      c10::ForcedUnroll<kTileVectors>{}(
          [&](auto j) { w[j] = Vec::loadu(panel + k * kPanel + j * Vec::size()); });
      c10::ForcedUnroll<kRows>{}([&](auto i) {
        const Vec a(x[i * ldx + k]);
        c10::ForcedUnroll<kTileVectors>{}([&](auto j) {
          sums[i * kTileVectors + j] = vec::fmadd(a, w[j], sums[i * kTileVectors + j]);
        });
      });
    }
    c10::ForcedUnroll<kRows * kTileVectors>{}([&](auto i) {
      sums[i].store(out + i / kTileVectors * ldo + i % kTileVectors * Vec::size());
    });
  }

  c10::DataPtr data_;
  int64_t depth_ = 0;
  int64_t panels_ = 0;
  bool shared_ = false;
};

} // namespace CPU_CAPABILITY
} // namespace at::native
