#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/functorch/TensorWrapper.h>

// Sparse tensors with one pattern for all samples. Where they have their own values, as gradients
// do, they are one COO tensor with the samples as its last dimension, which is a dense one.

namespace at::functorch {
namespace {

// Returns whether the innermost vmap maps a sparse tensor's values, but not its indices.
bool has_one_pattern(const Tensor& t) {
  const auto* batched = maybeGetBatchedImpl(t);
  return is_mapped(t) && t.is_sparse() && batched->bdim() == t.dim() &&
      batched->bdim() >= batched->value().sparse_dim();
}

// The samples of a mapped tensor along its last dimension.
Tensor samples_last(const Tensor& logical) {
  const auto* batched = maybeGetBatchedImpl(logical);
  const auto& all = batched->value();
  return batched->bdim() == logical.dim() ? all : all.movedim(batched->bdim(), -1);
}

void map_last_dim(IValue& result) {
  const Tensor all = result.toTensor();
  result = makeBatched(all, all.dim() - 1, maybeCurrentDynamicLayer()->layerId());
}

void sparse_addmm(const RuleCall& call) {
  const Tensor self = call[0].toTensor(), sparse = call[1].toTensor(), dense = call[2].toTensor();
  if (is_mapped(sparse) || sparse.dim() != 2 || dense.dim() != 2 || dense.layout() != kStrided ||
      self.layout() != kStrided || self.dtype() != dense.dtype() ||
      !(is_mapped(self) || is_mapped(dense)) ||
      !is_expandable_to(self.sym_sizes(), {sparse.sym_size(0), dense.sym_size(1)})) {
    return call.run_rule();
  }
  const Scalar beta = call[3].toScalar(), alpha = call[4].toScalar();
  const auto times = [&](const Tensor& columns) {
    return at::_sparse_addmm(at::zeros({}, columns.options()), sparse, columns, 0, alpha);
  };
  const auto side_by_side = [&](const Tensor& all) {
    return times(all.transpose(0, 1).flatten(1))
        .unflatten_symint(1, {all.sym_size(0), all.sym_size(2)})
        .transpose(0, 1)
        .contiguous();
  };
  const Tensor product = is_mapped(dense) ? with_batch_dim(side_by_side, dense) : times(dense);
  torch::jit::drop(*call.stack, 5);
  // A factor of zero hides even a NaN.
  call.stack->emplace_back(beta.toComplexDouble() == 0.0 ? product : product.add(self, beta));
}

void sparse_mask(const RuleCall& call) {
  const Tensor self = call[0].toTensor(), mask = call[1].toTensor();
  const bool mapped = is_mapped(self);
  if (!mask.is_sparse() || self.sym_sizes() != mask.sym_sizes() ||
      (is_mapped(mask) ? !has_one_pattern(mask) : !mapped) ||
      (mapped && self.layout() != kStrided && !has_one_pattern(self))) {
    return call.run_rule();
  }
  const Tensor places = mask._indices();
  const bool is_coalesced = mask.is_coalesced();
  auto entries = mask._values().sym_sizes().vec();
  const c10::impl::ExcludeDispatchKeyGuard below(DispatchKey::FuncTorchBatched);
  const Tensor all = mapped ? samples_last(self) : self;
  if (mapped) {
    entries.push_back(all.sym_size(-1));
  }
  torch::jit::drop(*call.stack, 2);
  call.stack->emplace_back(all.sparse_mask(at::_sparse_coo_tensor_unsafe_symint(
      places, at::ones_symint(entries, mask.options().layout(kStrided)), all.sym_sizes(),
      mask.options(), is_coalesced)));
  if (mapped) {
    map_last_dim(call.stack->back());
  }
}

// Runs the operator on all samples of its first argument. kKeeps: its result has their dimension.
template <bool kKeeps>
void on_all_samples(const RuleCall& call) {
  const bool mapped = is_mapped(call[0].toTensor());
  if (mapped && !has_one_pattern(call[0].toTensor())) {
    return call.run_rule();
  }
  const c10::impl::ExcludeDispatchKeyGuard below(DispatchKey::FuncTorchBatched);
  if (mapped) {
    call[0] = samples_last(call[0].toTensor());
  }
  call.op.callBoxed(call.stack);
  if (kKeeps && mapped) {
    map_last_dim(call.stack->back());
  }
}

void from_values(const RuleCall& call) {
  auto& values = *call.find("values");
  if (is_mapped(call.find("indices")->toTensor()) || !is_mapped(values.toTensor())) {
    return call.run_rule();
  }
  const c10::impl::ExcludeDispatchKeyGuard below(DispatchKey::FuncTorchBatched);
  const Tensor all = samples_last(values.toTensor()).contiguous();
  auto sizes = call.find("size")->toSymIntVector();
  sizes.push_back(all.sym_size(-1));
  values = all;
  *call.find("size") = sizes;
  *call.find("dense_dim") = all.dim() - 1;
  call.op.callBoxed(call.stack);
  map_last_dim(call.stack->back());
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

// Samples with their own patterns are left to vmap's fallback.
TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  m.impl("_sparse_addmm", before_rule<sparse_addmm>());
  m.impl("_sparse_coo_tensor_with_dims_and_tensors", before_rule<from_values>());
  m.impl("sparse_mask", before_rule<sparse_mask>());
  for (const char* name : {"_coalesce", "_to_dense", "_values", "values"}) {
    m.impl(name, before_rule<on_all_samples<true>>());
  }
  for (const char* name : {"_indices", "indices", "is_coalesced", "sparse_dim"}) {
    m.impl(name, before_rule<on_all_samples<false>>());
  }
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  register_composites(
      m, {"_sparse_coo_tensor_unsafe", "_sparse_mm", "coalesce", "sparse_coo_tensor.indices_size"});
}

} // namespace at::functorch
