#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelper.h>
#include <ATen/native/RNNLayers.h>

#include <numeric>

namespace at::functorch {
namespace {

// The samples become one more feature dimension.
std::tuple<Tensor, std::optional<int64_t>, Tensor, std::optional<int64_t>>
pack_padded_sequence_batch_rule(
    const Tensor& input,
    std::optional<int64_t> input_bdim,
    const Tensor& lengths,
    std::optional<int64_t> lengths_bdim,
    bool batch_first) {
  TORCH_CHECK(
      !lengths_bdim,
      "vmap: the lengths given to pack_padded_sequence cannot be mapped over, because they decide "
      "the shape of its result. Pass lengths that all samples share, or map over the padded "
      "sequences and mask each one's steps past its length.");
  const auto rank = rankWithoutBatchDim(input, input_bdim);
  // Eager's error for an input without both a time and a batch dimension.
  maybe_wrap_dim(1, rank);
  const auto samples = input.movedim(*input_bdim, -1);
  // Eager refuses empty tensors, but an empty vmap is no fault of the sample.
  const bool no_samples = samples.sym_size(-1) == 0;
  auto [data, batch_sizes] = at::_pack_padded_sequence(
      no_samples ? samples.sum(-1, /*keepdim=*/true) : samples, lengths, batch_first);
  return {no_samples ? data.narrow(-1, 0, 0) : data, rank - 1, batch_sizes, std::nullopt};
}

// [steps, rows, ...] from packed data, as a gather: the composites write into a tensor of their
// own, which is not batched, and read batch_sizes through a pointer, which a wrapper does not have.
Tensor pad_packed(
    const Tensor& data,
    const Tensor& batch_sizes,
    int64_t steps,
    int64_t rows,
    const Scalar& padding_value,
    bool batch_first) {
  const auto values = native::rnn::read_batch_sizes(batch_sizes);
  const auto longest = static_cast<int64_t>(values.size());
  const auto total = std::accumulate(values.begin(), values.end(), int64_t{0});
  TORCH_CHECK(
      data.dim() > 0 && data.sym_size(0) == total, "Expected packed data with ", total,
      " rows, the sum of batch_sizes, but got shape ", data.sym_sizes());
  TORCH_CHECK(
      steps >= longest && rows >= values[0], "Cannot pad ", values[0], " sequences of up to ",
      longest, " steps to ", rows, " of ", steps);
  // Row `total` is the padding.
  const auto counts = at::constant_pad_nd(batch_sizes, {0, steps - longest}).unsqueeze(1);
  const auto row = at::arange(rows, batch_sizes.options());
  const auto index = at::where(counts.gt(row), counts.cumsum(0).sub(counts).add(row), total);

  auto sizes = data.sym_sizes().vec();
  sizes[0] = 1;
  const auto padding = at::full_symint(sizes, padding_value, data.options());
  sizes[0] = rows;
  sizes.insert(sizes.begin(), steps);
  const auto padded = at::cat({data, padding})
                          .index_select(0, index.flatten().to(data.device()))
                          .reshape_symint(sizes);
  return batch_first ? padded.transpose(0, 1) : padded;
}

} // namespace

std::tuple<Tensor, Tensor> front_mode::pad_packed_sequence(
    const Tensor& data,
    const Tensor& batch_sizes,
    bool batch_first,
    const Scalar& padding_value,
    int64_t total_length) {
  const auto sizes = native::rnn::read_batch_sizes(batch_sizes);
  const auto longest = static_cast<int64_t>(sizes.size());
  TORCH_CHECK(
      total_length <= 0 || total_length >= longest,
      "Expected total_length to be at least the length of the longest sequence in input, but got "
      "total_length=",
      total_length, " and max sequence length being ", longest);
  const auto rows = at::arange(sizes[0], batch_sizes.options());
  return {
      pad_packed(
          data, batch_sizes, std::max(total_length, longest), sizes[0], padding_value, batch_first),
      batch_sizes.unsqueeze(1).gt(rows).sum(0)};
}

Tensor front_mode::pack_padded_sequence_backward(
    const Tensor& grad,
    c10::SymIntArrayRef input_size,
    const Tensor& batch_sizes,
    bool batch_first) {
  TORCH_CHECK(input_size.size() >= 2, "Expected the size of an input with 2 or more dimensions");
  const auto size = [&](int dim) { return input_size[dim].guard_int(__FILE__, __LINE__); };
  return pad_packed(grad, batch_sizes, size(batch_first), size(!batch_first), 0, batch_first);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  VMAP_SUPPORT(_pack_padded_sequence, pack_padded_sequence_batch_rule);
}

} // namespace at::functorch
