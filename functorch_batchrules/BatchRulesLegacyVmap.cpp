#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/irange.h>
#include <torch/library.h>

// These come last: they declare names that would make functorch's headers ambiguous.
#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/LegacyVmapTransforms.h>

// torch.autograd.grad(is_grads_batched=True) runs on the older vmap, which has few rules of its own
// and loops over samples for the rest. This lends it functorch's rules.

namespace at::functorch {
namespace {

void with_functorch_rule(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->size() - op.schema().arguments().size();
  const IValue self = (*stack)[first];
  std::vector<size_t> positions;
  std::vector<Tensor> batched;
  for (const auto i : c10::irange(first, stack->size())) {
    if ((*stack)[i].isTensor() && at::isBatchedTensor((*stack)[i].toTensor())) {
      positions.push_back(i);
      batched.push_back((*stack)[i].toTensor());
    }
  }
  TORCH_CHECK(!batched.empty(), "vmap: ", op.schema().name(), " cannot map over a list of tensors");
  const auto views = at::MultiBatchVmapTransform::logicalToPhysical(batched);
  const Tensor& physical = views[0].tensor();

  // One functorch level for each of the leading batch dimensions.
  std::vector<int64_t> levels;
  const auto leave_levels = c10::make_scope_exit([&] {
    for (; !levels.empty(); levels.pop_back()) {
      popDynamicLayerAndDeleteMetadata();
    }
  });
  for (const auto dim : c10::irange(views[0].numBatchDims())) {
    levels.push_back(initAndPushDynamicLayer(
        TransformType::Vmap, physical.sym_size(dim), RandomnessType::Error));
  }
  for (const auto i : c10::irange(positions.size())) {
    Tensor t = views[i].tensor();
    for (const auto level : levels) {
      t = functorch::addBatchDim(t, 0, level);
    }
    (*stack)[positions[i]] = std::move(t);
  }

  op.callBoxed(stack);
  if (isInplaceOp(op.schema())) {
    (*stack)[first] = self;
    return;
  }

  const auto for_each_result = [&](const auto& f) {
    const auto apply = [&](const Tensor& t) { return t.defined() ? f(t) : t; };
    for (const auto i : c10::irange(first, stack->size())) {
      IValue& result = (*stack)[i];
      result = result.isTensorList() ? IValue(c10::fmap(result.toTensorVector(), apply))
                                     : IValue(apply(result.toTensor()));
    }
  };
  while (!levels.empty()) {
    const auto level = levels.back();
    levels.pop_back();
    popDynamicLayerAndDeleteMetadata();
    for_each_result([&](const Tensor& t) {
      const auto [value, bdim] = unwrapTensorAtLevel(t, level);
      if (bdim) {
        return value.movedim(*bdim, 0);
      }
      auto sizes = value.sym_sizes().vec();
      sizes.insert(sizes.begin(), physical.sym_size(static_cast<int64_t>(levels.size())));
      return value.expand_symint(sizes).clone();
    });
  }
  for_each_result([&](const Tensor& t) { return views[0].getPhysicalToLogicalMap().apply(t); });
}

} // namespace

// What the backward passes of recurrent layers and packed sequences need.
TORCH_LIBRARY_IMPL(aten, Batched, m) {
  for (const char* name :
       {"_cudnn_rnn_backward",
        "_pack_padded_sequence_backward",
        "_rnn_cell_hvp",
        "_rnn_linear_scan",
        "_rnn_weight_grad",
        "_thnn_differentiable_gru_cell_backward",
        "_thnn_differentiable_lstm_cell_backward",
        "_thnn_fused_gru_cell_backward",
        "_thnn_fused_lstm_cell_backward",
        "add_.Tensor",
        "copy_",
        "flatten.using_ints",
        "gather",
        "gather_backward",
        "index_select",
        "index_select_backward",
        "matmul",
        "mkldnn_rnn_layer_backward",
        "tanh_backward",
        "unflatten.int",
        "zeros_like"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<with_functorch_rule>());
  }
}

} // namespace at::functorch
