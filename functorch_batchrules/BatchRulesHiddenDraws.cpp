#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHiddenDraws.h>

// See NOTE [ Draws inside a kernel ]

namespace at::functorch {
namespace {

// A rule calls its own operator on the unwrapped tensors, and that call must pass untouched.
bool is_called_by_a_rule() {
  return c10::impl::tls_is_dispatch_key_excluded(DispatchKey::FuncTorchBatched);
}

// False if the call's own arguments turn its dropout or its noise off.
bool draws(const RuleCall& call) {
  for (const char* name : {"train", "training"}) {
    if (const auto* is_on = call.find(name); is_on && !is_on->toBool()) {
      return false;
    }
  }
  for (const char* name : {"dropout", "dropout_p"}) {
    if (const auto* rate = call.find(name)) {
      return rate->toDouble() > 0;
    }
  }
  return true;
}

void map_operand(IValue& operand, const DynamicLayer& layer) {
  const Tensor t = operand.toTensor();
  if (!is_mapped(t)) {
    operand = makeBatched(ensure_has_bdim(t, false, layer.batchSize()), 0, layer.layerId());
  }
}

void fused_kernel(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  RuleCall call{op, keys, stack};
  follow_randomness(call);
  call.run_rule();
}

void parts_kernel(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const RuleCall call{op, keys, stack};
  if (is_called_by_a_rule()) {
    return call.run_rule();
  }
  // These operators fill a tensor that is made like `self` or `noise`, which must then be mapped.
  const auto layer = maybeCurrentDynamicLayer();
  if (layer->randomness() == RandomnessType::Different && draws(call)) {
    map_operand(call[0], *layer);
  }
  if (auto* noise = call.find("noise"); noise && is_mapped(call[0].toTensor())) {
    map_operand(*noise, *layer);
  }
  op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
}

// On an accelerator, dropout calls native_dropout. With randomness="same", stock's rule returns a
// mask that is not boolean. So these calls draw their mask with bernoulli, as dropout does on the
// CPU.
void native_dropout_with_one_mask(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& layers = getDynamicLayerStack();
  const bool shares = std::any_of(layers.begin(), layers.end(), [](const DynamicLayer& layer) {
    return layer.key() == TransformType::Vmap && layer.randomness() == RandomnessType::Same;
  });
  const RuleCall call{op, {}, stack};
  if (!shares || !call.find("train")->toOptional<bool>().value_or(true)) {
    return dynamicLayerFrontFallback(op, stack);
  }
  const Tensor input = call.find("input")->toTensor();
  const double kept = 1 - call.find("p")->toDouble();
  const Tensor mask =
      at::empty({}, input.options().dtype(kBool)).expand_symint(input.sym_sizes()).bernoulli(kept);
  const Tensor output = input * mask * (kept == 0 ? 0 : 1 / kept);
  torch::jit::drop(*stack, op.schema().arguments().size());
  torch::jit::push(*stack, output, mask);
}

// bernoulli_ has its batch rule at FuncTorchVmapMode, and that key is off while a rule runs. So a
// call from inside a rule arrives here. If this vmap maps the tensor, it goes to that batch rule.
// Otherwise only an outer vmap does, and calling the rule again would recurse without end.
void bernoulli_in_a_rule(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (is_mapped(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor())) {
    return op.callBoxedForDispatchKey(DispatchKey::FuncTorchVmapMode, *stack);
  }
  const c10::impl::ExcludeDispatchKeyGuard to_the_outer_vmap(DispatchKey::FuncTorchBatched);
  op.callBoxed(stack);
}

} // namespace

void follow_randomness(RuleCall& call) {
  if (is_called_by_a_rule() || !draws(call)) {
    return;
  }
  const auto& schema = call.op.schema();
  const auto layer = maybeCurrentDynamicLayer();
  TORCH_CHECK(
      layer->randomness() != RandomnessType::Error, "vmap: called random operation ", schema.name(),
      " while in randomness error mode. Pass randomness='different' or randomness='same' to vmap.");
  const auto tensors = tensors_among(torch::jit::last(*call.stack, schema.arguments().size()));
  if (layer->randomness() == RandomnessType::Same) {
    TORCH_CHECK(
        std::none_of(tensors.begin(), tensors.end(), is_mapped), "vmap: ", schema.name(),
        " cannot repeat its dropout mask for mapped operands, as randomness='same' asks. Use "
        "randomness='different', or for attention "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH).");
    return;
  }
  map_operand(call[0], *layer);
  call.keys = call.keys.add(DispatchKey::FuncTorchBatched);
}

torch::CppFunction fused_draws() {
  return torch::CppFunction::makeFromBoxedFunction<&fused_kernel>();
}

torch::CppFunction draws_by_parts() {
  return torch::CppFunction::makeFromBoxedFunction<&parts_kernel>();
}

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  m.impl(
      "native_dropout", torch::CppFunction::makeFromBoxedFunction<&native_dropout_with_one_mask>());
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("bernoulli_.float", torch::CppFunction::makeFromBoxedFunction<&bernoulli_in_a_rule>());
}

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  for (const char* name :
       {"_cudnn_rnn", "_efficient_attention_forward", "_flash_attention_forward", "_fused_dropout",
        "_lstm_mps", "_scaled_dot_product_attention_math_for_mps",
        "_scaled_dot_product_flash_attention", "_scaled_dot_product_fused_attention_overrideable",
        "_triton_scaled_dot_attention", "miopen_rnn"}) {
    m.impl(name, fused_draws());
  }
  // Functionalization and export write these in place of the in-place operators.
  for (const char* name :
       {"bernoulli.Tensor", "cauchy", "exponential", "geometric", "log_normal", "normal_functional",
        "random", "random.from", "random.to", "rrelu_with_noise_functional", "uniform"}) {
    m.impl(name, draws_by_parts());
  }
}

} // namespace at::functorch
