#pragma once

#include <ATen/functorch/VmapRunState.h>

// NOTE [ Copies that stand for views ]
// In eager code x[i] and x[i:i + 3] are views. At a mapped position no strides describe them, so
// they are gathered. To behave as a view, such a copy is kept in step with its source for as long
// as the function holds it: a write into either is followed by a scatter or a gather for the other.

namespace at::functorch::runs {

// Returns source.index(indices), as a copy that is kept in step until the run ends.
Tensor gather_as_view(Run& run, const Tensor& source, const Indices& indices);

// Whether two of a sample's elements may share memory. A scatter into those has a wrong derivative.
bool may_overlap(const Tensor& tensor);

void drop_copies(Run& run);

// Whether the tensor's memory is that of such a copy.
bool is_gathered_copy(const Tensor& tensor);

// Follows one call at the front of the transform stack.
class WriteThrough {
 public:
  WriteThrough(const OperatorHandle& op, const Stack* stack);
  WriteThrough(const WriteThrough&) = delete;
  WriteThrough& operator=(const WriteThrough&) = delete;
  ~WriteThrough();

  // Called once the operator has run. Passes its writes on.
  void finish() const;

 private:
  std::vector<Tensor> targets_;
};

} // namespace at::functorch::runs
