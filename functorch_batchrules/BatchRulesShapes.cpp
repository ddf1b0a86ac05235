#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesSamples.h>

// Views, their copying variants, and operators that only move elements.

namespace at::functorch {
namespace {

// Runs foo_copy as foo, then clones.
void view_then_clone(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& [name, overload] = op.operator_name();
  const auto view = name.substr(0, name.size() - std::strlen("_copy"));
  c10::Dispatcher::singleton().findSchemaOrThrow(view.c_str(), overload.c_str()).callBoxed(stack);
  const auto clone = [](const Tensor& t) { return t.clone(MemoryFormat::Contiguous); };
  auto& result = stack->back();
  result = result.isTensor() ? IValue(clone(result.toTensor()))
                             : IValue(c10::fmap(result.toTensorVector(), clone));
}

Tensor view_dtype(const Tensor& self, ScalarType dtype) {
  TORCH_CHECK(
      self.dim() > 0 || self.element_size() == static_cast<int64_t>(elementSize(dtype)),
      "self.dim() cannot be 0 to view ", self.scalar_type(), " as ", dtype,
      " (different element sizes)");
  return with_batch_dim([&](const Tensor& all) { return all.view(dtype); }, self);
}

// The length of the result depends on the data, so all samples must agree on it.
Tensor argwhere(const Tensor& self) {
  const auto run = [](const Tensor& all) {
    const auto found = at::argwhere(all);
    const auto samples = all.size(0);
    const auto each = samples > 0 ? found.size(0) / samples : 0;
    check_all(
        all.unsqueeze(-1).flatten(1).ne(0).sum(1).eq(each),
        "vmap: argwhere has a dynamic shape, and the number of nonzero elements differs between "
        "samples. Use nonzero_static");
    return found.slice(1, 1).unflatten(0, {samples, each});
  };
  return with_batch_dim(run, self);
}

// An empty result does not depend on the tolerance, which the rule for its parts assumes.
Tensor pinv(const Tensor& self, const Tensor& rcond, bool hermitian) {
  return self.sym_numel() == 0 ? at::linalg_pinv(self, 0.0, hermitian)
                               : native::linalg_pinv(self, rcond, hermitian);
}

Tensor roll(const Tensor& self, SymIntArrayRef shifts, IntArrayRef dims) {
  if (dims.empty()) {
    return at::roll_symint(self.flatten(), shifts, 0).reshape_as(self);
  }
  TORCH_CHECK_INDEX(
      self.dim() > 0, "Dimension specified as ", dims[0], " but tensor has no dimensions");
  const auto physical =
      c10::fmap(dims, [&](int64_t d) { return maybe_wrap_dim(d, self.dim()) + 1; });
  return with_batch_dim([&](auto all) { return at::roll_symint(all, shifts, physical); }, self);
}

template <bool lower>
Tensor triangle(const Tensor& self, const c10::SymInt& diagonal) {
  TORCH_CHECK(
      self.dim() >= 2, lower ? "tril" : "triu", ": input tensor must have at least 2 dimensions");
  const auto k = diagonal.guard_int(__FILE__, __LINE__);
  return with_batch_dim([&](const Tensor& all) { return lower ? all.tril(k) : all.triu(k); }, self);
}

} // namespace

Tensor front_mode::pad_sequence(
    TensorList sequences,
    bool batch_first,
    double value,
    std::string_view side) {
  TORCH_CHECK(!sequences.empty(), "received an empty list of sequences");
  TORCH_CHECK(
      side == "left" || side == "right",
      "Expected padding_side to be one of left or right, but got ", side, ".");
  TORCH_CHECK(sequences[0].dim() > 0, "pad_sequence: expected sequences of at least one dimension");
  c10::SymInt longest = 0;
  for (const auto& sequence : sequences) {
    longest = longest.max(sequence.sym_size(0));
  }
  const auto padded = c10::fmap(sequences, [&](const Tensor& sequence) {
    SymDimVector amounts(2 * sequence.dim(), 0);
    amounts[amounts.size() - (side == "left" ? 2 : 1)] = longest - sequence.sym_size(0);
    return at::constant_pad_nd_symint(sequence.to(sequences[0].options()), amounts, value);
  });
  return at::stack(padded, batch_first ? 0 : 1);
}

Tensor front_mode::vander(const Tensor& x, std::optional<int64_t> N, bool increasing) {
  TORCH_CHECK(x.dim() == 1, "x must be a one-dimensional tensor.");
  TORCH_CHECK(N.value_or(0) >= 0, "N must be non-negative.");
  const auto first =
      at::arange(N ? c10::SymInt(*N) : x.sym_size(0), x.options().dtype(kLong)).eq(0);
  const auto powers = at::where(first, 1, x.unsqueeze(1)).cumprod(1);
  return increasing ? powers : powers.flip(1);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  for (const char* name :
       {"_conj_copy", "detach_copy", "permute_copy", "select_copy.int", "slice_copy.Tensor",
        "split_copy.Tensor", "squeeze_copy", "squeeze_copy.dim", "squeeze_copy.dims", "t_copy",
        "transpose_copy.int", "unbind_copy.int", "unsqueeze_copy", "view_as_complex_copy",
        "view_as_real_copy", "view_copy.dtype"}) {
    m.impl(name, like_eager(view_then_clone, Autocast::Parts));
  }
  m.impl("view.dtype", like_eager(view_dtype));
  m.impl("roll", like_eager(roll));
  m.impl("tril", like_eager(triangle<true>));
  m.impl("triu", like_eager(triangle<false>));
  OP_DECOMPOSE(_chunk_cat);
  m.impl("unsafe_split_with_sizes", ATEN_FN(split_with_sizes));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("linalg_pinv.rcond_tensor", like_eager(pinv, Autocast::Parts));
  m.impl("argwhere", like_eager(argwhere));
  for (const char* name :
       {"chain_matmul", "chalf", "column_stack", "conj", "diagflat", "flatten_dense_tensors",
        "linalg_cond.p_str", "linalg_matrix_rank", "linalg_matrix_rank.tol_tensor",
        "matrix_exp_backward", "moveaxis.int", "narrow.Tensor", "nonzero_numpy", "to_dense",
        "to_dense_backward", "unflatten_dense_tensors"}) {
    m.impl(name, composite_kernel());
  }
}

} // namespace at::functorch
