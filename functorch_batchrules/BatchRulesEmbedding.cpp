#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/native/EmbeddingBagGradient.h>

namespace at::functorch {
namespace {

using native::Bags;

void check_index_type(const Tensor& t, const char* name) {
  TORCH_CHECK(
      t.scalar_type() == kLong || t.scalar_type() == kInt, "Expected tensor for argument '", name,
      "' to have one of the following scalar types: Long, Int; but got ", t.scalar_type(),
      " instead");
}

// Returns each sample's offset in a concatenation of all, in a shape that broadcasts to `stacked`.
Tensor starts(const Tensor& stacked, const c10::SymInt& length) {
  const auto each = at::arange(stacked.sym_size(0), stacked.options().dtype(kLong)) * length;
  return pad_rank(each, stacked.dim()).movedim(-1, 0);
}

// Offsets ids into the concatenated tables. An id outside its own table ends up outside them all.
Tensor shifted(const Tensor& ids, const c10::SymInt& rows) {
  return (ids + starts(ids, rows)).masked_fill(ids.lt(0) | ids.ge(rows), ids.sym_size(0) * rows);
}

// Frequencies are counted per table, so with them each sample needs its own. If the shared one is
// larger, that holds only the padding row and the rows that the sample names.
struct OwnTable {
  Tensor weight, indices;
  int64_t padding_idx;

  OwnTable(const Tensor& shared, const Tensor& ids, int64_t padding, bool sparse)
      : weight(shared), indices(ids), padding_idx(padding) {
    if (ids.sym_numel() == 0 || shared.sym_size(0) <= ids.sym_numel()) {
      return;
    }
    const auto sorted = std::get<0>(ids.flatten().sort());
    const auto named = at::constant_pad_nd(sorted, {1, 0}, std::max<int64_t>(padding, 0));
    weight = at::embedding(shared, named, /*padding_idx=*/-1, /*scale_grad_by_freq=*/false, sparse);
    indices = (at::searchsorted(sorted, ids.flatten().contiguous()) + 1)
                  .view_as(ids)
                  .masked_fill(ids.eq(padding), 0);
    padding_idx = padding < 0 ? -1 : 0;
  }
};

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
  if (!is_mapped(weight) && !(scale_grad_by_freq && is_tracked(weight))) {
    return with_batch_dim([&](auto ids) { return look_up(weight, ids, padding_idx); }, indices);
  }
  const auto padding = padding_idx < rows ? padding_idx.guard_int(__FILE__, __LINE__) : -1;
  if (!is_mapped(weight)) {
    const OwnTable own(weight, indices, padding, sparse);
    if (is_mapped(own.weight)) {
      return at::embedding(own.weight, own.indices, own.padding_idx, scale_grad_by_freq);
    }
  }
  const auto run = [&](const Tensor& tables, const Tensor& ids) {
    return look_up(tables.flatten(0, 1), shifted(ids, rows), -1);
  };
  const auto result = with_batch_dim(run, weight, indices);
  if (padding < 0 || !is_tracked(weight)) {
    return result;
  }
  // The padding row has a tangent, but no gradient.
  const auto row = at::embedding(weight.narrow(0, padding, 1), at::zeros({}, indices.options()), 0);
  return at::where(indices.eq(padding).unsqueeze(-1), row, result);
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

// The samples' bags follow one another in one call.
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
  TORCH_CHECK(
      weight.dim() == 2, "weight has to be a 2D Tensor, but got Tensor of dimension ",
      weight.dim());
  TORCH_CHECK(offsets.dim() == 1, "offsets has to be a 1D Tensor, but got ", offsets.dim(), "D");
  TORCH_CHECK(mode >= Bags::kSum && mode <= Bags::kMax, "embedding_bag: unknown mode ", mode);
  const auto ids = indices.flatten();
  const auto bags = offsets.sym_size(0) - int64_t{include_last_offset};
  TORCH_CHECK(bags >= 0, "include_last_offset: number of offset should be at least 1");
  check_all(offsets.slice(0, 0, 1).eq(0), "offsets[0] has to be 0");
  check_all(offsets.le(ids.sym_size(0)), "offsets[-1] can not be greater than input's length");
  check_all(offsets.slice(0, 1).ge(offsets.slice(0, 0, -1)), "offsets must not decrease");
  const auto factors = per_sample_weights.value_or(Tensor());
  TORCH_CHECK(
      !factors.defined() || factors.sym_sizes() == ids.sym_sizes(),
      "embedding_bag: expected per_sample_weights to have the same shape as the indices");

  const bool by_frequency = scale_grad_by_freq && mode != Bags::kMax && is_tracked(weight);
  const auto own = by_frequency && !is_mapped(weight)
      ? std::optional(OwnTable(weight, ids, padding_idx, sparse))
      : std::nullopt;
  const auto& table = own ? own->weight : weight;
  const auto padding = own ? own->padding_idx : padding_idx;
  const auto rows = table.sym_size(0);
  const bool many_tables = own || is_mapped(table);
  const auto run = [&](const Tensor& tables, const Tensor& all, const Tensor& bounds,
                       const Tensor& w) {
    // Padding is in no bag, so the first table's padding row can stand for all.
    auto names = many_tables ? shifted(all, rows) : all.to(kLong);
    if (many_tables && padding >= 0) {
      names = names.masked_fill(all.eq(padding), padding);
    }
    // The last offset, if it is included, begins a spare bag.
    const auto [out, unused, sizes, winners] = at::_embedding_bag(
        many_tables ? tables.flatten(0, 1) : table, names.flatten().contiguous(),
        (bounds + starts(bounds, all.sym_size(1))).flatten().contiguous(), scale_grad_by_freq, mode,
        sparse && !many_tables, w.defined() ? std::optional(w.flatten()) : std::nullopt,
        /*include_last_offset=*/false, padding);
    const auto apart = [&](const Tensor& t) {
      return t.unflatten_symint(0, bounds.sym_sizes()).narrow_symint(1, 0, bags);
    };
    auto maxima = mode == Bags::kMax ? apart(winners) : at::zeros_like(apart(sizes));
    if (mode == Bags::kMax && many_tables) {
      maxima = (maxima - starts(maxima, rows)).clamp_min(0);
    }
    return std::make_tuple(apart(out), apart(sizes), maxima);
  };
  const auto [out, sizes, maxima] = with_batch_dim(
      run, many_tables ? table : Tensor(), own ? own->indices : ids, offsets, factors);
  const auto type = promoteTypes(indices.scalar_type(), offsets.scalar_type());
  const auto offset2bag = Bags{ids, offsets, sizes, maxima, mode, padding_idx, false}.bag_of_each();
  return {out, offset2bag.to(type), sizes.to(type), maxima.to(type)};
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
  return Bags{indices, offsets, bag_size, maximum_indices, mode, padding_idx, scale_grad_by_freq}
      .table_gradient(grad, per_sample_weights, num_weights);
}

Tensor per_sample_weights_backward(
    const Tensor& grad,
    const Tensor& weight,
    const Tensor& indices,
    const Tensor& offsets,
    const Tensor& /*offset2bag*/,
    int64_t /*mode*/,
    int64_t padding_idx) {
  return Bags{indices, offsets, {}, {}, Bags::kSum, padding_idx, false}.weights_gradient(
      grad, weight);
}

// The usual rule divides one long table among the samples, which fails if there are none.
void dense_backward_of_empty_batch(const RuleCall& call) {
  const auto grad = call[0].toTensor(), indices = call[1].toTensor();
  if (Samples({grad, indices}).size().maybe_as_int() != 0 || grad.dim() == 0) {
    return call.run_rule();
  }
  const SymDimVector sizes{0, call[2].toSymInt(), grad.sym_size(-1)};
  const auto as_tables = [&](const Tensor& rows, const Tensor& /*ids*/) {
    return rows.reshape_symint(sizes);
  };
  torch::jit::drop(*call.stack, call.op.schema().arguments().size());
  torch::jit::push(*call.stack, with_batch_dim(as_tables, grad, indices));
}

// Returns the scratch memory for one sample, which is a row of the table for each index.
int64_t elements_of_rows(TensorList tensors) {
  return tensors[2].numel() * tensors[1].size(-1);
}

} // namespace

void front_mode::differentiable_embedding_bag(
    const c10::OperatorHandle& /*op*/,
    torch::jit::Stack* stack) {
  static const auto differentiable = find_aten_operator("_embedding_bag");
  differentiable.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  m.impl("embedding_dense_backward", before_rule<dense_backward_of_empty_batch>());
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("embedding", like_eager(embedding));
  m.impl("embedding_renorm_", in_groups(embedding_renorm_, elements_of_self));
  m.impl("_embedding_bag", guarding(embedding_bag));
  m.impl("_embedding_bag_backward", guarding(embedding_bag_backward));
  m.impl(
      "_embedding_bag_per_sample_weights_backward",
      guarding(per_sample_weights_backward, elements_of_rows));
}

} // namespace at::functorch
