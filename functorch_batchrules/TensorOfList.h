#pragma once

#include <ATen/ATen.h>

#include <vector>

namespace at::functorch {

// Gives what at::tensor does. That writes through a pointer, which a transform's wrapper does not
// have and a tracer does not see.
inline Tensor tensor_of_list(IntArrayRef numbers, const TensorOptions& options) {
  std::vector<Tensor> pieces{at::empty({0}, options)};
  for (const auto number : numbers) {
    pieces.push_back(at::full({1}, number, options));
  }
  return at::cat(pieces);
}

} // namespace at::functorch
