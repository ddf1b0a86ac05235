#include <ATen/functorch/BatchRulesSamples.h>

namespace at::functorch {
namespace {

int64_t current_level() {
  const auto layer = maybeCurrentDynamicLayer();
  vmap_check_escaped(layer, "vmap");
  return layer->layerId();
}

void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

class InPlace final : public c10::OperatorKernel {
 public:
  explicit InPlace(std::string functional) : functional_(std::move(functional)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet, torch::jit::Stack* stack) {
    const auto first = stack->end() - static_cast<int64_t>(op.schema().arguments().size());
    const Tensor self = first->toTensor();
    // Autograd may save the arguments, and self is about to change.
    const Tensor before = self.clone();
    std::vector<Tensor> others;
    for (auto argument = first; argument != stack->end(); ++argument) {
      if (argument->isTensor() && argument->toTensor().is_same(self)) {
        *argument = before;
      } else if (argument->isTensor()) {
        others.push_back(argument->toTensor());
      }
    }
    check_updatable(op.schema().name().c_str(), self, others);
    find_aten_operator(functional_).callBoxed(stack);
    const Tensor result = torch::jit::pop(*stack).toTensor();
    TORCH_CHECK(
        result.sym_sizes() == self.sym_sizes(), "output with shape ", self.sym_sizes(),
        " doesn't match the broadcast shape ", result.sym_sizes());
    TORCH_CHECK(
        c10::canCast(result.scalar_type(), self.scalar_type()), "result type ",
        result.scalar_type(), " can't be cast to the desired output type ", self.scalar_type());
    stack->emplace_back(self.copy_(result));
  }

 private:
  std::string functional_;
};

} // namespace

bool is_mapped(const Tensor& t) {
  return t.defined() && isBatchedAtLevel(t, current_level());
}

void check_all(const Tensor& condition, const char* message) {
  at::_assert_async(at::_is_all_true(condition), message);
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

torch::CppFunction composite_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&run_composite>();
}

torch::CppFunction in_place_kernel(std::string functional) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<InPlace>(std::move(functional)));
}

c10::OperatorHandle find_aten_operator(const std::string& name) {
  const auto dot = name.find('.');
  const auto overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + name.substr(0, dot)).c_str(), overload.c_str());
}

} // namespace at::functorch
