#pragma once

#include <ATen/core/DimVector.h>
#include <torch/csrc/autograd/function.h>

#include <functional>
#include <optional>

namespace torch::autograd::deferred {

// Which elements of an earlier tensor, its base, an operand in the autograd graph consists of.
// `F.linear` transposes its weight anew in each call, so only this tells that two calls use the
// same matrix. The strides count as if the base were contiguous.
struct OperandView {
  const Node* base = nullptr;
  uint32_t base_output = 0;
  at::DimVector sizes, strides;
  int64_t offset = 0;
  // The operand's type, and the narrowest through which its gradient passes on the way to the base.
  at::ScalarType dtype{}, narrowest{};

  int64_t numel() const;
  // Returns nothing if that shape would need a copy.
  std::optional<OperandView> reshaped(at::IntArrayRef shape) const;
  bool operator<(const OperandView& other) const;
};

// The range of one dimension that a select or a slice with a step of 1 has taken.
struct Range {
  int64_t dim, start, length;
};

std::optional<Range> range_taken_by(const Node& node);

// Follows an edge back through views, copies and casts, up to a node that `is_watched`: someone
// looks at its gradient. Returns nothing for a tensor that is not strided, or has symbolic sizes.
std::optional<OperandView> view_behind(
    const Edge& edge,
    const std::function<bool(Node&)>& is_watched);

} // namespace torch::autograd::deferred
