#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/DynamicLayer.h>
#include <c10/util/flat_hash_map.h>

#include <list>

// NOTE [ Runs of a vmap ]
// A run is one call of a vmap's function, on all of its samples or on some. It is never cut short.
// Where the samples disagree on a value that the function reads, the run goes on for one group, and
// each other group gets a run of its own afterwards. The package torch/_functorch/runs decides
// that. The C++ side sees every operator of a run, and does what would be too slow in Python:
//
//   VmapRuns      notes which memory the run has made, and tells Python of the calls that matter
//   VmapRiders    makes the samples that have left the group copy one that has not
//   VmapShadows   lets a mapped value be written into an unmapped tensor that the run has made
//   VmapCopies    makes x[i] at a mapped position behave as the view that it is in eager code
//   VmapDraws     keeps the random numbers that a later run will need again
//
// This file has the state that they share.

namespace at::functorch::runs {

using c10::OperatorHandle;
using torch::jit::Stack;
using Indices = c10::List<std::optional<Tensor>>;

// The address of a StorageImpl, which is the same for all views of a tensor and all their wrappers.
using Memory = const void*;

// What a run knows of a storage that one of its operators has made.
struct Birth {
  // How many storages the run had made before.
  int64_t number = 0;
  // The run's epoch at that time.
  int64_t epoch = 0;
  // Whether the riders' rows were copies of the leader's, in that epoch.
  bool is_alike = false;
};

// See NOTE [ Riders ]. Both tensors are as the levels outside the vmap see them.
struct Riders {
  // A bool for each sample, which is false for a rider.
  Tensor is_member;
  // The place in the batch of the member that the riders copy, as a tensor of one element.
  Tensor leader;
  // In a way of cond or while_loop: the innermost level at that call, and the way's first epoch.
  int64_t way_depth = 0, way_epoch = 0;
};

// See NOTE [ Shadows ]
struct Shadow {
  // It tells when the shadow can be freed, and keeps the address from being used again until then.
  c10::weak_intrusive_ptr<StorageImpl> original;
  // A plain tensor, in which each `period` bytes of the original come once for each sample.
  Tensor memory;
  int64_t period;
  // For each base of views of the original, its counterpart with the samples as first dimension.
  ska::flat_hash_map<const TensorImpl*, Tensor> twins;
};

// See NOTE [ Copies that stand for views ]
struct Copy {
  Tensor whole, source;
  Indices indices;
  // The storage of `whole` when it was gathered, and how many users that had.
  Memory first_memory = nullptr;
  size_t own_users = 0;
};

struct Copies {
  // Each copy is listed under its own memory, and under that of its source.
  ska::flat_hash_map<Memory, std::vector<std::shared_ptr<Copy>>> by_memory;
  // Their number, now and after those that nobody held were last forgotten.
  size_t count = 0, held = 0;
};

// See NOTE [ Draws of a run ]
struct Draws {
  // Python chooses one of the last three, at the run's first draw.
  enum class Mode { Unknown, Ignored, Kept, Inherited } mode = Mode::Unknown;
  // Names the way of cond or while_loop that is running.
  int64_t scope = 0;
  ska::flat_hash_map<size_t, size_t> counts;
  // For each kept draw: its key, its numbers, and their batch dim. That is -1 if the samples share
  // the numbers, and -2 if the state of the generator is kept in their place.
  std::vector<int64_t> keys;
  std::vector<Tensor> values;
  std::vector<int64_t> batch_dims;
  // The positions of those values that are the function's own tensors, and not copies.
  ska::flat_hash_map<Memory, size_t> borrowed;
  int64_t bytes = 0, largest = 0;
  bool is_complete = true;
};

struct Run {
  std::shared_ptr<bool> is_alive;
  int64_t level = 0;
  // An address may be used again, but never by a storage that is older than the run.
  ska::flat_hash_map<Memory, Birth> births;
  // Of the unmapped memory from outside: the running statistics that the samples have updated, and
  // all that they have read, any of which may turn out to be such a statistic.
  ska::flat_hash_set<Memory> statistics, read;
  // How many storages it has made, and the first of them that it has written since Python last
  // asked, or -1 for an older one.
  int64_t born = 0, oldest_written = 0;

  // It grows whenever the riders change.
  int64_t epoch = 0;
  std::optional<Riders> riders;

  ska::flat_hash_map<Memory, Shadow> shadows;
  // The size of all shadows, now and after those of dead tensors were last freed.
  size_t shadow_bytes = 0, live_shadow_bytes = 0;

  Copies copies;
  Draws draws;
};

// Those that have been used last come first. Some may be over.
std::list<Run>& runs_of_this_thread();

// The run of the vmap at that level, which is on the stack or has just been left by an Outside.
Run& run_at(int64_t level);

// The runs of all vmaps on the stack, the outermost first.
c10::SmallVector<Run*, 4> running();

// Calls the handler of that name in torch/_functorch/runs/events.py, once that is imported.
Stack tell(const char* event, int64_t level, const Stack& details);

// The details of an event that describe a call: the operator's two names, and its arguments.
Stack describe_call(const OperatorHandle& op, ArrayRef<IValue> arguments);

// The tensor inside all BatchedTensors and TensorWrappers.
const Tensor& plain(const Tensor& tensor);

Memory memory_of(const Tensor& tensor);

bool is_mapped_at(const Tensor& tensor, int64_t level);

// Whether the tensor has a storage that its strides describe.
bool is_strided(const Tensor& tensor);

// Puts the wrappers of `model` around a plain tensor that has `added` more dimensions in front.
Tensor with_wrappers_of(const Tensor& model, const Tensor& inner, int64_t added);

// Whether the call writes into that argument. The norms do so though their schemas do not say it.
bool is_written(const FunctionSchema& schema, ArrayRef<IValue> arguments, size_t position);

inline c10::ArrayRef<IValue> arguments_of(const OperatorHandle& op, const Stack* stack) {
  return torch::jit::last(*stack, op.schema().arguments().size());
}

// Calls `visit` on a tensor, or on each tensor of a list.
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

// Puts replace(t) in the place of each such tensor. A list is the caller's, so it is copied.
template <typename Replace>
void replace_tensors(IValue& value, const Replace& replace) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = replace(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (const auto i : c10::irange(list.size())) {
      IValue element = list.get(i);
      replace_tensors(element, replace);
      list.set(i, element);
    }
    value = list;
  }
}

// While it lives, operators skip that level and all inside it. A batch rule may use it too.
class Outside {
 public:
  explicit Outside(int64_t level);
  Outside(const Outside&) = delete;
  Outside& operator=(const Outside&) = delete;
  ~Outside();

 private:
  std::optional<c10::impl::ForceDispatchKeyGuard> keys_;
  c10::SmallVector<DynamicLayer, 2> left_;
};

} // namespace at::functorch::runs
