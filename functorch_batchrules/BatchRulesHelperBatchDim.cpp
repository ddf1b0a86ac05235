#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {
namespace {

int64_t current_level() {
  const auto layer = maybeCurrentDynamicLayer();
  vmap_check_escaped(layer, "vmap");
  return layer->layerId();
}

void copy_result_of(
    const std::string& functional,
    bool casts,
    const c10::OperatorHandle& op,
    torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<int64_t>(op.schema().arguments().size());
  const Tensor self = first->toTensor();
  check_updatable(
      op.schema().name().c_str(), self,
      tensors_among(torch::jit::last(*stack, op.schema().arguments().size())));
  // Autograd may save the other arguments, and self is about to change.
  for (auto other = first + 1; other != stack->end(); ++other) {
    if (other->isTensor() && other->toTensor().is_same(self)) {
      *other = self.clone();
    }
  }
  find_aten_operator(functional).callBoxed(stack);
  const Tensor result = torch::jit::pop(*stack).toTensor();
  TORCH_CHECK(
      result.sym_sizes() == self.sym_sizes(), "output with shape ", self.sym_sizes(),
      " doesn't match the broadcast shape ", result.sym_sizes());
  const auto from = result.scalar_type(), to = self.scalar_type();
  TORCH_CHECK(
      from == to || (casts && c10::canCast(from, to)), "result type ", from,
      " can't be cast to the desired output type ", to);
  stack->emplace_back(self.copy_(result));
}

} // namespace

bool is_mapped(const Tensor& t) {
  return t.defined() && isBatchedAtLevel(t, current_level());
}

bool is_tracked(const Tensor& t) {
  if (const auto* batched = maybeGetBatchedImpl(t)) {
    return is_tracked(batched->value());
  }
  return t.key_set().has_any(
             DispatchKeySet({DispatchKey::FuncTorchGradWrapper, DispatchKey::Functionalize})) ||
      t.requires_grad() || t._fw_grad(/*level=*/0).defined();
}

void check_all(const Tensor& condition, const char* message) {
  // An assertion that fails on an accelerator cannot be caught, and ends its context.
  const Tensor holds = at::_is_all_true(condition);
  at::_assert_async(holds.is_meta() ? holds : holds.cpu(), message);
}

void check_updatable(const char* name, const Tensor& self, TensorList others) {
  if (!is_mapped(self) && std::any_of(others.begin(), others.end(), is_mapped)) {
    vmapIncompatibleInplaceError(name);
  }
}

Samples::Samples(TensorList tensors) {
  const auto mapped = std::find_if(tensors.begin(), tensors.end(), is_mapped);
  if (mapped != tensors.end()) {
    level_ = current_level();
    const auto [value, bdim] = unwrapTensorAtLevel(*mapped, *level_);
    size_ = value.sym_size(*bdim);
  }
}

Tensor Samples::stacked(const Tensor& logical) const {
  if (!is_mapped(logical)) {
    return logical.defined() ? ensure_has_bdim(logical, false, size_) : logical;
  }
  const auto [value, bdim] = unwrapTensorAtLevel(logical, *level_);
  return moveBatchDimToFront(value, bdim);
}

Tensor Samples::logical(const Tensor& stacked) const {
  return level_ ? makeBatched(stacked, 0, *level_) : stacked.squeeze(0);
}

SymDimVector prepend(c10::SymInt size, SymIntArrayRef sizes) {
  SymDimVector result{std::move(size)};
  result.append(sizes.begin(), sizes.end());
  return result;
}

Tensor pad_rank(Tensor t, int64_t rank) {
  while (t.dim() < rank) {
    t = t.unsqueeze(0);
  }
  return t;
}

torch::CppFunction through_copy(std::string functional, bool casts) {
  const auto rule = [functional = std::move(functional), casts](
                        const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    copy_result_of(functional, casts, op, stack);
  };
  return in_groups(rule, elements_of_self);
}

c10::OperatorHandle find_aten_operator(const std::string& name) {
  const auto dot = name.find('.');
  const auto overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + name.substr(0, dot)).c_str(), overload.c_str());
}

} // namespace at::functorch
