#include <ATen/ATen.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/functorch/VmapRiders.h>
#include <ATen/native/Differentiation.h>
#include <c10/util/ScopeExit.h>

#include <unordered_set>

// See NOTE [ Riders ]

namespace at::functorch::runs {
namespace {

thread_local int64_t runs_in_ways = 0;

// What a vjp has saved, or a function has kept, is still in the wrapper of a grad that has ended.
const BatchedTensorImpl* batched_impl(const Tensor& tensor) {
  const auto* wrapper = maybeGetTensorWrapper(tensor);
  return maybeGetBatchedImpl(wrapper && !wrapper->is_alive() ? wrapper->value() : tensor);
}

// For use outside the run's level: the mask of members, shaped to broadcast against a batch.
Tensor members_beside(Run& run, const Tensor& batch, int64_t batch_dim) {
  auto& riders = *run.riders;
  if (riders.is_member.device() != batch.device()) {
    riders.is_member = riders.is_member.to(batch.device());
    riders.leader = riders.leader.to(batch.device());
  }
  DimVector shape(batch.dim(), 1);
  shape[batch_dim] = riders.is_member.size(0);
  return riders.is_member.view(shape);
}

// Whether a copy of the argument at that position would be wrong, or needless.
bool keeps_its_operand(const FunctionSchema& schema, ArrayRef<IValue> arguments, size_t position) {
  // These look at the storage around their operands.
  static const std::unordered_set<std::string> of_storage{
      "aten::_has_same_storage_numel", "aten::_new_zeros_with_same_feature_meta",
      "aten::as_strided_copy", "aten::as_strided_scatter", "aten::is_set_to"};
  // These only move a few elements of their first operand, which may be a large table.
  static const std::unordered_set<std::string> lookups{
      "aten::embedding", "aten::gather", "aten::index", "aten::index_select", "aten::take"};
  return schema.arguments()[position].alias_info() || is_written(schema, arguments, position) ||
      of_storage.count(schema.name()) || (position == 0 && lookups.count(schema.name()));
}

bool is_tracked_at(const Tensor& tensor, int64_t level) {
  const auto* wrapper = maybeGetTensorWrapper(tensor);
  return wrapper && wrapper->level() == level &&
      ((GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined());
}

// The backward pass runs after the way has ended, so what it saves must already hold the leader's
// values. And where the leader's derivative is infinite, a rider's zero gradient becomes NaN, which
// the hook removes.
Tensor cut_off(Run& run, const Tensor& operand, bool is_viewed, int64_t grad_level) {
  if (!is_from_outside_the_way(run, operand) && !is_stale(run, operand)) {
    return operand;
  }
  const bool has_gradient = is_tracked_at(operand, grad_level);
  const bool is_copied = !is_viewed && is_stale(run, operand);
  if (!is_strided(operand) || (!has_gradient && !is_copied)) {
    return operand;
  }
  const auto result = is_copied ? operand.clone() : operand.alias();
  if (has_gradient) {
    result.register_hook(
        [is_member = makeBatched(run.riders->is_member, 0, run.level)](const Tensor& gradient) {
          return at::where(is_member.to(gradient.device()), gradient, gradient.new_zeros({}));
        });
  }
  return result;
}

} // namespace

void set_riders(Run& run, std::optional<Riders> riders) {
  runs_in_ways -= is_in_a_way(run);
  run.riders = std::move(riders);
  run.epoch += 1;
  runs_in_ways += is_in_a_way(run);
}

Tensor like_the_leader(Run& run, const Tensor& batch, int64_t batch_dim) {
  // An expanded tensor stays expanded, unless a derivative tells its elements apart.
  auto distinct = batch;
  if (!native::is_differentiated(batch)) {
    if (batch.stride(batch_dim) == 0) {
      return batch;
    }
    for (const auto dim : c10::irange(batch.dim())) {
      if (batch.stride(dim) == 0 && batch.size(dim) > 1) {
        distinct = distinct.narrow(dim, 0, 1);
      }
    }
  }
  const auto is_member = members_beside(run, batch, batch_dim);
  const auto leaders = distinct.detach().index_select(batch_dim, run.riders->leader);
  const auto copy = at::where(is_member, distinct, leaders);
  return distinct.is_same(batch) ? copy : copy.expand(batch.sizes());
}

Tensor like_the_leader(Run& run, const Tensor& tensor) {
  const auto* batched = batched_impl(tensor);
  if (!run.riders || !batched || batched->level() != run.level || !is_strided(tensor)) {
    return tensor;
  }
  Tensor copy;
  {
    const Outside outside(run.level);
    copy = like_the_leader(run, batched->value(), batched->bdim());
  }
  return copy.is_same(batched->value()) ? tensor : makeBatched(copy, batched->bdim(), run.level);
}

bool is_stale(const Run& run, const Tensor& tensor) {
  if (!run.riders || !is_mapped_at(tensor, run.level)) {
    return false;
  }
  const auto birth = run.births.find(memory_of(tensor));
  return birth == run.births.end() || birth->second.epoch != run.epoch || !birth->second.is_alike;
}

c10::SmallVector<Memory, 4>
replace_stale_operands(Run& run, const OperatorHandle& op, Stack* stack) {
  c10::SmallVector<Memory, 4> copies;
  const auto count = op.schema().arguments().size();
  for (const auto i : c10::irange(count)) {
    auto& argument = torch::jit::peek(*stack, i, count);
    bool has_stale = false;
    each_tensor(argument, [&](const Tensor& t) { has_stale |= is_stale(run, t); });
    if (!has_stale || keeps_its_operand(op.schema(), arguments_of(op, stack), i)) {
      continue;
    }
    replace_tensors(argument, [&](const Tensor& t) {
      const auto copy = is_stale(run, t) ? like_the_leader(run, t) : t;
      if (!copy.is_same(t)) {
        copies.push_back(memory_of(copy));
        run.births[copies.back()] = {run.born++, run.epoch, /*is_alike=*/true};
      }
      return copy;
    });
  }
  return copies;
}

bool is_from_outside_the_way(const Run& run, const Tensor& tensor) {
  if (!is_in_a_way(run)) {
    return false;
  }
  const auto birth = run.births.find(memory_of(tensor));
  return birth == run.births.end() || birth->second.epoch < run.riders->way_epoch;
}

void overwrite_riders(Run& run, const Tensor& target) {
  const auto* batched = batched_impl(target);
  const Outside outside(run.level);
  batched->value().copy_(like_the_leader(run, batched->value(), batched->bdim()));
}

RidersRows::RidersRows(Run& run, const Tensor& target) : level_(run.level) {
  const auto* batched = batched_impl(target);
  const Outside outside(level_);
  batch_ = batched->value();
  // A norm updates its running statistics without changing their version, which autograd has saved.
  if (!native::is_differentiated(batch_)) {
    batch_ = with_wrappers_of(batch_, plain(batch_).variable_data(), 0);
  }
  before_ = batch_.clone();
  is_member_ = members_beside(run, batch_, batched->bdim());
}

void RidersRows::restore() const {
  const Outside outside(level_);
  batch_.copy_(at::where(is_member_, batch_, before_));
}

bool are_ways_in_use() {
  return runs_in_ways > 0;
}

void cut_off_riders(const OperatorHandle& op, Stack* stack) {
  // The calls that cut an operand off come here too.
  thread_local bool is_cutting = false;
  const auto level = getDynamicLayerStack().back().layerId();
  const bool is_grad = getDynamicLayerStack().back().key() == TransformType::Grad;
  const auto& parameters = op.schema().arguments();
  bool is_tracked = false;
  for (const auto& argument : arguments_of(op, stack)) {
    each_tensor(argument, [&](const Tensor& t) { is_tracked |= is_tracked_at(t, level); });
  }
  if (is_cutting || !is_tracked) {
    return;
  }
  is_cutting = true;
  const auto done = c10::make_scope_exit([] { is_cutting = false; });
  for (Run* run : running()) {
    if (!is_in_a_way(*run) || run->riders->way_depth < level) {
      continue;
    }
    for (const auto i : c10::irange(parameters.size())) {
      auto& argument = torch::jit::peek(*stack, i, parameters.size());
      const auto* alias = parameters[i].alias_info();
      if (alias && alias->isWrite()) {
        each_tensor(argument, [&](const Tensor& t) {
          TORCH_CHECK(
              !is_from_outside_the_way(*run, t),
              "vmap: a function of cond or while_loop writes a differentiated value into a tensor "
              "that it has not made. Let it work on a clone, and return that.");
        });
      } else if (is_grad && !is_written(op.schema(), arguments_of(op, stack), i)) {
        replace_tensors(argument, [&](const Tensor& t) { return cut_off(*run, t, alias, level); });
      }
    }
  }
}

} // namespace at::functorch::runs
