#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/TensorBase.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace at::native {
inline namespace CPU_CAPABILITY {

template <typename T>
struct Strided {
  T* data;
  int64_t row_stride;
  int64_t column_stride;

  Strided at(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

template <typename T>
void gather_row(const Strided<const T>& from, int64_t count, T* to) {
  using Vec = vec::Vectorized<T>;
  int64_t j = 0;
  for (; from.column_stride == 1 && j + Vec::size() <= count; j += Vec::size()) {
    Vec::loadu(from.data + j).store(to + j);
  }
  for (; j < count; ++j) {
    to[j] = from.data[j * from.column_stride];
  }
}

// Memory that will be needed after a matrix product. The product itself runs from cache and leaves
// the memory bus idle, so it asks for a few lines of this with every tile.
class Upcoming {
 public:
  void add(const void* data, int64_t bytes) {
    if (data != nullptr && bytes > 0) {
      spans_.push_back({static_cast<const char*>(data), divup(bytes, kLine)});
      lines_ += spans_.back().lines;
    }
  }

  int64_t lines() const {
    return lines_;
  }

  void fetch(int64_t share) {
    share = std::min(share, lines_);
    lines_ -= share;
    while (share > 0) {
      Span& span = spans_[next_];
      for (; share > 0 && span.lines > 0; --share, --span.lines, span.data += kLine) {
#ifdef __GNUC__
        __builtin_prefetch(span.data, /*rw=*/0, /*locality=*/2);
#endif
      }
      next_ += span.lines == 0;
    }
    if (lines_ == 0) {
      spans_.clear();
      next_ = 0;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  struct Span {
    const char* data;
    int64_t lines;
  };

  std::vector<Span> spans_;
  size_t next_ = 0;
  int64_t lines_ = 0;
};

// Matrices laid out once for many products with a few rows each. BLAS would redo the layout in
// every product, and would synchronise its threads each time.
//
// Each matrix is cut into panels of kPanel columns, and a panel is contiguous. A result element is
// always summed in the same order, whichever rows it is computed with.
template <typename T>
class PackedMatrix {
  using Vec = vec::Vectorized<T>;
  // 6 x 2 accumulators, 2 loads and a broadcast fit AVX2's 16 registers.
  static constexpr int kTileRows = 6;
  // The fewest elements that are worth a thread to pack.
  static constexpr int64_t kGrain = 16384;

 public:
  static constexpr int64_t kPanel = 2 * Vec::size();

  PackedMatrix() = default;

  // Room for `count` matrices, which pack() fills.
  PackedMatrix(int64_t count, int64_t depth, int64_t columns)
      : count_(count),
        depth_(depth),
        columns_(columns),
        panels_(divup(columns, kPanel)),
        data_(c10::GetCPUAllocator()->allocate(count * panels_ * depth * kPanel * sizeof(T))) {}

  // w is [G, depth, columns], or with `transpose` [G, columns, depth].
  PackedMatrix(const TensorBase& w, bool transpose)
      : PackedMatrix(
            w.stride(0) == 0 ? 1 : w.size(0),
            w.size(1 + transpose),
            w.size(2 - transpose)) {
    const Strided<const T> first{
        w.const_data_ptr<T>(), w.stride(1 + transpose), w.stride(2 - transpose)};
    const int64_t stride = w.stride(0);
    const int64_t grain = divup(kGrain, std::max<int64_t>(depth_, 1) * kPanel);
    parallel_for(0, count_ * panels_, grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t index = i / panels_;
        pack_panel(
            index, i % panels_,
            {first.data + index * stride, first.row_stride, first.column_stride});
      }
    });
  }

  void pack(int64_t index, const Strided<const T>& w) {
    for (int64_t p = 0; p < panels_; ++p) {
      pack_panel(index, p, w);
    }
  }

  // out[rows, columns] = x[rows, depth] times one of the matrices. A lone matrix serves any index.
  void multiply(
      int64_t index,
      int64_t rows,
      const Strided<const T>& x,
      T* out,
      int64_t ldo,
      Upcoming* upcoming = nullptr) const {
    // Tiles of even height: one of a row or two would wait on its own additions.
    const int64_t tiles = divup(rows, kTileRows);
    const int64_t height = rows / tiles;
    const int64_t taller = rows % tiles;
    const int64_t share =
        upcoming && upcoming->lines() > 0 ? divup(upcoming->lines(), panels_ * tiles) : 0;
    for (int64_t p = 0; p < panels_; ++p) {
      const T* w = panel(count_ == 1 ? 0 : index, p);
      const int64_t width = std::min(kPanel, columns_ - p * kPanel);
      for (int64_t i = 0, row = 0; i < tiles; ++i) {
        if (share > 0) {
          upcoming->fetch(share);
        }
        const int64_t count = height + (i < taller);
        tile<kTileRows>(count, x.at(row, 0), w, out + row * ldo + p * kPanel, ldo, width);
        row += count;
      }
    }
  }

 private:
  T* panel(int64_t index, int64_t p) const {
    return static_cast<T*>(data_.get()) + (index * panels_ + p) * depth_ * kPanel;
  }

  void pack_panel(int64_t index, int64_t p, const Strided<const T>& w) {
    const int64_t width = std::min(kPanel, columns_ - p * kPanel);
    T* to = panel(index, p);
    for (int64_t k = 0; k < depth_; ++k, to += kPanel) {
      gather_row(w.at(k, p * kPanel), width, to);
      std::fill(to + width, to + kPanel, T(0));
    }
  }

  // One row of a tile.
  template <size_t kRow>
  struct Sums {
    Vec low = Vec(T(0));
    Vec high = Vec(T(0));

    C10_ALWAYS_INLINE void add(const T* x, int64_t ldx, const Vec& w_low, const Vec& w_high) {
      const Vec a(x[kRow * ldx]);
      low = vec::fmadd(a, w_low, low);
      high = vec::fmadd(a, w_high, high);
    }
    C10_ALWAYS_INLINE void store(T* out, int64_t ldo) const {
      low.store(out + kRow * ldo);
      high.store(out + kRow * ldo + Vec::size());
    }
  };

  // Each row's sums are a variable of their own: GCC would keep an array of them in memory.
  template <size_t... kRow>
  C10_ALWAYS_INLINE void
  accumulate(const Strided<const T>& x, const T* w, T* out, int64_t ldo, Sums<kRow>... sums) const {
    const T* column = x.data;
    const int64_t ldx = x.row_stride;
    const int64_t step = x.column_stride;
    for (const T* end = w + depth_ * kPanel; w != end; w += kPanel, column += step) {
      const Vec low = Vec::loadu(w);
      const Vec high = Vec::loadu(w + Vec::size());
      (sums.add(column, ldx, low, high), ...);
    }
    (sums.store(out, ldo), ...);
  }

  template <size_t... kRow>
  C10_NOINLINE void full_tile(
      std::index_sequence<kRow...> /*rows*/,
      const Strided<const T>& x,
      const T* w,
      T* out,
      int64_t ldo) const {
    accumulate(x, w, out, ldo, Sums<kRow>{}...);
  }

  template <size_t kRows>
  void tile(int64_t rows, const Strided<const T>& x, const T* w, T* out, int64_t ldo, int64_t width)
      const {
    if constexpr (kRows > 1) {
      if (rows < static_cast<int64_t>(kRows)) {
        return tile<kRows - 1>(rows, x, w, out, ldo, width);
      }
    }
    if (width == kPanel) {
      return full_tile(std::make_index_sequence<kRows>(), x, w, out, ldo);
    }
    T wide[kRows * kPanel];
    full_tile(std::make_index_sequence<kRows>(), x, w, wide, kPanel);
    for (int64_t i = 0; i < rows; ++i) {
      std::copy_n(wide + i * kPanel, width, out + i * ldo);
    }
  }

  int64_t count_ = 0;
  int64_t depth_ = 0;
  int64_t columns_ = 0;
  int64_t panels_ = 0;
  c10::DataPtr data_;
};

} // namespace CPU_CAPABILITY
} // namespace at::native
