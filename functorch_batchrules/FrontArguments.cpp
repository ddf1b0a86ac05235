#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/FrontArguments.h>
#include <ATen/functorch/TensorWrapper.h>

#include <algorithm>
#include <string_view>
#include <unordered_set>

namespace at::functorch {
namespace {

// These functions run for every argument of every call, so they ask the dispatch keys first.
bool is_grad_wrapper(const Tensor& tensor) {
  return tensor.key_set().has(DispatchKey::FuncTorchGradWrapper);
}

// What the tensor's outermost wrapper holds, or null for a plain tensor.
const Tensor* wrapped_value(const Tensor& tensor) {
  if (is_grad_wrapper(tensor)) {
    return &static_cast<const TensorWrapper*>(tensor.unsafeGetTensorImpl())->value();
  }
  const auto* batched = maybeGetBatchedImpl(tensor);
  return batched ? &batched->value() : nullptr;
}

bool is_dead(const Tensor& tensor) {
  return is_grad_wrapper(tensor) && !maybeGetTensorWrapper(tensor)->is_alive();
}

bool has_nested_dead_wrappers(const Tensor& tensor) {
  for (const Tensor* layer = &tensor; layer; layer = wrapped_value(*layer)) {
    if (is_grad_wrapper(*layer) && is_dead(*wrapped_value(*layer)) && is_dead(*layer)) {
      return true;
    }
  }
  return false;
}

// A dead wrapper is inside a live one if it was the argument of a transform. That live wrapper is
// changed in place, since it carries the autograd history. Only this thread can be using it.
Tensor without_dead_wrappers(Tensor tensor) {
  for (Tensor* layer = &tensor; layer; layer = const_cast<Tensor*>(wrapped_value(*layer))) {
    while (is_dead(*layer)) {
      *layer = Tensor(*wrapped_value(*layer));
    }
  }
  return tensor;
}

bool holds_nested_dead_wrappers(const IValue& value) {
  return value.isTensor() && has_nested_dead_wrappers(value.toTensor());
}

void remove_dead_wrappers(IValue& argument) {
  if (holds_nested_dead_wrappers(argument)) {
    argument = without_dead_wrappers(argument.toTensor());
  } else if (argument.isList()) {
    const auto elements = argument.toListRef();
    if (std::any_of(elements.begin(), elements.end(), holds_nested_dead_wrappers)) {
      auto list = argument.toList().copy();
      for (const auto i : c10::irange(list.size())) {
        IValue element = list.get(i);
        remove_dead_wrappers(element);
        list.set(i, std::move(element));
      }
      argument = std::move(list);
    }
  }
}

bool is_mapped_cpu_number(const IValue& value) {
  if (!value.isTensor()) {
    return false;
  }
  const Tensor& tensor = value.toTensor();
  if (!tensor.defined() || !tensor.is_cpu() || tensor.dim() != 0) {
    return false;
  }
  const Tensor* layer = &tensor;
  while (layer && !isBatchedTensor(*layer)) {
    layer = wrapped_value(*layer);
  }
  return layer != nullptr;
}

bool is_on_a_device(const IValue& value) {
  return value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu();
}

// Other operators refuse such a tensor, or need it on the CPU, as attention does its seed.
bool takes_cpu_numbers(const c10::OperatorHandle& op) {
  // These lack the pointwise tag on some of their overloads.
  // clang-format off
  static const std::unordered_set<std::string_view> untagged = {
      "__and__", "__iand__", "__ilshift__", "__ior__", "__irshift__", "__ixor__", "__lshift__",
      "__or__", "__rshift__", "__xor__", "arctan2", "clip", "copysign", "divide", "eq", "fill",
      "floor_divide", "gcd", "ge", "greater", "greater_equal", "gt", "heaviside", "index_fill",
      "index_put", "isclose", "lcm", "le", "less", "less_equal", "lt", "masked_fill", "multiply",
      "ne", "not_equal", "rsub", "subtract", "true_divide", "where"};
  // clang-format on
  constexpr std::string_view prefix = "aten::";
  const std::string_view name = op.schema().name();
  if (op.hasTag(Tag::pointwise) || name.substr(0, prefix.size()) != prefix) {
    return op.hasTag(Tag::pointwise);
  }
  const auto base = name.substr(prefix.size());
  const bool is_in_place = base.back() == '_';
  return untagged.count(base) || (is_in_place && untagged.count(base.substr(0, base.size() - 1)));
}

void move_mapped_cpu_numbers(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto& parameters = op.schema().arguments();
  const auto first = stack.end() - static_cast<std::ptrdiff_t>(parameters.size());
  const auto on_device = std::find_if(first, stack.end(), is_on_a_device);
  if (on_device == stack.end() || std::none_of(first, stack.end(), is_mapped_cpu_number) ||
      !takes_cpu_numbers(op)) {
    return;
  }
  const auto device = on_device->toTensor().device();
  for (auto argument = first; argument != stack.end(); ++argument) {
    const auto* alias = parameters[argument - first].alias_info();
    if (is_mapped_cpu_number(*argument) && !(alias && alias->isWrite())) {
      *argument = argument->toTensor().to(device);
    }
  }
}

} // namespace

void prepare_arguments(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto count = static_cast<std::ptrdiff_t>(op.schema().arguments().size());
  std::for_each(stack->end() - count, stack->end(), remove_dead_wrappers);
  move_mapped_cpu_numbers(op, *stack);
}

} // namespace at::functorch
