#include <ATen/functorch/BatchRulesHelperBatchDim.h>

// The fused CPU kernels of scaled_dot_product_attention, with the samples folded into their batch.

namespace at::functorch {
namespace {

// The kernels follow every stride but the last.
Tensor dense_rows(const Tensor& t) {
  return !t.defined() || t.sym_stride(-1) == 1 ? t : t.clone(MemoryFormat::Contiguous);
}

// A mask that is the same for every row of every sample need not be repeated.
struct Mask {
  Tensor shared, per_row;

  Mask(const std::optional<Tensor>& given, const Tensor& query) {
    if (!given || !given->defined()) {
      return;
    }
    TORCH_CHECK(
        given->dim() == 2 || given->dim() == 4,
        "scaled_dot_product_attention_flash_attention: Attention mask dim in {2, 4}");
    const auto mask = pad_rank(*given, 4);
    if (!is_mapped(mask) && mask.sym_size(0) == 1) {
      shared = *given;
    } else {
      per_row = mask.expand_symint({query.sym_size(0), -1, -1, -1});
    }
  }

  std::optional<Tensor> with(const Tensor& folded) const {
    const auto& mask = shared.defined() ? shared : folded;
    return mask.defined() ? std::optional(dense_rows(mask)) : std::nullopt;
  }
};

// Whether the samples can be further queries to one set of keys, with no large copy of the mask.
bool can_join_queries(
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    const Tensor& mask) {
  // No samples would make no queries, and the kernel divides by their number.
  if (is_mapped(key) || is_mapped(value) || Samples({query, mask}).size().maybe_as_int() == 0) {
    return false;
  }
  if (!mask.defined()) {
    return true;
  }
  const bool one_row = mask.sym_size(-2) == 1;
  if (!is_mapped(mask)) {
    return one_row;
  }
  return !one_row || mask.sym_numel() * query.sym_size(-2) <= key.sym_numel();
}

std::tuple<Tensor, Tensor> with_joined_queries(
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    double dropout_p,
    const Tensor& mask,
    std::optional<double> scale) {
  const auto length = query.sym_size(2);
  // The result is laid out like the query, as callers who view it expect.
  const bool heads_inside = query.sym_stride(1) < query.sym_stride(2);
  const auto run = [&](const Tensor& q, const Tensor& m) {
    const auto joined = [](const Tensor& t) { return dense_rows(t.movedim(0, 2).flatten(2, 3)); };
    const auto apart = [&](const Tensor& t) {
      return t.unflatten_symint(2, {q.sym_size(0), length}).movedim(2, 0);
    };
    const auto rows = m.defined() ? joined(m) : dense_rows(mask);
    const auto [out, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
        joined(q), dense_rows(key), dense_rows(value), dropout_p, /*is_causal=*/false,
        rows.defined() ? std::optional(rows) : std::nullopt, scale);
    return std::make_tuple(
        heads_inside ? apart(out).transpose(2, 3).contiguous().transpose(2, 3)
                     : apart(out).contiguous(),
        apart(logsumexp));
  };
  return with_batch_dim(
      run, query,
      is_mapped(mask) ? pad_rank(mask, 4).expand_symint({-1, -1, length, -1}) : Tensor());
}

// Only the shared operands that folding would repeat count.
int64_t repeated_elements(TensorList tensors) {
  const auto mask = tensors.size() > 3 ? tensors[3] : Tensor();
  if (can_join_queries(tensors[0], tensors[1], tensors[2], mask)) {
    return 0;
  }
  const bool broadcast =
      mask.defined() && !is_mapped(mask) && (mask.dim() < 4 || mask.size(0) == 1);
  return shared_elements(broadcast ? tensors.slice(0, 3) : tensors);
}

std::tuple<Tensor, Tensor> flash_attention(
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    double dropout_p,
    bool is_causal,
    const std::optional<Tensor>& attn_mask,
    std::optional<double> scale) {
  TORCH_CHECK(
      query.dim() == 4 && key.dim() == 4 && value.dim() == 4,
      "scaled_dot_product_attention_flash_attention: Accept only 4 dims inputs shape of {B, H, T, "
      "K}");
  const Mask mask(attn_mask, query);
  const auto given = attn_mask.value_or(Tensor());
  if (!is_causal && can_join_queries(query, key, value, given)) {
    return with_joined_queries(query, key, value, dropout_p, given, scale);
  }
  // A causal query sees no key beyond its own position. With fewer keys than a vector holds, the
  // kernel would give zero for NaN.
  const auto seen = [&](const Tensor& t) {
    if (!is_causal || given.defined() || query.sym_size(2) >= t.sym_size(2) ||
        t.sym_size(2) <= 16) {
      return t;
    }
    return t.narrow_symint(2, 0, query.sym_size(2).max(16));
  };
  const auto run = [&](const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& m) {
    return at::_scaled_dot_product_flash_attention_for_cpu(
        dense_rows(q), dense_rows(k), dense_rows(v), dropout_p, is_causal, mask.with(m), scale);
  };
  return with_folded(run, query, seen(key), seen(value), mask.per_row);
}

std::tuple<Tensor, Tensor, Tensor> flash_attention_backward(
    const Tensor& grad_out,
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    const Tensor& out,
    const Tensor& logsumexp,
    double dropout_p,
    bool is_causal,
    const std::optional<Tensor>& attn_mask,
    std::optional<double> scale) {
  if (!grad_out.defined()) {
    return {};
  }
  const Mask mask(attn_mask, query);
  const auto run = [&](const Tensor& lse, const Tensor& m, const auto&... rest) {
    return at::_scaled_dot_product_flash_attention_for_cpu_backward(
        dense_rows(rest)..., lse, dropout_p, is_causal, mask.with(m), scale);
  };
  return with_folded(run, logsumexp, mask.per_row, grad_out, query, key, value, out);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl(
      "_scaled_dot_product_flash_attention_for_cpu", guarding(flash_attention, repeated_elements));
  m.impl(
      "_scaled_dot_product_flash_attention_for_cpu_backward", guarding(flash_attention_backward));
}

} // namespace at::functorch
