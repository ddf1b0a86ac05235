#include <ATen/functorch/BatchRulesHelper.h>
#include <ATen/functorch/BatchRulesHelperAutocast.h>
#include <ATen/functorch/FrontArguments.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/functorch/VmapRuns.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <list>
#include <numeric>

namespace at::functorch {
namespace {

using c10::OperatorHandle;
using torch::jit::Stack;

// Calls the handler of that name in torch/_functorch/vmap_events.py, once that is imported.
Stack tell(const char* event, int64_t level, const Stack& details) {
  const auto op = c10::Dispatcher::singleton().findSchema({"_vmap::event", ""});
  if (!op) {
    return {};
  }
  c10::impl::GenericList list(c10::AnyType::get());
  for (const auto& detail : details) {
    list.push_back(detail);
  }
  Stack stack{event, level, list};
  op->redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return stack[0].toListRef().vec();
}

// Names for an unmapped result that hold from run to run, the widest first: all results of its
// operator and type, those of its shape, and it alone.
using Names = std::array<int64_t, 3>;

struct Birth {
  std::optional<Names> names;
  bool is_watched = false;
};

struct Run {
  std::shared_ptr<bool> is_alive;
  // An address may be used again, but never by a storage that is older than the run.
  ska::flat_hash_map<const void*, Birth> births;
  ska::flat_hash_map<size_t, size_t> counts;
  ska::flat_hash_set<size_t> generators;
  // Of the unmapped memory from outside: the running statistics that the samples have updated, and
  // all that they have read, any of which may turn out to be such a statistic.
  ska::flat_hash_set<const void*> statistics, read;
  bool is_mapping = false;
};

Run& run_of(const DynamicLayer& layer) {
  thread_local std::list<Run> runs;
  const auto& is_alive = layer.interpreter().is_alive_ptr();
  for (auto& run : runs) {
    if (run.is_alive == is_alive) {
      return run;
    }
  }
  runs.remove_if([](const Run& run) { return !*run.is_alive; });
  runs.emplace_front().is_alive = is_alive;
  return runs.front();
}

// What Python has asked of the runs at a level.
struct Plan {
  std::vector<int64_t> born_mapped;
  bool tells_every_draw = false;
};

Plan& plan_of(int64_t level) {
  thread_local std::array<Plan, kVmapNumLevels + 1> plans;
  return plans.at(level);
}

struct Operand {
  Operand(const Tensor& tensor, int64_t level) {
    const Tensor* inner = &tensor;
    while (true) {
      if (const auto* batched = maybeGetBatchedImpl(*inner)) {
        is_mapped |= batched->level() == level;
        inner = &batched->value();
      } else if (const auto* wrapper = maybeGetTensorWrapper(*inner)) {
        inner = &wrapper->value();
      } else {
        break;
      }
    }
    impl = inner->unsafeGetTensorImpl();
    const void* storage = impl->unsafe_storage().unsafeGetStorageImpl();
    memory = storage ? storage : impl;
  }

  const TensorImpl* impl;
  const void* memory;
  bool is_mapped = false;
};

template <typename Visit>
void each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    for (const auto& element : value.toListRef()) {
      each_tensor(element, visit);
    }
  }
}

// The schemas of the norms do not say that they update their running statistics.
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

// The generator of a call, or the device whose default one it uses.
IValue source_of_draws(ArrayRef<IValue> arguments) {
  IValue source;
  for (const auto& argument : arguments) {
    if (argument.isGenerator()) {
      return argument;
    }
    if (argument.isDevice()) {
      source = argument;
    } else if (source.isNone() && argument.isTensor() && argument.toTensor().defined()) {
      source = argument.toTensor().device();
    }
  }
  return source.isNone() ? Device(kCPU) : source;
}

// A copy for each sample, in the tensor's own order of strides.
Tensor mapped_copy(const Tensor& tensor, const DynamicLayer& layer) {
  DimVector order(tensor.dim()), inverse(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return tensor.stride(a) > tensor.stride(b);
  });
  for (const auto i : c10::irange(tensor.dim())) {
    inverse[order[i]] = i + 1;
  }
  inverse.insert(inverse.begin(), 0);
  const auto all = ensure_has_bdim(tensor.permute(order), false, layer.batchSize())
                       .clone(MemoryFormat::Contiguous);
  const bool is_in_order = std::is_sorted(order.begin(), order.end());
  return makeBatched(is_in_order ? all : all.permute(inverse), 0, layer.layerId());
}

constexpr const char* kStatisticIsRead =
    "vmap: running statistics that the samples share are both updated and read, so each sample "
    "would depend on those before it. Map the buffers too, or pass chunk_size=1.";

class Call {
 public:
  Call(const OperatorHandle& op, Stack* stack, Run& run, int64_t level)
      : op_(op), schema_(op.schema()), stack_(stack), run_(run), level_(level) {
    for (const auto& argument : arguments()) {
      each_tensor(argument, [&](const Tensor& t) {
        const Operand operand(t, level_);
        given_.push_back(operand.memory);
        is_mapped_ |= operand.is_mapped;
      });
    }
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      const auto randomness = getDynamicLayerStack().back().randomness();
      may_draw_ = randomness != RandomnessType::Error;
      is_mapped_ |= randomness == RandomnessType::Different;
    }
  }

  void before_writes() const {
    for (const auto i : c10::irange(schema_.arguments().size())) {
      if (is_written(schema_, arguments(), i)) {
        each_tensor(arguments()[i], [&](const Tensor& t) { before_write(t); });
      }
    }
  }

  // An argument with an alias annotation is only viewed or overwritten.
  void before_reads() const {
    for (const auto i : c10::irange(schema_.arguments().size())) {
      const auto& argument = arguments()[i];
      if (!argument.isTensor() || !argument.toTensor().defined() ||
          schema_.arguments()[i].alias_info() || is_written(schema_, arguments(), i)) {
        continue;
      }
      const Operand operand(argument.toTensor(), level_);
      if (!operand.is_mapped && !run_.births.count(operand.memory)) {
        TORCH_CHECK(!run_.statistics.count(operand.memory), kStatisticIsRead);
        run_.read.insert(operand.memory);
      }
    }
  }

  // Whether Python has made the call, and its results are on the stack.
  bool ran_in_python() const {
    const auto& parameters = schema_.arguments();
    if (is_mapped_ && !parameters.empty() && parameters.back().is_out() &&
        !op_.hasKernelForDispatchKey(DispatchKey::FuncTorchBatched) &&
        !op_.hasKernelForDispatchKey(DispatchKey::FuncTorchBatchedDecomposition)) {
      return offer("out", IValue());
    }
    if (!may_draw_) {
      return false;
    }
    const auto source = source_of_draws(arguments());
    const auto key = source.isDevice()
        ? std::hash<Device>()(source.toDevice())
        : std::hash<const void*>()(source.toGenerator().unsafeGetGeneratorImpl());
    const bool is_first = run_.generators.insert(key).second;
    return (is_first || plan_of(level_).tells_every_draw) && offer("draw", source);
  }

  void after() const {
    const auto count = schema_.returns().size();
    for (const auto i : c10::irange(count)) {
      auto& result = torch::jit::peek(*stack_, i, count);
      if (!result.isTensor()) {
        each_tensor(result, [&](const Tensor& t) { note_birth(t); });
      } else if (result.toTensor().defined() && note_birth(result.toTensor())) {
        run_.is_mapping = true;
        const auto done = c10::make_scope_exit([&] { run_.is_mapping = false; });
        result = mapped_copy(result.toTensor(), *maybeCurrentDynamicLayer());
        note_birth(result.toTensor());
      }
    }
  }

 private:
  ArrayRef<IValue> arguments() const {
    return torch::jit::last(*stack_, schema_.arguments().size());
  }

  void before_write(const Tensor& target) const {
    const Operand operand(target, level_);
    const auto found = run_.births.find(operand.memory);
    const bool is_old = found == run_.births.end();
    const auto birth = is_old ? Birth() : found->second;
    if (birth.names && is_mapped_ && !operand.is_mapped) {
      tell("needs_mapped", level_, Stack(birth.names->begin(), birth.names->end()));
    }
    if (is_old || birth.is_watched) {
      tell("write", level_, {target, is_old, op_.hasTag(at::Tag::inplace_view)});
    }
  }

  bool offer(const char* event, const IValue& detail) const {
    Stack details{detail, schema_.name(), schema_.overload_name()};
    details.insert(details.end(), arguments().begin(), arguments().end());
    const auto results = tell(event, level_, details);
    if (!results.empty()) {
      torch::jit::drop(*stack_, schema_.arguments().size());
      for (const auto& result : results) {
        // Python has None for a tensor that the kernel left undefined.
        stack_->push_back(result.isNone() ? IValue(Tensor()) : result);
      }
    }
    return !results.empty();
  }

  // True if the plan wants it mapped.
  bool note_birth(const Tensor& result) const {
    const Operand operand(result, level_);
    // torch.tensor makes its result out of sight, and from_numpy only borrows the memory.
    if (std::find(given_.begin(), given_.end(), operand.memory) != given_.end() &&
        (schema_.name() != std::string_view("aten::lift_fresh") || !operand.impl->has_storage() ||
         !operand.impl->unsafe_storage().resizable())) {
      return false;
    }
    auto& birth = run_.births[operand.memory] = Birth();
    if (operand.is_mapped || operand.impl->has_symbolic_sizes_strides() ||
        operand.impl->layout() != kStrided || operand.impl->is_nested()) {
      return false;
    }
    const auto kind = c10::hash_combine(
        std::hash<OperatorHandle>()(op_), static_cast<size_t>(result.scalar_type()));
    const auto sizes = result.sizes();
    const auto shape = std::accumulate(sizes.begin(), sizes.end(), ~kind, c10::hash_combine);
    const auto one = c10::hash_combine(~shape, run_.counts[shape]++);
    const auto& names = birth.names.emplace(
        Names{static_cast<int64_t>(kind), static_cast<int64_t>(shape), static_cast<int64_t>(one)});
    const auto& wanted = plan_of(level_).born_mapped;
    return std::find_first_of(wanted.begin(), wanted.end(), names.begin(), names.end()) !=
        wanted.end();
  }

  const OperatorHandle& op_;
  const FunctionSchema& schema_;
  Stack* stack_;
  Run& run_;
  int64_t level_;
  c10::SmallVector<const void*, 8> given_;
  // Whether the results differ between the samples.
  bool is_mapped_ = false;
  bool may_draw_ = false;
};

void set_plan(int64_t level, IntArrayRef born_mapped, bool tells_every_draw) {
  plan_of(level) = {born_mapped.vec(), tells_every_draw};
}

void watch_writes(int64_t level, const Tensor& tensor) {
  auto& births = run_of(getDynamicLayerStack().at(level - 1)).births;
  if (const auto found = births.find(Operand(tensor, level).memory); found != births.end()) {
    found->second.is_watched = true;
  }
}

// Whether the tensor's memory was there before the vmap at that level began.
bool is_older(int64_t level, const Tensor& tensor) {
  return !was_made_in_run(tensor, level);
}

// Notes that the samples update a running statistic which they share. Returns whether they had.
bool update_statistic(int64_t level, const Tensor& tensor) {
  auto& run = run_of(getDynamicLayerStack().at(level - 1));
  const void* memory = Operand(tensor, level).memory;
  TORCH_CHECK(!run.read.count(memory), kStatisticIsRead);
  return !run.statistics.insert(memory).second;
}

// Python can ask this only of a build with CUDA.
int64_t storage_users(const Tensor& tensor) {
  return static_cast<int64_t>(tensor.storage().use_count());
}

} // namespace

static void watch_mapped_call(const OperatorHandle& op, Stack* stack, BoxedFunction run) {
  const auto& layers = getDynamicLayerStack();
  Run& current = run_of(layers.back());
  if (current.is_mapping) {
    return run(op, stack);
  }
  const Call call(op, stack, current, layers.back().layerId());
  call.before_reads();
  call.before_writes();
  if (!call.ran_in_python()) {
    run(op, stack);
  }
  call.after();
}

bool was_made_in_run(const Tensor& tensor, int64_t level) {
  const auto& layers = getDynamicLayerStack();
  return level <= static_cast<int64_t>(layers.size()) &&
      run_of(layers[level - 1]).births.count(Operand(tensor, level).memory) > 0;
}

void watch_call(const OperatorHandle& op, Stack* stack, BoxedFunction run) {
  prepare_arguments(op, stack);
  const auto& layers = getDynamicLayerStack();
  if (layers.empty() || layers.back().key() != TransformType::Vmap) {
    return run(op, stack);
  }
  if (c10::impl::tls_local_dispatch_key_set().excluded_.isSupersetOf(
          c10::autocast_dispatch_keyset)) {
    return watch_mapped_call(op, stack, run);
  }
  // A rule may expand its operator into others, so the operator's own autocast policy comes first.
  // See NOTE [ Autocast and transforms ].
  const auto rule = [run](const OperatorHandle& op, Stack* stack) {
    watch_mapped_call(op, stack, run);
  };
  with_autocast(rule, Autocast::Parts)(op, stack);
}

void report_divergence(const OperatorHandle& op, const Tensor& keys) {
  tell("diverged", getDynamicLayerStack().back().layerId(), {keys, op.schema().name()});
}

TORCH_LIBRARY_FRAGMENT(_vmap, m) {
  m.def("set_plan(int level, int[] born_mapped, bool tells_every_draw) -> ()", set_plan);
  m.def("watch_writes(int level, Tensor tensor) -> ()");
  m.def("storage_users(Tensor tensor) -> int");
  m.def("update_statistic(int level, Tensor tensor) -> bool");
  m.impl(
      "update_statistic",
      torch::dispatch(DispatchKey::FuncTorchDynamicLayerFrontMode, update_statistic));
  m.def("is_older(int level, Tensor tensor) -> bool");
  m.impl("is_older", torch::dispatch(DispatchKey::FuncTorchDynamicLayerFrontMode, is_older));
  m.impl("set_plan", torch::dispatch(DispatchKey::FuncTorchDynamicLayerFrontMode, set_plan));
  m.impl(
      "watch_writes", torch::dispatch(DispatchKey::FuncTorchDynamicLayerFrontMode, watch_writes));
  m.impl(
      "storage_users", torch::dispatch(DispatchKey::FuncTorchDynamicLayerFrontMode, storage_users));
}

} // namespace at::functorch
