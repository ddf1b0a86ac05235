#include <ATen/OpMathType.h>
#include <ATen/functorch/BatchRulesSamples.h>

namespace at::functorch {
namespace {

constexpr int64_t kModeSum = 0, kModeMean = 1, kModeMax = 2;

void check_index_type(const Tensor& t, const char* name) {
  TORCH_CHECK(
      t.scalar_type() == kLong || t.scalar_type() == kInt, "Expected tensor for argument '", name,
      "' to have one of the following scalar types: Long, Int; but got ", t.scalar_type(),
      " instead");
}

Tensor embedding(
    const Tensor& weight,
    const Tensor& indices,
    c10::SymInt padding_idx,
    bool scale_grad_by_freq,
    bool sparse) {
  TORCH_CHECK(weight.dim() == 2, "'weight' must be 2-D");
  check_index_type(indices, "indices");
  const auto rows = weight.sym_size(0), width = weight.sym_size(1);
  const auto look_up = [&](const Tensor& table, const Tensor& ids, const c10::SymInt& padding) {
    return at::embedding_symint(table, ids, padding, scale_grad_by_freq, sparse);
  };
  if (!is_mapped(indices)) {
    // The tables stand side by side.
    const auto run = [&](const Tensor& tables) {
      return look_up(tables.transpose(0, 1).flatten(1), indices, padding_idx)
          .unflatten_symint(-1, {tables.sym_size(0), width})
          .movedim(-2, 0);
    };
    return with_batch_dim(run, weight);
  }
  // Frequencies are counted per table, so with them each sample needs its own.
  if (!is_mapped(weight) && !scale_grad_by_freq) {
    return with_batch_dim([&](auto ids) { return look_up(weight, ids, padding_idx); }, indices);
  }
  // The tables stand end to end. An index that is out of its own table leaves all of them.
  const auto run = [&](const Tensor& tables, const Tensor& ids) {
    const auto starts = at::arange(tables.sym_size(0), ids.options().dtype(kLong)) * rows;
    const auto shifted = (ids.movedim(0, -1) + starts).movedim(-1, 0);
    return look_up(tables.flatten(0, 1), shifted.masked_fill(ids.lt(0) | ids.ge(rows), -1), -1);
  };
  const auto result = with_batch_dim(run, weight, indices);
  return padding_idx < 0
      ? result
      : at::where(indices.eq(padding_idx).unsqueeze(-1), result.detach(), result);
}

Tensor& embedding_renorm_(Tensor& self, const Tensor& indices, double max_norm, double norm_type) {
  TORCH_CHECK(self.dim() == 2, "'weight' must be 2-D");
  check_index_type(indices, "indices");
  if (!is_mapped(self)) {
    // A loop would leave every row renormalised that any sample uses.
    const Samples samples(indices);
    return at::embedding_renorm_(self, samples.stacked(indices), max_norm, norm_type);
  }
  const auto none = at::zeros_symint(self.sym_size(0), self.options().dtype(kBool));
  const auto used = none.put(indices.to(kLong), at::ones_like(indices, kBool));
  const auto norms = at::linalg_vector_norm(self, norm_type, 1);
  return self.mul_(at::where(used & norms.gt(max_norm), max_norm / (norms + 1e-7), 1).unsqueeze(1));
}

// The bag of each index. Those past the end of the last bag get the number of bags, or more.
Tensor bag_of_each(const Tensor& indices, const Tensor& offsets) {
  const auto positions = at::arange(indices.sym_size(0), offsets.options());
  return at::searchsorted(offsets, positions, /*out_int32=*/false, /*right=*/true) - 1;
}

// For each bag and column, the first of its rows that holds the maximum, or else one past the last.
Tensor first_maximum(const Tensor& rows, const Tensor& bag, const c10::SymInt& bags) {
  const auto count = rows.sym_size(0);
  const auto index = bag.unsqueeze(1).expand_as(rows);
  const auto largest = rows.new_zeros_symint({bags + 1, rows.sym_size(1)})
                           .scatter_reduce(0, index, rows, "amax", /*include_self=*/false);
  const auto wins = rows.eq(largest.gather(0, index)) | rows.isnan();
  const auto position = at::where(wins, at::arange(count, bag.options()).unsqueeze(1), count);
  return at::full_like(largest, count, bag.options())
      .scatter_reduce(0, index, position, "amin")
      .narrow_symint(0, 0, bags);
}

// The kernel has neither a forward derivative nor a second one, and its parts have both.
std::tuple<Tensor, Tensor, Tensor, Tensor> embedding_bag(
    const Tensor& weight,
    const Tensor& indices,
    const Tensor& offsets,
    bool scale_grad_by_freq,
    int64_t mode,
    bool sparse,
    const std::optional<Tensor>& per_sample_weights,
    bool include_last_offset,
    int64_t padding_idx) {
  check_index_type(indices, "indices");
  check_index_type(offsets, "offsets");
  TORCH_CHECK(offsets.dim() == 1, "offsets has to be a 1D Tensor, but got ", offsets.dim(), "D");
  TORCH_CHECK(mode >= kModeSum && mode <= kModeMax, "embedding_bag: unknown mode ", mode);
  const auto ids = indices.flatten();
  const auto bags = offsets.sym_size(0) - int64_t{include_last_offset};
  TORCH_CHECK(bags >= 0, "include_last_offset: number of offset should be at least 1");
  check_all(offsets.slice(0, 0, 1).eq(0), "offsets[0] has to be 0");
  check_all(offsets.le(ids.sym_size(0)), "offsets[-1] can not be greater than input's length");
  check_all(offsets.slice(0, 1).ge(offsets.slice(0, 0, -1)), "offsets must not decrease");

  auto rows = at::embedding(weight, ids, /*padding_idx=*/-1, scale_grad_by_freq, sparse);
  if (per_sample_weights && per_sample_weights->defined()) {
    TORCH_CHECK(
        mode == kModeSum, "embedding_bag: per_sample_weights only supported with mode='sum'");
    TORCH_CHECK(
        per_sample_weights->scalar_type() == weight.scalar_type() &&
            per_sample_weights->sym_sizes() == ids.sym_sizes(),
        "embedding_bag: expected per_sample_weights to have the same type as weight and the same "
        "shape as the indices");
    rows = rows * per_sample_weights->unsqueeze(1);
  }
  // One spare bag takes what belongs in none.
  const auto in_order = bag_of_each(ids, offsets);
  const auto bag = at::where(ids.eq(padding_idx) | in_order.lt(0), bags, in_order);
  const auto sum_by_bag = [&](const Tensor& t) {
    return t.new_zeros_symint(prepend(bags + 1, t.sym_sizes().slice(1)))
        .index_add(0, bag, t)
        .narrow_symint(0, 0, bags);
  };
  const auto sizes = sum_by_bag(at::ones_like(bag));
  if (mode == kModeMax) {
    const auto winners = first_maximum(rows.detach(), bag, bags);
    const auto winning_ids = at::take(at::constant_pad_nd(ids, {0, 1}), winners);
    const auto maxima = at::constant_pad_nd(rows, {0, 0, 0, 1}).gather(0, winners);
    return {maxima, in_order, sizes, winning_ids};
  }
  const auto sums = sum_by_bag(rows.to(toOpMathType(rows.scalar_type())));
  const auto result = mode == kModeMean ? sums / sizes.clamp_min(1).unsqueeze(1) : sums;
  return {result.to(rows.scalar_type()), in_order, sizes, at::zeros_like(sizes)};
}

// The backward operators are met in graphs that were recorded outside the transform.

// The gradient of each index's bag, or zero.
Tensor gradient_by_index(const Tensor& grad, const Tensor& indices, const Tensor& offsets) {
  const auto bag = bag_of_each(indices, offsets);
  return at::constant_pad_nd(grad, {0, 0, 0, 1}).index({bag.clamp_max(grad.sym_size(0))});
}

Tensor embedding_bag_backward(
    const Tensor& grad,
    const Tensor& indices,
    const Tensor& offsets,
    const Tensor& /*offset2bag*/,
    const Tensor& bag_size,
    const Tensor& maximum_indices,
    c10::SymInt num_weights,
    bool scale_grad_by_freq,
    int64_t mode,
    bool sparse,
    const std::optional<Tensor>& per_sample_weights,
    int64_t padding_idx) {
  TORCH_CHECK(!sparse, "vmap: embedding_bag has no sparse gradient per sample; use sparse=False");
  const auto sizes = [&] { return bag_size.narrow_symint(0, 0, grad.sym_size(0)).unsqueeze(1); };
  if (mode == kModeMax) {
    return grad.new_zeros_symint({num_weights, grad.sym_size(1)})
        .scatter_add(0, maximum_indices.to(kLong).clamp_min(0), grad.masked_fill(sizes() == 0, 0));
  }
  auto rows =
      gradient_by_index(mode == kModeMean ? grad / sizes().clamp_min(1) : grad, indices, offsets);
  if (per_sample_weights && per_sample_weights->defined()) {
    rows = rows * per_sample_weights->unsqueeze(1);
  }
  return at::embedding_dense_backward_symint(
      rows, indices, num_weights, padding_idx, scale_grad_by_freq);
}

Tensor per_sample_weights_backward(
    const Tensor& grad,
    const Tensor& weight,
    const Tensor& indices,
    const Tensor& offsets,
    const Tensor& /*offset2bag*/,
    int64_t /*mode*/,
    int64_t padding_idx) {
  return (gradient_by_index(grad, indices, offsets) * at::embedding(weight, indices))
      .sum(1)
      .masked_fill(indices.eq(padding_idx), 0);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("embedding_bag", composite_kernel());
  m.impl("embedding_bag.padding_idx", composite_kernel());
  m.impl("_embedding_bag", embedding_bag);
  m.impl("_embedding_bag_forward_only", embedding_bag);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("embedding", embedding);
  m.impl("embedding_renorm_", embedding_renorm_);
  m.impl("_embedding_bag_backward", embedding_bag_backward);
  m.impl("_embedding_bag_per_sample_weights_backward", per_sample_weights_backward);
}

} // namespace at::functorch
