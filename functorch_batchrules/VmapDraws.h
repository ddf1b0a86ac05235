#pragma once

#include <ATen/functorch/VmapRunState.h>

// NOTE [ Draws of a run ]
// A sample whose branch depends on a random number must get that number again in its later run, or
// the branch would be biased. Setting the generator back would repeat numbers for other threads. So
// each run keeps what it draws, under a key that is the same in every run: the operator, its
// options, shape and seed, and how many such draws came before. A later run draws as usual, and
// Python then puts its samples' earlier numbers in the place of the new ones.
//
// Most runs are never followed by another, so the memory for this is bounded. Numbers beyond the
// bound, and those that a fused kernel draws for itself, are not kept. If the samples' branches
// depend on them, the later run gives other answers than the first, and vmap raises.

namespace at::functorch::runs {

// Follows one call of an operator that may draw.
class Draw {
 public:
  enum class Kind {
    // The result is noise, and its tensor arguments give no more than a shape.
    Noise,
    // The distribution has tensors as parameters.
    Parametrized,
    // The same, and how many numbers an element uses up depends on them.
    Rejection,
    // The operator draws inside its kernel, or not at all.
    Other,
  };

  Draw(Run& run, const OperatorHandle& op, Stack* stack);

  // Whether the call should be expanded into its parts, so that the draw among them is seen.
  bool is_composite() const;

  // Called once the results are on the stack, which it may replace.
  void finish();

 private:
  void keep(int64_t key, const Tensor& numbers);

  Run& run_;
  const OperatorHandle& op_;
  Stack* stack_;
  Kind kind_;
  c10::SmallVector<IValue, 8> arguments_;
  bool is_watched_ = false;
  // With randomness="same", the generator's state before a draw that reads tensors.
  Tensor state_;
};

// Copies a kept draw before the function writes into it.
void before_write_into_draw(Run& run, Memory memory);

// While a draw is repeated, as by checkpoint in its backward pass, runs neither keep nor replace
// it. Returns the previous setting, and whether riders have changed the numbers since the last
// call.
std::tuple<bool, bool> set_repeating_draws(bool is_repeating);

// While it lives, the call under way is recorded by a grad, which saves its dropout mask anyway.
class RecordedDraw {
 public:
  RecordedDraw();
  RecordedDraw(const RecordedDraw&) = delete;
  RecordedDraw& operator=(const RecordedDraw&) = delete;
  ~RecordedDraw();
};

} // namespace at::functorch::runs
