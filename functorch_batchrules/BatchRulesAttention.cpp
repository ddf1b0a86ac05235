#include <ATen/functorch/BatchRulesSamples.h>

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

std::tuple<Tensor, Tensor> flash_attention(
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    double dropout_p,
    bool is_causal,
    const std::optional<Tensor>& attn_mask,
    std::optional<double> scale) {
  const Mask mask(attn_mask, query);
  const auto run = [&](const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& m) {
    return at::_scaled_dot_product_flash_attention_for_cpu(
        dense_rows(q), dense_rows(k), dense_rows(v), dropout_p, is_causal, mask.with(m), scale);
  };
  return with_folded(run, query, key, value, mask.per_row);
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
  m.impl("_scaled_dot_product_flash_attention_for_cpu", flash_attention);
  m.impl("_scaled_dot_product_flash_attention_for_cpu_backward", flash_attention_backward);
}

} // namespace at::functorch
