#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/functorch/VmapRunState.h>

// See NOTE [ Runs of a vmap ]

namespace at::functorch::runs {

std::list<Run>& runs_of_this_thread() {
  thread_local std::list<Run> runs;
  return runs;
}

Run& run_at(int64_t level) {
  auto& runs = runs_of_this_thread();
  const auto& layers = getDynamicLayerStack();
  const bool is_left = level > static_cast<int64_t>(layers.size());
  for (auto run = runs.begin(); run != runs.end(); ++run) {
    if (is_left ? run->level == level
                : run->is_alive == layers[level - 1].interpreter().is_alive_ptr()) {
      runs.splice(runs.begin(), runs, run);
      return *run;
    }
  }
  const auto& is_alive = layers.at(level - 1).interpreter().is_alive_ptr();
  runs.remove_if([](const Run& run) { return !*run.is_alive; });
  auto& run = runs.emplace_front();
  run.is_alive = is_alive;
  run.level = level;
  return run;
}

c10::SmallVector<Run*, 4> running() {
  c10::SmallVector<Run*, 4> found;
  for (const auto& layer : getDynamicLayerStack()) {
    if (layer.key() == TransformType::Vmap) {
      found.push_back(&run_at(layer.layerId()));
    }
  }
  return found;
}

Stack tell(const char* event, int64_t level, const Stack& details) {
  const auto op = c10::Dispatcher::singleton().findSchema({"_vmap::event", ""});
  if (!op) {
    return {};
  }
  c10::impl::GenericList list(c10::AnyType::get());
  list.reserve(details.size());
  for (const auto& detail : details) {
    list.push_back(detail);
  }
  Stack stack{event, level, list};
  op->redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return stack[0].toListRef().vec();
}

Stack describe_call(const OperatorHandle& op, ArrayRef<IValue> arguments) {
  Stack details{op.schema().name(), op.schema().overload_name()};
  for (const auto& argument : arguments) {
    // Python gets a wrapped number as a number, which it cannot read from a transform's wrapper.
    const bool is_number = argument.isTensor() && argument.toTensor().defined() &&
        argument.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    details.push_back(is_number ? IValue(plain(argument.toTensor())) : argument);
  }
  return details;
}

namespace {

// The tensor one wrapper down, or null.
const Tensor* wrapped_by(const Tensor& tensor) {
  if (const auto* batched = maybeGetBatchedImpl(tensor)) {
    return &batched->value();
  }
  const auto* wrapper = maybeGetTensorWrapper(tensor);
  return wrapper ? &wrapper->value() : nullptr;
}

} // namespace

const Tensor& plain(const Tensor& tensor) {
  const Tensor* inner = wrapped_by(tensor);
  return inner ? plain(*inner) : tensor;
}

Memory memory_of(const Tensor& tensor) {
  const auto* impl = plain(tensor).unsafeGetTensorImpl();
  const Memory storage = impl->unsafe_storage().unsafeGetStorageImpl();
  return storage ? storage : impl;
}

bool is_mapped_at(const Tensor& tensor, int64_t level) {
  for (const Tensor* layer = &tensor; layer; layer = wrapped_by(*layer)) {
    if (const auto* batched = maybeGetBatchedImpl(*layer); batched && batched->level() == level) {
      return true;
    }
  }
  return false;
}

bool is_strided(const Tensor& tensor) {
  const auto& inner = plain(tensor);
  return inner.layout() == kStrided && inner.has_storage() && !inner.is_nested() &&
      !inner.is_quantized() && !inner._is_zerotensor();
}

Tensor with_wrappers_of(const Tensor& model, const Tensor& inner, int64_t added) {
  const Tensor* value = wrapped_by(model);
  if (!value) {
    return inner;
  }
  auto wrapped = with_wrappers_of(*value, inner, added);
  if (const auto* batched = maybeGetBatchedImpl(model)) {
    return makeBatched(wrapped, batched->bdim() + added, batched->level());
  }
  const auto level = maybeGetTensorWrapper(model)->level();
  return level ? makeTensorWrapper(wrapped, *level) : wrapped;
}

bool is_written(const FunctionSchema& schema, ArrayRef<IValue> arguments, size_t position) {
  const auto& argument = schema.arguments()[position];
  if (const auto* alias = argument.alias_info()) {
    return alias->isWrite();
  }
  using namespace std::string_view_literals;
  if (argument.name() != "running_mean"sv && argument.name() != "running_var"sv) {
    return false;
  }
  auto flag = schema.argumentIndexWithName("training");
  flag = flag ? flag : schema.argumentIndexWithName("use_input_stats");
  return flag && arguments[*flag].isBool() && arguments[*flag].toBool();
}

Outside::Outside(int64_t level) {
  const auto& layers = getDynamicLayerStack();
  // Inside a level's own kernels the front of the stack is switched off. The level has saved the
  // dispatch keys of its caller.
  if (!layers.empty() &&
      c10::impl::tls_is_dispatch_key_excluded(DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    keys_.emplace(layers.back().interpreter().getSavedLocalDispatchKeySet());
  }
  while (static_cast<int64_t>(layers.size()) >= level) {
    left_.push_back(popDynamicLayer());
  }
}

Outside::~Outside() {
  while (!left_.empty()) {
    pushDynamicLayer(left_.pop_back_val());
  }
}

} // namespace at::functorch::runs
