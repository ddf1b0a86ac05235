#include <ATen/autocast_mode.h>
#include <ATen/functorch/BatchRulesHelperAutocast.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
#include <c10/util/ScopeExit.h>

namespace at::functorch {
namespace {

// Turns autocast off, for this transform and those around it. An interpreter hands each call on
// with the dispatch keys that it saved on entry, so these must change too.
class NoAutocast {
 public:
  NoAutocast() {
    if (c10::impl::tls_is_dispatch_key_excluded(DispatchKey::FuncTorchDynamicLayerFrontMode) &&
        !getDynamicLayerStack().empty()) {
      saved_ = getDynamicLayerStack().back().interpreter().getSavedLocalDispatchKeySet();
      auto keys = *saved_;
      keys.excluded_ = keys.excluded_ | c10::autocast_dispatch_keyset;
      save(keys);
    }
  }
  NoAutocast(const NoAutocast&) = delete;
  NoAutocast& operator=(const NoAutocast&) = delete;
  ~NoAutocast() {
    if (saved_) {
      save(*saved_);
    }
  }

 private:
  static void save(c10::impl::LocalDispatchKeySet keys) {
    auto layer = popDynamicLayer();
    layer.interpreter().clearSavedLocalDispatchKeySet();
    layer.interpreter().saveLocalDispatchKeySet(keys);
    pushDynamicLayer(std::move(layer));
  }

  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
  std::optional<c10::impl::LocalDispatchKeySet> saved_;
};

// The autocast keys that an eager call would meet.
DispatchKeySet autocast_keys(ArrayRef<IValue> arguments) {
  DispatchKeySet keys;
  for (const auto& t : tensors_among(arguments)) {
    const auto device = t.device().type();
    if (autocast::is_autocast_available(device) && autocast::is_autocast_enabled(device)) {
      keys = keys.add(autocast::get_autocast_dispatch_key_from_device_type(device));
    }
  }
  return keys;
}

// Autocast keeps the cast of a leaf that requires grad until its block ends. Under grad or jvp that
// cast is a wrapper of the innermost such level, and may lack the history of the levels outside. So
// only the casts of that level's own leaves may be kept, which no other level can ask for.
bool may_cache_casts(ArrayRef<IValue> arguments) {
  const auto& layers = getDynamicLayerStack();
  const auto innermost = std::find_if(layers.rbegin(), layers.rend(), [](const DynamicLayer& l) {
    return l.key() == TransformType::Grad || l.key() == TransformType::Jvp;
  });
  if (innermost == layers.rend()) {
    return true;
  }
  const auto tensors = tensors_among(arguments);
  return std::all_of(tensors.begin(), tensors.end(), [&](const Tensor& t) {
    const auto* wrapper = maybeGetTensorWrapper(t);
    return !t.requires_grad() || !t.is_leaf() ||
        (wrapper && wrapper->is_alive() && wrapper->level() == innermost->layerId());
  });
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(BoxedRule rule) : rule_(std::move(rule)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet, torch::jit::Stack* stack) {
    rule_(op, stack);
  }

 private:
  BoxedRule rule_;
};

} // namespace

void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

std::vector<Tensor> tensors_among(ArrayRef<IValue> arguments) {
  std::vector<Tensor> tensors;
  for (const auto& argument : arguments) {
    if (argument.isTensorList()) {
      const auto list = argument.toTensorVector();
      tensors.insert(tensors.end(), list.begin(), list.end());
    } else if (argument.isTensor() && argument.toTensor().defined()) {
      tensors.push_back(argument.toTensor());
    }
  }
  return tensors;
}

BoxedRule with_autocast(BoxedRule rule, Autocast policy) {
  if (policy == Autocast::ByRule) {
    return rule;
  }
  return [rule = std::move(rule), policy](const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const auto keys = autocast_keys(arguments);
    if (!keys.empty() && op.hasKernelForDispatchKey(keys.highestPriorityTypeId())) {
      const bool caches = autocast::is_autocast_cache_enabled();
      const auto restore =
          c10::make_scope_exit([&] { autocast::set_autocast_cache_enabled(caches); });
      autocast::set_autocast_cache_enabled(caches && may_cache_casts(arguments));
      // Autocast's kernel casts the arguments and calls the operator again, now with no `keys`.
      const NoAutocast off;
      op.callBoxedForDispatchKey(keys.highestPriorityTypeId(), *stack);
    } else if (!keys.empty() && policy == Autocast::Whole) {
      const NoAutocast off;
      rule(op, stack);
    } else {
      rule(op, stack);
    }
  };
}

torch::CppFunction as_kernel(BoxedRule rule) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(rule)));
}

} // namespace at::functorch
