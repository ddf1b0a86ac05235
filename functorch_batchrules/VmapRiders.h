#pragma once

#include <ATen/functorch/VmapRunState.h>

// NOTE [ Riders ]
// A batch cannot shrink in the middle of a run. So the samples that have left the run's group stay
// in it as riders, whose results nobody uses. Their own values could make an operator raise or a
// loop go on for ever, since they are on a path that they would not have taken. So they compute
// copies of one member of the group, the leader: an operand from before the riders last changed is
// replaced by a copy in which their rows are the leader's.
//
// A way of cond, and a step of while_loop, has the samples that do not take it as riders for a
// while. Their results do matter afterwards, so the way must leave no trace on them: their rows of
// a tensor from outside are not written, and get no gradient, not even a NaN.

namespace at::functorch::runs {

// Begins a new epoch of the run.
void set_riders(Run& run, std::optional<Riders> riders);

// For use outside the run's level: the batch with the leader's values in the riders' rows.
Tensor like_the_leader(Run& run, const Tensor& batch, int64_t batch_dim);

// The same for a tensor as the vmap's function sees it.
Tensor like_the_leader(Run& run, const Tensor& tensor);

// Whether the riders' rows of a mapped tensor may differ from the leader's.
bool is_stale(const Run& run, const Tensor& tensor);

// Replaces the stale operands whose values a call reads. Returns the memory of the replacements.
c10::SmallVector<Memory, 4>
replace_stale_operands(Run& run, const OperatorHandle& op, Stack* stack);

inline bool is_in_a_way(const Run& run) {
  return run.riders && run.riders->way_depth > 0;
}

// Gives the riders the leader's values in a tensor that a way has made, and is about to update.
void overwrite_riders(Run& run, const Tensor& target);

// Whether a way is running, and the tensor is from before it.
bool is_from_outside_the_way(const Run& run, const Tensor& tensor);

// Saves the riders' rows of a mapped tensor that a way is about to write, to put them back.
class RidersRows {
 public:
  RidersRows(Run& run, const Tensor& target);
  void restore() const;

 private:
  int64_t level_;
  Tensor batch_, before_, is_member_;
};

// Whether any run on this thread is in a way.
bool are_ways_in_use();

// For a call at the level of a grad or a jvp between a vmap and its way. Cuts the riders off from
// the gradients of operands that are from outside the way.
void cut_off_riders(const OperatorHandle& op, Stack* stack);

} // namespace at::functorch::runs
