#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>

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

Tensor unfold_backward(
    const Tensor& grad,
    SymIntArrayRef input_sizes,
    int64_t dim,
    int64_t size,
    int64_t step) {
  if (input_sizes.empty()) {
    return grad.sum();
  }
  dim = maybe_wrap_dim(dim, static_cast<int64_t>(input_sizes.size()));
  const auto run = [&](const Tensor& g) {
    return at::unfold_backward_symint(g, prepend(g.sym_size(0), input_sizes), dim + 1, size, step);
  };
  return with_batch_dim(run, grad);
}

// The length of the result depends on the data, so all samples must agree on it.
Tensor repeat_interleave(const Tensor& repeats, std::optional<c10::SymInt> output_size) {
  TORCH_CHECK(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat");
  const auto run = [&](const Tensor& all) {
    const auto samples = all.sym_size(0);
    const auto totals = all.sum(1);
    if (output_size) {
      check_all(
          totals.eq(*output_size), "repeat_interleave: output_size is not the sum of repeats");
    } else {
      check_all(
          totals.eq(totals.slice(0, 0, 1)),
          "vmap: repeat_interleave needs repeats that have the same sum in every sample");
    }
    const auto flat = at::repeat_interleave_symint(
        all.flatten(), output_size ? std::optional(*output_size * samples) : std::nullopt);
    const auto length = output_size.value_or(flat.sym_size(0) / samples.max(1));
    return flat.view_symint({samples, length}).remainder(all.sym_size(1).max(1));
  };
  return with_batch_dim(run, repeats);
}

Tensor neg_view(const Tensor& self) {
  return with_batch_dim([](const Tensor& all) { return all._neg_view(); }, self);
}

} // namespace

std::vector<Tensor> front_mode::tensor_split(const Tensor& self, const Tensor& where, int64_t dim) {
  if (where.dim() != 1 || where.scalar_type() != kLong || !where.is_cpu()) {
    return native::tensor_split(self, where, dim);
  }
  const auto indices = c10::fmap(where.unbind(), [](const Tensor& t) { return t.item<int64_t>(); });
  return self.tensor_split(indices, dim);
}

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
    // constant_pad_nd would refuse a sequence whose steps are empty.
    auto shape = sequence.sym_sizes().vec();
    shape.at(0) = longest - shape.at(0);
    const auto steps = sequence.to(sequences[0].options());
    const auto filler = at::full({}, value, steps.options()).expand_symint(shape);
    return side == "left" ? at::cat({filler, steps}) : at::cat({steps, filler});
  });
  return at::stack(padded, batch_first ? 0 : 1);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("_neg_view", like_eager(neg_view));
  for (const char* name :
       {"_conj_copy", "detach_copy", "permute_copy", "select_copy.int", "slice_copy.Tensor",
        "split_copy.Tensor", "squeeze_copy", "squeeze_copy.dim", "squeeze_copy.dims", "t_copy",
        "transpose_copy.int", "unbind_copy.int", "unsqueeze_copy", "view_as_complex_copy",
        "view_as_real_copy", "view_copy.dtype"}) {
    m.impl(name, like_eager(view_then_clone, Autocast::Parts));
  }
  m.impl("view.dtype", like_eager(view_dtype));
  m.impl("unfold_backward", like_eager(unfold_backward));
  m.impl("repeat_interleave.Tensor", like_eager(repeat_interleave));
  OP_DECOMPOSE(_chunk_cat);
  m.impl("unsafe_split_with_sizes", ATEN_FN(split_with_sizes));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  register_composites(
      m,
      {"column_stack", "conj", "diagflat", "flatten_dense_tensors", "moveaxis.int", "narrow.Tensor",
       "unflatten_dense_tensors"});
}

} // namespace at::functorch
