#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/util/irange.h>

#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#include <ATen/NativeFunctions.h>
#else
#include <ATen/ops/_block_diag_batched_native.h>
#include <ATen/ops/empty.h>
#endif

#include <cstring>

namespace at::native {
namespace {

// The fewest bytes that are worth a thread.
constexpr int64_t kGrain = 1 << 17;

// Finishes each matrix while it is in cache, where zeroing and then copying would pass over the
// whole result once per block.
void fill_cpu(const Tensor& result, TensorList blocks) {
  struct Source {
    Tensor owner;
    const char* data;
    int64_t stride, rows, row_bytes;
  };
  const int64_t item = result.element_size();
  const int64_t line = result.size(-1) * item;
  const int64_t matrix = result.size(-2) * line;
  const int64_t count = static_cast<int64_t>(result.nbytes()) / matrix;
  std::vector<Source> sources;
  for (const auto& block : blocks) {
    Tensor flat =
        block.resolve_conj().resolve_neg().reshape({count, block.size(-2) * block.size(-1)});
    flat = flat.stride(1) == 1 ? flat : flat.contiguous();
    sources.push_back(
        {flat, static_cast<const char*>(flat.const_data_ptr()), flat.stride(0) * item,
         block.size(-2), block.size(-1) * item});
  }
  char* out = static_cast<char*>(result.mutable_data_ptr());
  parallel_for(0, count, divup(kGrain, matrix), [&](int64_t begin, int64_t end) {
    for (const auto i : c10::irange(begin, end)) {
      char* corner = out + i * matrix;
      std::memset(corner, 0, matrix);
      for (const auto& [owner, data, stride, rows, row_bytes] : sources) {
        for (int64_t r = 0; r < rows && row_bytes > 0; ++r) {
          std::memcpy(corner + r * line, data + i * stride + r * row_bytes, row_bytes);
        }
        corner += rows * line + row_bytes;
      }
    }
  });
}

} // namespace

// block_diag for blocks [*, rows, columns] of one batch shape, dtype and device.
Tensor _block_diag_batched_meta(TensorList blocks) {
  TORCH_CHECK(
      !blocks.empty() && blocks[0].dim() >= 2,
      "_block_diag_batched: expected one or more batches of matrices");
  const Tensor& first = blocks[0];
  TORCH_CHECK(!first.is_quantized(), "_block_diag_batched: quantized blocks are not supported");
  const auto batch = first.sym_sizes().slice(0, first.dim() - 2);
  c10::SymInt rows = 0, columns = 0;
  for (const auto& block : blocks) {
    TORCH_CHECK(
        block.dim() == first.dim() && block.sym_sizes().slice(0, batch.size()) == batch &&
            block.dtype() == first.dtype() && block.device() == first.device() &&
            block.layout() == kStrided,
        "_block_diag_batched: expected strided blocks of one batch shape, dtype and device");
    rows += block.sym_size(-2);
    columns += block.sym_size(-1);
  }
  auto sizes = batch.vec();
  sizes.insert(sizes.end(), {rows, columns});
  return at::empty_symint(sizes, first.options());
}

Tensor _block_diag_batched(TensorList blocks) {
  Tensor result = _block_diag_batched_meta(blocks);
  if (result.numel() == 0) {
    return result;
  }
  if (result.is_cpu()) {
    fill_cpu(result, blocks);
    return result;
  }
  result.zero_();
  int64_t row = 0, column = 0;
  for (const auto& block : blocks) {
    result.narrow(-2, row, block.size(-2)).narrow(-1, column, block.size(-1)).copy_(block);
    row += block.size(-2);
    column += block.size(-1);
  }
  return result;
}

} // namespace at::native
