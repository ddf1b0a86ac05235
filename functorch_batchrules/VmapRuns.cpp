#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/functorch/BatchRulesHelper.h>
#include <ATen/functorch/BatchRulesHelperAutocast.h>
#include <ATen/functorch/CompressedMatrices.h>
#include <ATen/functorch/DeadWrapperShapes.h>
#include <ATen/functorch/FrontArguments.h>
#include <ATen/functorch/FrontResults.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/functorch/VmapCopies.h>
#include <ATen/functorch/VmapDraws.h>
#include <ATen/functorch/VmapRiders.h>
#include <ATen/functorch/VmapRuns.h>
#include <ATen/functorch/VmapShadows.h>
#include <torch/library.h>

#include <unordered_set>

// See NOTE [ Runs of a vmap ]

namespace at::functorch {
namespace {

using namespace runs;

constexpr const char* kStatisticIsRead =
    "vmap: running statistics that the samples share are both updated and read, so each sample "
    "would depend on those before it. Map the buffers too, or pass chunk_size=1.";

// Whether what a call leaves in its target is worked out from what was there, as by add_, so that
// making the call twice is not the same as making it once.
bool updates_its_target(const FunctionSchema& schema, ArrayRef<IValue> arguments, bool was_read) {
  // clang-format off
  static const std::unordered_set<std::string_view> idempotent{
      "abs_", "ceil_", "clamp_", "clamp_max_", "clamp_min_", "clip_", "embedding_renorm_", "floor_",
      "nan_to_num_", "relu_", "renorm_", "round_", "sign_", "tril_", "triu_"};
  static const std::unordered_set<std::string_view> overwriting{
      "_index_put_impl_", "bernoulli_", "copy_", "exponential_", "fill_", "index_copy_",
      "index_fill_", "index_put_", "masked_fill_", "masked_scatter_", "normal_", "put_", "random_",
      "scatter_", "uniform_", "zero_"};
  // clang-format on
  const auto name = std::string_view(schema.name()).substr(schema.name().find("::") + 2);
  if (idempotent.count(name)) {
    return false;
  }
  const auto accumulate = schema.argumentIndexWithName("accumulate");
  if ((!overwriting.count(name) && !schema.arguments().back().is_out()) ||
      (accumulate && arguments[*accumulate].toBool()) || schema.argumentIndexWithName("reduce")) {
    return true;
  }
  // `count[i] = count[i] + 1` is an update too, but setting a flag that has been tested is none.
  const auto is_tensor = [](const IValue& value) { return value.isTensor(); };
  return was_read && std::count_if(arguments.begin(), arguments.end(), is_tensor) > 1;
}

// Python cannot be called while an exception of this type is in flight, since its error is still
// set.
bool has_left_python_error(const std::exception& error) {
  return std::string_view(typeid(error).name()).find("python_error") != std::string_view::npos;
}

bool is_collective(const FunctionSchema& schema) {
  return schema.name().rfind("c10d", 0) == 0 || schema.name().rfind("_c10d", 0) == 0;
}

// Offers a call to Python. Returns whether that has made it, and left the results on the stack.
bool offer(const char* event, int64_t level, const OperatorHandle& op, Stack* stack) {
  const auto results = tell(event, level, describe_call(op, arguments_of(op, stack)));
  if (!results.empty()) {
    torch::jit::drop(*stack, op.schema().arguments().size());
    for (const auto& result : results) {
      // Python has None for a tensor that the kernel left undefined.
      stack->push_back(result.isNone() ? IValue(Tensor()) : result);
    }
  }
  return !results.empty();
}

// Passes on each warning, and keeps those by which a rule or the fallback says that it has looped.
class LoopWarnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (warning.msg().rfind("There is a performance drop", 0) == 0) {
      // The first sentence names the operator.
      messages.push_back(warning.msg().substr(0, warning.msg().find(". ")));
    }
    outer_->process(warning);
  }

  std::vector<std::string> messages;

 private:
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
};

// A call that is under way, and for which no operand is mapped at that level of a vmap. The levels
// outside see one call for all samples, so its backward gets the sum of their gradients.
struct SharedCall {
  SharedCall(const OperatorHandle& op, int64_t level) : op(op), level(level) {
    latest = this;
  }
  SharedCall(const SharedCall&) = delete;
  SharedCall& operator=(const SharedCall&) = delete;
  ~SharedCall() {
    latest = earlier;
  }

  static inline thread_local const SharedCall* latest = nullptr;
  const SharedCall* earlier = latest;
  const OperatorHandle& op;
  int64_t level;
};

// One call of an operator at the level of a vmap.
class Call {
 public:
  Call(const OperatorHandle& op, Stack* stack, BoxedFunction kernel)
      : op_(op),
        schema_(op.schema()),
        stack_(stack),
        kernel_(kernel),
        level_(getDynamicLayerStack().back().layerId()),
        run_(run_at(level_)) {
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      const auto randomness = getDynamicLayerStack().back().randomness();
      may_draw_ = randomness != RandomnessType::Error;
      draws_apart_ = randomness == RandomnessType::Different;
    }
  }

  void run() {
    look_at_operands();
    before_reads();
    before_writes();
    if (run_.riders && is_collective(schema_)) {
      tell("collective", level_, {});
    }
    if (lacks_rule_for_out() && offer("out", level_, op_, stack_)) {
      // Python has called other operators in its place, which were watched.
    } else if (!may_draw_) {
      run_for_the_group();
    } else if (Draw draw(run_, op_, stack_); draw.is_composite()) {
      return run_composite(op_, stack_);
    } else {
      run_for_the_group();
      note_births();
      draw.finish();
    }
    note_births();
    for (const auto& original : shadowed_) {
      show_requires_grad(original);
    }
  }

 private:
  ArrayRef<IValue> arguments() const {
    return arguments_of(op_, stack_);
  }

  template <typename Visit>
  void each_operand(const Visit& visit) const {
    for (const auto& argument : arguments()) {
      each_tensor(argument, visit);
    }
  }

  template <typename Visit>
  void each_result(const Visit& visit) const {
    for (const auto& result : torch::jit::last(*stack_, schema_.returns().size())) {
      each_tensor(result, visit);
    }
  }

  template <typename Visit>
  void each_target(const Visit& visit) const {
    for (const auto i : c10::irange(schema_.arguments().size())) {
      if (is_written(schema_, arguments(), i)) {
        each_tensor(arguments()[i], visit);
      }
    }
  }

  void look_at_operands() {
    each_operand([&](const Tensor& t) {
      given_.push_back(memory_of(t));
      has_mapped_operand_ |= is_mapped_at(t, level_);
    });
  }

  // An argument with an alias annotation is only viewed or overwritten, unless the call turns out
  // to copy it, as `to` and `reshape` may.
  void before_reads() {
    for (const auto i : c10::irange(schema_.arguments().size())) {
      if (is_written(schema_, arguments(), i)) {
        continue;
      }
      each_tensor(arguments()[i], [&](const Tensor& operand) {
        const Memory memory = memory_of(operand);
        if (is_mapped_at(operand, level_) || run_.births.count(memory)) {
          return;
        }
        if (schema_.arguments()[i].alias_info()) {
          viewed_ = memory;
        } else {
          note_read(memory);
        }
      });
    }
  }

  void note_read(Memory memory) const {
    TORCH_CHECK(!run_.statistics.count(memory), kStatisticIsRead);
    run_.read.insert(memory);
  }

  void before_writes() {
    bool needs_shadows = false;
    each_target([&](const Tensor& target) { needs_shadows |= before_write(target); });
    if (needs_shadows) {
      use_shadows(op_, stack_, shadowed_);
      look_at_operands();
    }
  }

  // Returns whether the target needs a shadow.
  bool before_write(const Tensor& target) {
    const Memory memory = memory_of(target);
    const bool reshapes = op_.hasTag(at::Tag::inplace_view);
    before_write_into_draw(run_, memory);
    const auto birth = run_.births.find(memory);
    const bool is_old = birth == run_.births.end();
    run_.oldest_written = std::min(run_.oldest_written, is_old ? -1 : birth->second.number);
    if (is_old) {
      const bool was_read = run_.read.count(memory);
      const bool updates = updates_its_target(schema_, arguments(), was_read);
      tell("outside_write", level_, {target, has_mapped_operand_, reshapes, updates, was_read});
    } else if (
        !reshapes && !is_mapped_at(target, level_) && !lacks_rule_for_out() &&
        (has_mapped_operand_ || draws_apart_ || is_from_outside_the_way(run_, target))) {
      add_shadow(run_, target);
      return true;
    }
    return false;
  }

  bool lacks_rule_for_out() const {
    const auto& parameters = schema_.arguments();
    return (has_mapped_operand_ || draws_apart_) && !parameters.empty() &&
        parameters.back().is_out() && !op_.hasKernelForDispatchKey(DispatchKey::FuncTorchBatched) &&
        !op_.hasKernelForDispatchKey(DispatchKey::FuncTorchBatchedDecomposition);
  }

  // Runs the operator. If it fails for some samples only, Python parts them from the others, and
  // the call is made again or raises, as it does for the group with which the run goes on.
  void run_for_the_group() {
    const bool is_empty = (has_mapped_operand_ || draws_apart_) &&
        getDynamicLayerStack().back().batchSize().maybe_as_int() == 0 && !is_collective(schema_);
    if (is_empty && offer("no_samples", level_, op_, stack_)) {
      return;
    }
    if (!has_mapped_operand_) {
      // The gradient of a single sample is no sum.
      std::optional<SharedCall> call;
      if (getDynamicLayerStack().back().batchSize().maybe_as_int() != 1) {
        call.emplace(op_, level_);
      }
      return kernel_(op_, stack_);
    }
    given_arguments_.assign(arguments().begin(), arguments().end());
    stack_base_ = stack_->size() - given_arguments_.size();
    while (true) {
      try {
        run_and_log_loops();
      } catch (const std::exception& error) {
        if (has_left_python_error(error)) {
          throw;
        }
        if (is_empty) {
          put_arguments_back();
          if (offer("failed_on_no_samples", level_, op_, stack_)) {
            return;
          }
        }
        if (!may_try_again("failed")) {
          throw;
        }
        continue;
      }
      if (!is_a_failed_check()) {
        return;
      }
      const auto result = stack_->back();
      if (!may_try_again("failed_check")) {
        stack_->back() = result;
        return;
      }
    }
  }

  void run_and_log_loops() {
    LoopWarnings loops;
    {
      const c10::WarningUtils::WarningHandlerGuard guard(&loops);
      run_.riders ? run_with_riders() : kernel_(op_, stack_);
    }
    for (const auto& message : loops.messages) {
      tell("loop", level_, {message});
    }
  }

  void put_arguments_back() const {
    stack_->resize(stack_base_);
    stack_->insert(stack_->end(), given_arguments_.begin(), given_arguments_.end());
  }

  bool may_try_again(const char* event) const {
    put_arguments_back();
    if (is_collective(schema_)) {
      return false;
    }
    replace_stale_operands(run_, op_, stack_);
    const auto reply = tell(event, level_, describe_call(op_, arguments()));
    put_arguments_back();
    return !reply.empty();
  }

  // _is_all_true answers for all samples together, and its caller raises if the answer is no.
  bool is_a_failed_check() const {
    static const auto check = Dispatcher::singleton().findSchemaOrThrow("aten::_is_all_true", "");
    if (op_ != check) {
      return false;
    }
    const Tensor& holds = plain(stack_->back().toTensor());
    const Outside outside(1);
    return !isTensorSubclassLike(holds) && !holds.is_meta() && !holds.item<bool>();
  }

  void run_with_riders() {
    const auto epoch = run_.epoch;
    const auto copies = replace_stale_operands(run_, op_, stack_);
    is_alike_ = !draws_apart_;
    each_operand([&](const Tensor& t) { is_alike_ &= !is_stale(run_, t); });
    std::vector<RidersRows> kept;
    c10::SmallVector<Memory, 2> targets;
    each_target([&](const Tensor& target) {
      targets.push_back(memory_of(target));
      if (!is_in_a_way(run_) || !is_mapped_at(target, level_) || !is_strided(target) ||
          op_.hasTag(at::Tag::inplace_view)) {
        return;
      }
      if (is_from_outside_the_way(run_, target)) {
        kept.emplace_back(run_, target);
      } else if (is_stale(run_, target)) {
        overwrite_riders(run_, target);
      }
    });
    // The copies stay alive, so that no result can get the address of one.
    const Stack operands = copies.empty() ? Stack() : arguments().vec();
    kernel_(op_, stack_);
    // A few operators, such as type_as, may return their operand though their schemas do not say
    // so.
    bool returns_a_copy = false;
    each_result([&](const Tensor& t) {
      returns_a_copy |= std::find(copies.begin(), copies.end(), memory_of(t)) != copies.end();
    });
    if (returns_a_copy) {
      put_arguments_back();
      kernel_(op_, stack_);
    }
    for (const auto& rows : kept) {
      rows.restore();
    }
    is_alike_ &= !returns_a_copy && epoch == run_.epoch;
    for (const Memory target : targets) {
      if (const auto birth = run_.births.find(target); birth != run_.births.end()) {
        birth->second.is_alike &= is_alike_;
      }
    }
  }

  void note_births() const {
    each_result([&](const Tensor& result) {
      const Memory memory = memory_of(result);
      const auto* impl = plain(result).unsafeGetTensorImpl();
      // torch.tensor makes its result out of sight, and from_numpy only borrows the memory.
      if (std::find(given_.begin(), given_.end(), memory) == given_.end() ||
          (schema_.name() == std::string_view("aten::lift_fresh") && impl->has_storage() &&
           impl->unsafe_storage().resizable())) {
        run_.births[memory] = {run_.born++, run_.epoch, is_alike_};
        if (viewed_ && viewed_ != memory) {
          note_read(viewed_);
        }
      }
    });
  }

  const OperatorHandle& op_;
  const FunctionSchema& schema_;
  Stack* stack_;
  BoxedFunction kernel_;
  int64_t level_;
  Run& run_;
  // The memory of the operands, which a result that is a view has too.
  c10::SmallVector<Memory, 8> given_;
  // The shared memory from outside of which the schema says that a result may be a view.
  Memory viewed_ = nullptr;
  // The arguments and their place on the stack, to make the call again.
  c10::SmallVector<IValue, 8> given_arguments_;
  size_t stack_base_ = 0;
  // The targets that this call has given shadows.
  std::vector<Tensor> shadowed_;
  bool has_mapped_operand_ = false, may_draw_ = false, draws_apart_ = false;
  // Whether the riders' rows of the results are copies of the leader's.
  bool is_alike_ = false;
};

// The start of narrow may be a tensor, which its kernel reads. Python gathers instead.
bool took_mapped_window(const OperatorHandle& op, Stack* stack) {
  static const auto narrow = Dispatcher::singleton().findSchemaOrThrow("aten::narrow", "Tensor");
  return op == narrow && offer("narrow", 0, op, stack);
}

void watch_at_the_innermost_level(const OperatorHandle& op, Stack* stack, BoxedFunction run) {
  const auto kind = getDynamicLayerStack().back().key();
  if (took_mapped_window(op, stack)) {
    return;
  }
  if (kind == TransformType::Vmap) {
    return Call(op, stack, run).run();
  }
  if (are_ways_in_use()) {
    cut_off_riders(op, stack);
  }
  std::optional<RecordedDraw> recorded;
  if (kind == TransformType::Grad && op.hasTag(at::Tag::nondeterministic_seeded) &&
      GradMode::is_enabled()) {
    recorded.emplace();
  }
  try {
    run(op, stack);
  } catch (const c10::Error& error) {
    // clipped_grad raises an error of its own, which names the layer.
    if (error.msg().find("would mutate a captured Tensor") != std::string::npos) {
      tell("captured_write", 0, {});
    }
    throw;
  }
  finish_results(op, stack);
}

// Another library's autocast kernel may be a fallthrough, or may count on autocast being on. So it
// is left in its place, unless a batch rule would bypass it.
bool has_known_policy(const OperatorHandle& op) {
  return op.schema().name().rfind("aten::", 0) == 0 ||
      (getDynamicLayerStack().back().key() == TransformType::Vmap &&
       op.hasKernelForDispatchKey(DispatchKey::FuncTorchBatched));
}

// The batch rules of these products call matmul, which autocast narrows even where they have no
// policy themselves.
Autocast without_a_policy(const OperatorHandle& op) {
  const auto& name = op.schema().name();
  const bool is_product = name == "aten::dot" || name == "aten::mv" || name == "aten::vdot";
  return is_product ? Autocast::Whole : Autocast::Parts;
}

// A transform may expand an operator into others, as a composite, a batch rule or a forward formula
// does. It hands these on with the dispatch keys that the operator came with, so autocast would
// cast them again. The operator's own policy therefore comes first, and turns autocast off for its
// parts. See NOTE [ Autocast and transforms ].
void watch_after_autocast(const OperatorHandle& op, Stack* stack, BoxedFunction run) {
  const auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  if (excluded.isSupersetOf(c10::autocast_dispatch_keyset) || !has_known_policy(op)) {
    return watch_at_the_innermost_level(op, stack, run);
  }
  const auto rule = [run](const OperatorHandle& op, Stack* stack) {
    watch_at_the_innermost_level(op, stack, run);
  };
  with_autocast(rule, without_a_policy(op))(op, stack);
}

// The operators below are for torch/_functorch/runs. Each is given the level of a running vmap.

// Without tensors, the run has no riders. Returns the new epoch. A way that begins now passes -1.
int64_t change_riders(
    int64_t level,
    const std::optional<Tensor>& is_member,
    const std::optional<Tensor>& leader,
    int64_t way_depth,
    int64_t way_epoch) {
  auto& run = run_at(level);
  way_epoch = way_epoch < 0 ? run.epoch + 1 : way_epoch;
  set_riders(
      run,
      is_member ? std::optional(Riders{*is_member, *leader, way_depth, way_epoch}) : std::nullopt);
  return run.epoch;
}

// Frees the run's tensors. Returns its kept draws if they are wanted, and whether those are all
// that it has drawn.
std::tuple<std::vector<int64_t>, std::vector<Tensor>, std::vector<int64_t>, bool> end_run(
    int64_t level,
    bool wants_draws) {
  auto& run = run_at(level);
  drop_copies(run);
  drop_shadows(run);
  set_riders(run, std::nullopt);
  auto draws = std::exchange(run.draws, {});
  run.draws.mode = Draws::Mode::Ignored;
  if (!wants_draws) {
    return {};
  }
  return {draws.keys, draws.values, draws.batch_dims, draws.is_complete};
}

int64_t count_draws(int64_t level) {
  return static_cast<int64_t>(run_at(level).draws.keys.size());
}

void set_scope(int64_t level, int64_t scope) {
  run_at(level).draws.scope = scope;
}

Tensor gather(int64_t level, const Tensor& source, const Indices& indices) {
  return gather_as_view(run_at(level), source, indices);
}

// Returns how many storages the run has made, and the first that it has written since the last
// call.
std::tuple<int64_t, int64_t> count_births(int64_t level) {
  auto& run = run_at(level);
  return {run.born, std::exchange(run.oldest_written, run.born)};
}

// Returns the addresses of the shared storages from outside that the run has read.
std::vector<int64_t> shared_reads(int64_t level) {
  const auto& read = run_at(level).read;
  return c10::fmap(read, [](Memory memory) { return reinterpret_cast<int64_t>(memory); });
}

// Returns the levels of the vmaps whose samples all share the running call of that operator.
std::vector<int64_t> levels_sharing_call(const std::string& name) {
  std::vector<int64_t> levels;
  for (const auto* call = SharedCall::latest; call; call = call->earlier) {
    if (call->op.schema().name() == name) {
      levels.push_back(call->level);
    }
  }
  return levels;
}

// Returns the plain value of a tensor, for the group with which each vmap's run goes on.
Tensor read_value(const Tensor& tensor) {
  const auto seen = shadow_or_self(tensor);
  if (const auto* wrapper = maybeGetTensorWrapper(seen)) {
    return read_value(wrapper->value());
  }
  if (!isBatchedTensor(seen)) {
    return seen;
  }
  const auto* batched = maybeGetBatchedImpl(seen);
  const bool has_samples = batched->value().size(batched->bdim()) > 0;
  const auto value = has_samples ? read_for_all_samples("", seen) : std::nullopt;
  TORCH_CHECK(value, "vmap: the samples have no one value for Python to read");
  return read_value(*value);
}

bool is_older(int64_t level, const Tensor& tensor) {
  return !was_made_in_run(tensor, level);
}

// Notes that the samples update a running statistic which they share. Returns whether they had.
bool update_statistic(int64_t level, const Tensor& tensor) {
  auto& run = run_at(level);
  TORCH_CHECK(!run.read.count(memory_of(tensor)), kStatisticIsRead);
  return !run.statistics.insert(memory_of(tensor)).second;
}

// Python can ask this only of a build with CUDA.
int64_t storage_users(const Tensor& tensor) {
  return static_cast<int64_t>(tensor.storage().use_count());
}

} // namespace

void watch_call(const OperatorHandle& op, Stack* stack, BoxedFunction run) {
  const DeadWrapperShapes shapes(op, *stack);
  prepare_arguments(op, stack);
  if (getDynamicLayerStack().empty()) {
    run(op, stack);
    return shapes.refresh();
  }
  if (ran_with_compressed_matrix(op, stack)) {
    return;
  }
  std::vector<Tensor> shadowed;
  // The history is on the twin. The original may be a leaf that only reports requires_grad.
  std::optional<AutoGradMode> no_grad;
  if (are_shadows_in_use() && use_shadows(op, stack, shadowed)) {
    no_grad.emplace(false);
  }
  const WriteThrough writes(op, stack);
  watch_after_autocast(op, stack, run);
  writes.finish();
  shapes.refresh();
  if (!shadowed.empty() && op.schema().is_mutable()) {
    std::for_each(shadowed.begin(), shadowed.end(), show_requires_grad);
  }
}

bool was_made_in_run(const Tensor& tensor, int64_t level) {
  return level <= static_cast<int64_t>(getDynamicLayerStack().size()) &&
      run_at(level).births.count(memory_of(tensor)) > 0;
}

std::optional<Tensor> read_for_all_samples(const std::string& reader, const Tensor& value) {
  const auto* batched = maybeGetBatchedImpl(value);
  const auto level = batched->level();
  auto& run = run_at(level);
  const Outside outside(level);
  auto all = moveBatchDimToFront(batched->value(), batched->bdim());
  if (all.size(0) > 1 && all.numel() > 0) {
    // Rounding may have made the riders differ from the leader, even if they began as its copies.
    all = run.riders ? like_the_leader(run, all, 0) : all;
    const auto rows = all.detach().resolve_conj().resolve_neg().unsqueeze(-1).flatten(1);
    const auto bytes = rows.clone(MemoryFormat::Contiguous).view(kByte);
    if (!bytes.eq(bytes[0]).all().item<bool>()) {
      const auto leader = tell("diverged", level, {rows, reader});
      return leader.empty() ? std::nullopt : std::optional(all[leader[0].toInt()]);
    }
  }
  const auto first = all[0];
  tell("read", level, {first.numel() == 1 ? IValue(first.item()) : IValue(first)});
  return first;
}

Tensor without_riders(const Tensor& operand) {
  return like_the_leader(run_at(getDynamicLayerStack().back().layerId()), operand);
}

// Python calls these kernels by their key, so that no transform and no mode sees the calls.
TORCH_LIBRARY_FRAGMENT(_vmap, m) {
  const auto define = [&](const char* schema, auto* kernel) {
    m.def(schema, torch::dispatch(DispatchKey::CPU, kernel));
  };
  define(
      "change_riders(int level, Tensor? is_member, Tensor? leader, int way_depth, int way_epoch) "
      "-> int",
      change_riders);
  define("count_births(int level) -> (int, int)", count_births);
  define("count_draws(int level) -> int", count_draws);
  define("end_run(int level, bool wants_draws) -> (int[], Tensor[], int[], bool)", end_run);
  define("gather(int level, Tensor source, Tensor?[] indices) -> Tensor", gather);
  define("is_gathered_copy(Tensor tensor) -> bool", is_gathered_copy);
  define("is_older(int level, Tensor tensor) -> bool", is_older);
  define("levels_sharing_call(str name) -> int[]", levels_sharing_call);
  define("may_overlap(Tensor tensor) -> bool", may_overlap);
  define("read_value(Tensor tensor) -> Tensor", read_value);
  define("set_repeating_draws(bool is_repeating) -> (bool, bool)", set_repeating_draws);
  define("set_scope(int level, int scope) -> ()", set_scope);
  define("shadow_or_self(Tensor tensor) -> Tensor", shadow_or_self);
  define("shared_reads(int level) -> int[]", shared_reads);
  define("storage_users(Tensor tensor) -> int", storage_users);
  define("update_statistic(int level, Tensor tensor) -> bool", update_statistic);
}

} // namespace at::functorch
