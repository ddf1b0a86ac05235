#include <ATen/ATen.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/VmapDraws.h>
#include <c10/util/hash.h>

#include <unordered_map>

// See NOTE [ Draws of a run ]

namespace at::functorch::runs {
namespace {

using Mode = Draws::Mode;

// A run keeps this many bytes of draws, or twice its largest draw if that is more.
constexpr int64_t kKeptBytes = 32 << 20;
// About what a kept draw costs beyond its elements.
constexpr int64_t kOverheadBytes = 512;

thread_local bool is_repeating_draws = false, has_repeated_wrongly = false;
thread_local int64_t recorded_draws = 0;

using Kind = Draw::Kind;

Kind kind_of(const FunctionSchema& schema) {
  static const auto kinds = [] {
    std::unordered_map<std::string, Kind> table;
    const auto add = [&](Kind kind, std::initializer_list<std::string> names) {
      for (const auto& name : names) {
        table["aten::" + name] = table["aten::" + name + "_"] = kind;
      }
    };
    add(Kind::Noise,
        {"cauchy", "exponential", "geometric", "log_normal", "native_dropout", "normal_functional",
         "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "random",
         "randperm", "uniform"});
    add(Kind::Parametrized, {"bernoulli", "multinomial", "normal"});
    add(Kind::Rejection, {"_sample_dirichlet", "_standard_gamma", "binomial", "poisson"});
    table["aten::rrelu"] = table["aten::rrelu_with_noise"] = Kind::Rejection;
    return table;
  }();
  const auto found = kinds.find(schema.name());
  if (found == kinds.end()) {
    return Kind::Other;
  }
  const auto& overload = schema.overload_name();
  const bool has_plain_numbers = overload == "p" || overload == "float" ||
      overload == "float_float" || schema.name() == "aten::normal_";
  return has_plain_numbers ? Kind::Noise : found->second;
}

// For an operator of the kind Other: attention and recurrent kernels with dropout, and rrelu_.
bool draws_inside(const FunctionSchema& schema, ArrayRef<IValue> arguments) {
  if (const auto flag = schema.argumentIndexWithName("train"); flag && !arguments[*flag].toBool()) {
    return false;
  }
  for (const char* name : {"dropout", "dropout_p"}) {
    if (const auto rate = schema.argumentIndexWithName(name)) {
      return arguments[*rate].toDouble() > 0;
    }
  }
  return schema.name().rfind("aten::rrelu", 0) == 0;
}

// The call's generator, or the default one of that device.
Generator generator_of(ArrayRef<IValue> arguments, Device device) {
  for (const auto& argument : arguments) {
    if (argument.isGenerator()) {
      return argument.toGenerator();
    }
  }
  return globalContext().defaultGenerator(device.is_meta() ? kCPU : device);
}

Tensor generator_state(ArrayRef<IValue> arguments) {
  const Outside outside(1);
  const auto first = std::find_if(
      arguments.begin(), arguments.end(), [](const IValue& v) { return v.isTensor(); });
  return generator_of(arguments, first->toTensor().device()).get_state();
}

// Groups that seed the generator differently must not get each other's numbers.
uint64_t seed_of(ArrayRef<IValue> arguments, Device device) {
  try {
    return generator_of(arguments, device).current_seed();
  } catch (const c10::Error&) {
    // A generator does not tell while a CUDA graph is captured, where no vmap can split.
    return 0;
  }
}

size_t hash_of(const OperatorHandle& op, ArrayRef<IValue> arguments, const Tensor& result) {
  auto hash = c10::get_hash(
      std::hash<OperatorHandle>()(op), result.scalar_type(), result.sizes(),
      seed_of(arguments, result.device()));
  for (const auto& argument : arguments) {
    if (argument.isInt() || argument.isDouble() || argument.isBool()) {
      hash = c10::hash_combine(hash, IValue::hash(argument));
    }
  }
  return hash;
}

} // namespace

Draw::Draw(Run& run, const OperatorHandle& op, Stack* stack)
    : run_(run), op_(op), stack_(stack), kind_(kind_of(op.schema())) {
  if (const auto flag = op.schema().argumentIndexWithName("training");
      flag && !arguments_of(op, stack)[*flag].toBool()) {
    return;
  }
  if (kind_ == Kind::Other && !draws_inside(op.schema(), arguments_of(op, stack))) {
    return;
  }
  if (is_repeating_draws) {
    // The riders' parameters are no longer their own, which moves the members' numbers.
    has_repeated_wrongly |= run.riders && kind_ == Kind::Rejection;
    return;
  }
  if (run.draws.mode == Mode::Unknown) {
    const auto reply = tell("first_draw", run.level, {});
    run.draws.mode = reply.empty() ? Mode::Ignored
        : reply[0].toBool()        ? Mode::Inherited
                                   : Mode::Kept;
  }
  is_watched_ = run.draws.mode != Mode::Ignored;
  const auto given = arguments_of(op, stack);
  arguments_.assign(given.begin(), given.end());
  const bool is_same = getDynamicLayerStack().back().randomness() == RandomnessType::Same;
  if (is_watched_ && is_same && (kind_ == Kind::Parametrized || kind_ == Kind::Rejection)) {
    state_ = generator_state(arguments_);
  }
}

bool Draw::is_composite() const {
  return is_watched_ && kind_ == Kind::Other && op_.schema().argumentIndexWithName("dropout_p") &&
      op_.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

void Draw::finish() {
  auto& draws = run_.draws;
  if (!is_watched_) {
    return;
  }
  // The last result is the noise, also where it is the mask of native_dropout.
  if (kind_ == Kind::Other ||
      plain(stack_->back().toTensor()).unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    draws.is_complete = false;
    tell("hidden_draw", run_.level, {});
    return;
  }
  const auto alike =
      c10::hash_combine(hash_of(op_, arguments_, stack_->back().toTensor()), draws.scope);
  // The key's upper half is the same for all draws that are alike, and its lower half counts them.
  const auto key = static_cast<int64_t>((c10::twang_mix64(alike) << 32) + draws.counts[alike]++);
  if (draws.mode == Mode::Inherited) {
    auto details = describe_call(op_, arguments_);
    details.insert(details.begin(), {key, stack_->back()});
    const auto results = tell("draw", run_.level, details);
    torch::jit::drop(*stack_, results.size());
    stack_->insert(stack_->end(), results.begin(), results.end());
  }
  keep(key, stack_->back().toTensor());
}

void Draw::keep(int64_t key, const Tensor& numbers) {
  auto& draws = run_.draws;
  const auto* batched = maybeGetBatchedImpl(numbers);
  const bool is_mapped = !state_.defined() && batched && batched->level() == run_.level;
  auto value = state_.defined() ? state_ : is_mapped ? batched->value() : numbers;
  const bool is_mask = !state_.defined() &&
      (op_.schema().name().rfind("aten::bernoulli", 0) == 0 || value.scalar_type() == kBool);
  const auto bytes = plain(value).numel() * value.element_size();
  draws.largest = std::max(draws.largest, bytes);
  if (!is_mask || recorded_draws == 0) {
    draws.bytes += (is_mask ? plain(value).numel() : bytes) + kOverheadBytes;
  }
  draws.is_complete &= draws.bytes <= std::max(kKeptBytes, 2 * draws.largest);
  if (!draws.is_complete) {
    return;
  }
  if (is_mask && value.scalar_type() != kBool) {
    const Outside outside(run_.level);
    value = value.to(kBool);
  } else if (op_.schema().is_mutable() && !state_.defined()) {
    const Outside outside(run_.level);
    value = value.detach().clone();
  } else {
    draws.borrowed[memory_of(value)] = draws.values.size();
    // If a factory's result has another owner, autograd copies it in a way that wrappers refuse.
    if (value.is_same(numbers) && !value.is_same(plain(value))) {
      const Outside outside(run_.level);
      value = value.detach();
    }
  }
  draws.keys.push_back(key);
  draws.values.push_back(value);
  draws.batch_dims.push_back(state_.defined() ? -2 : is_mapped ? batched->bdim() : -1);
}

void before_write_into_draw(Run& run, Memory memory) {
  auto& draws = run.draws;
  if (const auto found = draws.borrowed.find(memory); found != draws.borrowed.end()) {
    auto& value = draws.values[found->second];
    draws.borrowed.erase(found);
    const Outside outside(run.level);
    value = value.detach().clone();
  }
}

std::tuple<bool, bool> set_repeating_draws(bool is_repeating) {
  return {
      std::exchange(is_repeating_draws, is_repeating), std::exchange(has_repeated_wrongly, false)};
}

RecordedDraw::RecordedDraw() {
  recorded_draws += 1;
}

RecordedDraw::~RecordedDraw() {
  recorded_draws -= 1;
}

} // namespace at::functorch::runs
