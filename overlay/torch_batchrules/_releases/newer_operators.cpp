// Rules for operators that are newer than the pin.

#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/functorch/BatchRulesHiddenDraws.h>

namespace at::functorch {
namespace {

// For reductions whose schemas begin with self, and have `dim` and `keepdim`.
void reduction(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<int64_t>(op.schema().arguments().size());
  auto& dim = first[op.schema().argumentIndexWithName("dim").value()];
  const auto self = first->toTensor();
  const auto x = pad_rank(self, 1);
  auto dims = dim.isNone() ? DimVector() : dim.toDimVector();
  if (dims.empty()) {
    dims = DimVector(range(0, x.dim()));
  }
  dim = c10::fmap(dims, [&](int64_t d) { return maybe_wrap_dim(d, x.dim()) + 1; });
  const auto run = [&](const Tensor& all) {
    *first = all;
    op.callBoxed(stack);
    return torch::jit::pop(*stack).toTensor();
  };
  const auto result = with_batch_dim(run, x);
  stack->emplace_back(self.dim() == 0 ? result.squeeze() : result);
}

// For upsampling and its backward, whose first argument is their only tensor.
void upsample(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<int64_t>(op.schema().arguments().size());
  const auto run = [&](const Tensor& images) {
    *first = images;
    if (const auto at = op.schema().argumentIndexWithName("input_size")) {
      auto size = first[*at].toSymIntVector();
      size.at(0) = images.sym_size(0);
      first[*at] = size;
    }
    op.callBoxed(stack);
    return torch::jit::pop(*stack).toTensor();
  };
  auto result = with_folded(run, Tensor(first->toTensor()));
  stack->emplace_back(std::move(result));
}

// _grouped_mm wants its rows aligned.
Tensor aligned_rows(const Tensor& t) {
  const auto length = t.sym_size(-1);
  return at::constant_pad_nd_symint(t, {0, (16 - length % 16) % 16})
      .contiguous()
      .narrow_symint(-1, 0, length);
}

int64_t repeated_weights(TensorList tensors) {
  const bool interleaves = tensors.size() == 3 && tensors[0].dim() == 2 && tensors[1].dim() == 3 &&
      !is_mapped(tensors[1]) && !is_mapped(tensors[2]);
  return interleaves ? 0 : shared_elements(tensors);
}

// A matrix is cut into groups at `offs`, and a stack has a matrix for each group.
Tensor grouped_mm(
    const Tensor& a,
    const Tensor& b,
    const std::optional<Tensor>& offs,
    const std::optional<Tensor>& bias,
    std::optional<ScalarType> type) {
  const Tensor ends = offs.value_or(Tensor());
  TORCH_CHECK(
      !bias.value_or(Tensor()).defined() && (a.dim() == 2 || a.dim() == 3) &&
          (b.dim() == 2 || b.dim() == 3) && ends.defined() == (a.dim() == 2 || b.dim() == 2),
      "grouped_mm: expected matrices or stacks, offsets for a matrix, and no bias");
  const auto product = [&](const Tensor& x, const Tensor& y, const std::optional<Tensor>& cuts) {
    // Along the cut, the groups of two matrices start at any column.
    const Tensor left = x.dim() == 2 && y.dim() == 2 ? aligned_rows(x.mT()).mT() : aligned_rows(x);
    torch::jit::Stack stack{left, aligned_rows(y), cuts, IValue(), type};
    find_aten_operator("_grouped_mm").callBoxed(&stack);
    return stack[0].toTensor();
  };
  if (!ends.defined()) {
    return with_folded([&](const Tensor& x, const Tensor& y) { return product(x, y, {}); }, a, b);
  }
  if (a.dim() == 2 && b.dim() == 3 && !is_mapped(b) && !is_mapped(ends)) {
    const auto interleaved = [&](const Tensor& x) {
      return product(x.transpose(0, 1).flatten(0, 1), b, ends * x.sym_size(0))
          .unflatten_symint(0, {x.sym_size(1), x.sym_size(0)})
          .transpose(0, 1);
    };
    return with_batch_dim(interleaved, a);
  }
  // The samples become further groups. What lies beyond a last offset must not join a sum.
  const auto in_a_row = [&](const Tensor& x, const Tensor& y, const Tensor& own) {
    const auto samples = x.sym_size(0),
               length = y.dim() == 4 ? x.sym_size(1) : y.sym_size(x.dim() == 4 ? 2 : 1);
    const Tensor starts = at::arange(samples, own.options()).unsqueeze(1) * length;
    if (x.dim() == 3 && y.dim() == 3) {
      const Tensor cuts = at::cat({own + starts, starts + length}, 1).flatten();
      return product(x.transpose(0, 1).flatten(1), y.flatten(0, 1), cuts)
          .unflatten_symint(0, {samples, own.sym_size(1) + 1})
          .slice(1, 0, -1);
    }
    const bool rows = x.dim() == 3;
    const Tensor all = product(
        x.flatten(0, 1), rows ? y.flatten(0, 1) : y.transpose(0, 1).flatten(1),
        (own + starts).flatten());
    return all.unflatten_symint(!rows, {samples, length}).movedim(!rows, 0);
  };
  return with_batch_dim(in_a_row, a, b, ends);
}

// On any GPU, ctc_loss asks whether to use MIOpen's kernel, which has no rule.
void never_miopen(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(false);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("_grouped_mm", in_groups(grouped_mm, repeated_weights));
  m.impl("hash_tensor", like_eager(reduction));
  m.impl("linalg__powsum", like_eager(reduction));
  m.impl("_upsample_lanczos2d_aa", like_eager(upsample));
  m.impl("_upsample_lanczos2d_aa_backward", like_eager(upsample));
  for (const char* name : {"_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<never_miopen>());
  }
}

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  for (const char* name :
       {"_cudnn_attention_forward", "_flash_attention_forward.quantized",
        "_scaled_dot_product_flash_attention.quantized"}) {
    m.impl(name, fused_draws());
  }
  for (const char* name :
       {"rand_like.generator", "randint_like.Tensor", "randint_like.Tensor_generator",
        "randint_like.generator", "randint_like.low_generator_dtype", "randn_like.generator"}) {
    m.impl(name, draws_by_parts());
  }
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  m.impl("_upsample_lanczos2d_aa.vec", composite_kernel());
}

} // namespace at::functorch
