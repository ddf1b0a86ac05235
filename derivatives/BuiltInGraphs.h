#pragma once

#include <torch/csrc/autograd/function.h>

#include <vector>

namespace torch::autograd {

bool has_hooks(Node& node);

// Whether derivatives.yaml has generated the node's class.
bool is_generated(const Node& node);

// Whether the node runs only PyTorch's own code: it has no hook, and is no custom Function.
bool is_built_in(Node& node);

// Returns each node that a backward pass from those outputs can reach. As the engine does, it
// leaves out those whose topological number is too low for them to lead to an input of the pass.
std::vector<Node*> nodes_behind(at::TensorList outputs, uint64_t lowest_number = 0);

} // namespace torch::autograd
