#pragma once

#include <torch/csrc/autograd/OperandViews.h>

namespace torch::autograd::deferred {

// How the gradient of an operand is made of smaller tensors, with T the number of positions.
enum class Form {
  // left [G, T, m] and right [G, T, n] give the G matrices left^T right.
  Product,
  // Row t of right [1, T, n] is added to row left[t] of a matrix of zeros, as for an embedding.
  Rows,
  // right fills a Range of a tensor of zeros, as for x[t].
  Slice,
};

struct Factors {
  at::Tensor left, right;
  Range range{};
};

// An operand of a node whose gradient has factors.
struct Use {
  Node* node;
  size_t edge;
  Form form;
  // For a Product or Rows, the shape [G, m, n] as which the operand is seen.
  at::DimVector matrices;
  // How many elements the factors have.
  int64_t numel;
  // Whether the operand of a Product lies in memory column by column, as its gradient then should.
  bool is_transposed = false;
  // Whether the operator's own kernel forms the gradient better, or in the operand's memory format.
  bool is_only_for_clipping = false;
};

// Returns the uses of a node that has a formula in factors.
c10::SmallVector<Use, 3> uses_in(Node& node);

// A recurrent layer's factors come out of its own backward; see WeightFactors in RNNScanBackward.h.
bool is_recurrent(const Node& node);

// The factors for any other node, which has been given that cotangent. They are undefined if what
// the node has saved turns out to have none.
Factors factors_of(const Use& use, const at::Tensor& cotangent);

// Returns the sum of the gradients of several uses that are like `use`, in the operand's shape.
at::Tensor written_out(const Use& use, at::IntArrayRef shape, std::vector<Factors> terms);

} // namespace torch::autograd::deferred
