#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/functorch/TensorWrapper.h>

// Sparse tensors with one pattern for all samples. Where they have their own values, as gradients
// do, they are one COO tensor with the samples as its last dimension, which is a dense one.

namespace at::functorch {
namespace {

Tensor sparse_addmm(
    const Tensor& self,
    const Tensor& sparse,
    const Tensor& dense,
    const Scalar& beta,
    const Scalar& alpha) {
  TORCH_CHECK(
      !is_mapped(sparse) && sparse.dim() == 2 && dense.dim() == 2 && dense.layout() == kStrided &&
          self.layout() == kStrided && self.dtype() == dense.dtype() &&
          is_expandable_to(self.sym_sizes(), {sparse.sym_size(0), dense.sym_size(1)}),
      "vmap: sparse.addmm expects one sparse matrix for all samples, and dense ones that fit it");
  const auto times = [&](const Tensor& columns) {
    const auto none = at::zeros({}, columns.options());
    return at::_sparse_addmm(none, sparse, columns, 0, alpha);
  };
  const auto side_by_side = [&](const Tensor& all) {
    return times(all.transpose(0, 1).flatten(1))
        .unflatten_symint(1, {all.sym_size(0), all.sym_size(2)})
        .transpose(0, 1)
        .contiguous();
  };
  const Tensor product = is_mapped(dense) ? with_batch_dim(side_by_side, dense) : times(dense);
  // A factor of zero hides even a NaN.
  return beta.toComplexDouble() == 0.0 ? product : product.add(self, beta);
}

// The samples of a mapped tensor along its last dimension.
Tensor samples_last(const Tensor& logical, int64_t level) {
  const auto [value, bdim] = unwrapTensorAtLevel(logical, level);
  return *bdim == value.dim() - 1 ? value : value.movedim(*bdim, -1);
}

Tensor sparse_mask(const Tensor& self, const Tensor& mask) {
  TORCH_CHECK(
      mask.is_sparse() && self.sym_sizes() == mask.sym_sizes(),
      "vmap: sparse_mask expects a COO mask with the shape of a sample");
  // Only its pattern counts, which the samples share.
  const Tensor places = mask._indices();
  const bool is_coalesced = mask.is_coalesced();
  auto entries = mask._values().sym_sizes().vec();
  TORCH_CHECK(!is_mapped(places), "vmap: sparse_mask expects one pattern for all samples");
  const auto level = maybeCurrentDynamicLayer()->layerId();
  const bool mapped = is_mapped(self);
  const c10::impl::ExcludeDispatchKeyGuard below(DispatchKey::FuncTorchBatched);
  const Tensor all = mapped ? samples_last(self, level) : self;
  if (mapped) {
    entries.push_back(all.sym_size(-1));
  }
  const Tensor result = all.sparse_mask(at::_sparse_coo_tensor_unsafe_symint(
      places, at::ones_symint(entries, mask.options().layout(kStrided)), all.sym_sizes(),
      mask.options(), is_coalesced));
  return mapped ? makeBatched(result, all.dim() - 1, level) : result;
}

bool has_one_pattern(const BatchedTensorImpl& batched) {
  return batched.value().is_sparse() && batched.bdim() == batched.value().dim() - 1 &&
      batched.bdim() >= batched.value().sparse_dim();
}

// Runs the operator on all samples of its first argument. kKeeps: its result has their dimension.
template <bool kKeeps>
void on_all_samples(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& self = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  const auto level = maybeCurrentDynamicLayer()->layerId();
  const c10::impl::ExcludeDispatchKeyGuard below(DispatchKey::FuncTorchBatched);
  const auto* batched = maybeGetBatchedImpl(self.toTensor());
  TORCH_CHECK(
      has_one_pattern(*batched), "vmap: ", op.schema().name(),
      " expects samples with one sparsity pattern");
  self = Tensor(batched->value());
  op.callBoxed(stack);
  if constexpr (kKeeps) {
    const Tensor result = torch::jit::pop(*stack).toTensor();
    stack->emplace_back(makeBatched(result, result.dim() - 1, level));
  }
}

void from_values(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RuleCall call{op, {}, stack};
  TORCH_CHECK(
      !is_mapped(call.find("indices")->toTensor()),
      "vmap: the samples of a sparse tensor must have the same indices");
  const auto level = maybeCurrentDynamicLayer()->layerId();
  const c10::impl::ExcludeDispatchKeyGuard below(DispatchKey::FuncTorchBatched);
  const Tensor values = samples_last(call.find("values")->toTensor(), level);
  auto sizes = call.find("size")->toSymIntVector();
  sizes.push_back(values.sym_size(-1));
  *call.find("values") = values.contiguous();
  *call.find("size") = sizes;
  *call.find("dense_dim") = values.dim() - 1;
  op.callBoxed(stack);
  const Tensor result = torch::jit::pop(*stack).toTensor();
  stack->emplace_back(makeBatched(result, result.dim() - 1, level));
}

bool has_mapped_values(const Tensor& t) {
  if (const auto* wrapper = maybeGetTensorWrapper(t)) {
    return has_mapped_values(wrapper->value());
  }
  const auto* batched = maybeGetBatchedImpl(t);
  return batched && batched->value().is_sparse() && batched->bdim() == t.dim();
}

// No kernel takes a matrix with dense dimensions, so each entry sends its own row.
Tensor entry_by_entry(const Tensor& sparse, const Tensor& dense) {
  const Tensor a = sparse.coalesce(), places = a.indices(), values = a.values();
  const Tensor rows = dense.index_select(0, places[1]);
  const Tensor sent = rows * (dense.dim() == 2 ? values.unsqueeze(1) : values);
  auto sizes = sent.sym_sizes().vec();
  sizes[0] = a.sym_size(0);
  return sent.new_zeros_symint(sizes).index_add(0, places[0], sent);
}

// Forward formulas take views of their operands, which a sparse matrix does not have. This one
// operator has none, and gets its tangent from its backward. Undefined for other operands.
Tensor through_sparse_addmm(ArrayRef<IValue> arguments) {
  const bool adds = arguments.size() > 2;
  const Tensor a = arguments[adds].toTensor(), b = arguments[adds + 1].toTensor();
  const auto times = [](const Tensor& sparse, const Tensor& dense) {
    return at::_sparse_addmm(at::zeros({}, dense.options()), sparse, dense, 0, 1);
  };
  if (a.is_sparse() && a.dim() == 2 && b.layout() == kStrided && b.dim() == 1 && !adds) {
    return times(a, b.unsqueeze(1)).squeeze(1);
  }
  if (a.dim() != 2 || b.dim() != 2 || a.is_sparse() == b.is_sparse()) {
    return {};
  }
  const Tensor product = a.is_sparse() ? times(a, b) : times(b.t(), a.t()).t();
  if (!adds) {
    return product;
  }
  const Scalar beta = arguments[3].toScalar();
  const Tensor scaled = product * arguments[4].toScalar();
  return beta.toComplexDouble() == 0.0 ? scaled : scaled.add(arguments[0].toTensor(), beta);
}

bool any_level(TransformType type) {
  const auto& layers = getDynamicLayerStack();
  return std::any_of(layers.begin(), layers.end(), [&](const auto& l) { return l.key() == type; });
}

bool is_sparse(const IValue& x) {
  return x.isTensor() && x.toTensor().defined() && x.toTensor().layout() != kStrided;
}

bool is_compressed(const IValue& x) {
  return x.isTensor() &&
      (x.toTensor().layout() == kSparseCsr || x.toTensor().layout() == kSparseCsc);
}

} // namespace

void front_mode::product_with_sparse(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto count = op.schema().arguments().size();
  const auto first = stack->end() - static_cast<int64_t>(count);
  if (std::count_if(first, stack->end(), is_sparse) != 1) {
    return dynamicLayerFrontFallback(op, stack);
  }
  auto& matrix = *std::find_if(first, stack->end(), is_sparse);
  if (is_compressed(matrix) && (any_level(TransformType::Grad) || any_level(TransformType::Jvp))) {
    const c10::impl::ExcludeDispatchKeyGuard below_all(DispatchKeySet(
        {DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode}));
    matrix = matrix.toTensor().to_sparse();
  }
  Tensor result;
  const Tensor a = first[0].toTensor(), b = first[1].toTensor();
  if (count == 2 && has_mapped_values(a) && a.dim() == 2 && (b.dim() == 1 || b.dim() == 2) &&
      a.sym_size(1) == b.sym_size(0) && a.dtype() == b.dtype()) {
    result = entry_by_entry(a, b);
  } else if (any_level(TransformType::Jvp) && op.schema().name().rfind("aten::_sparse", 0) != 0) {
    result = through_sparse_addmm(torch::jit::last(*stack, count));
  }
  if (!result.defined()) {
    return dynamicLayerFrontFallback(op, stack);
  }
  torch::jit::drop(*stack, count);
  stack->emplace_back(std::move(result));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("_sparse_addmm", like_eager(sparse_addmm));
  m.impl("sparse_mask", like_eager(sparse_mask));
  m.impl("_sparse_coo_tensor_with_dims_and_tensors", like_eager(from_values));
  for (const char* name : {"_coalesce", "_to_dense", "_values", "values"}) {
    m.impl(name, like_eager(on_all_samples<true>));
  }
  for (const char* name : {"_indices", "indices", "is_coalesced", "sparse_dim"}) {
    m.impl(name, like_eager(on_all_samples<false>));
  }
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  register_composites(
      m, {"_sparse_coo_tensor_unsafe", "_sparse_mm", "coalesce", "sparse_coo_tensor.indices_size"});
}

} // namespace at::functorch
