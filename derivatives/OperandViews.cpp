#include <torch/csrc/autograd/OperandViews.h>

#include <ATen/TensorUtils.h>
#include <ATen/WrapDimUtils.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/BuiltInGraphs.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <tuple>
#include <unordered_set>

namespace torch::autograd::deferred {
namespace {

// Any tensor can serve as a base, so a long chain of views, as from `x = x[1:]`, is cut short.
constexpr int kLongestChain = 12;

// The tensor at the end of an edge, as its own base.
std::optional<OperandView> whole(const Node& node, uint32_t output) {
  const auto& metadata = node.input_metadata(output);
  if (metadata.is_nested_tensor() || metadata.options().layout() != at::kStrided) {
    return std::nullopt;
  }
  const auto sizes = c10::asIntArrayRefSlowOpt(metadata.shape_as_dim_vector());
  if (!sizes) {
    return std::nullopt;
  }
  const auto dtype = c10::typeMetaToScalarType(metadata.options().dtype());
  const auto strides = c10::contiguous_strides(*sizes);
  return OperandView{&node, output, at::DimVector(*sizes), strides, 0, dtype, dtype};
}

bool keeps_the_order_of_elements(const Node& node) {
  // clang-format off
  static const std::unordered_set<std::string> names{
      "AliasBackward0", "CloneBackward0", "ExpandBackward0", "ReshapeAliasBackward0",
      "SqueezeBackward0", "SqueezeBackward1", "SqueezeBackward2", "ToCopyBackward0",
      "UnsafeViewBackward0", "UnsqueezeBackward0", "ViewBackward0"};
  // clang-format on
  return names.count(node.name());
}

std::optional<at::DimVector> permutation_by(const Node& node, int64_t rank) {
  at::DimVector order;
  for (const auto dim : c10::irange(rank)) {
    order.push_back(dim);
  }
  if (rank == 0) {
    return std::nullopt;
  } else if (const auto* permute = dynamic_cast<const generated::PermuteBackward0*>(&node)) {
    order.assign(permute->dims.begin(), permute->dims.end());
    at::maybe_wrap_dims(order, rank);
  } else if (const auto* swap = dynamic_cast<const generated::TransposeBackward0*>(&node)) {
    std::swap(
        order[at::maybe_wrap_dim(swap->dim0, rank)], order[at::maybe_wrap_dim(swap->dim1, rank)]);
  } else if (dynamic_cast<const generated::TBackward0*>(&node)) {
    std::reverse(order.begin(), order.end());
  } else {
    return std::nullopt;
  }
  return order;
}

// The range of one output of split, chunk or unbind.
std::optional<Range> part_of_split(const Node& node, uint32_t output, int64_t rank) {
  if (const auto* unbind = dynamic_cast<const generated::UnbindBackward0*>(&node)) {
    return Range{at::maybe_wrap_dim(unbind->dim, rank), output, 1};
  }
  const auto* even = dynamic_cast<const generated::SplitBackward0*>(&node);
  const auto* uneven = dynamic_cast<const generated::SplitWithSizesBackward0*>(&node);
  if (!even && !uneven) {
    return std::nullopt;
  }
  Range range{at::maybe_wrap_dim(even ? even->dim : uneven->dim, rank), 0, 0};
  for (const auto i : c10::irange(output + 1)) {
    range.start += range.length;
    range.length = node.input_metadata(i).shape_as_dim_vector()[range.dim].expect_int();
  }
  return range;
}

// Applies the node's forward operator to the view of its argument. `result` has the shape and type.
std::optional<OperandView> replay(const Node& node, OperandView view, const OperandView& result) {
  const auto rank = static_cast<int64_t>(view.sizes.size());
  auto range = range_taken_by(node);
  range = range ? range : part_of_split(node, result.base_output, rank);
  if (range) {
    view.offset += range->start * view.strides[range->dim];
    view.sizes[range->dim] = range->length;
  } else if (const auto order = permutation_by(node, rank)) {
    const auto before = view;
    for (const auto dim : c10::irange(rank)) {
      view.sizes[dim] = before.sizes[(*order)[dim]];
      view.strides[dim] = before.strides[(*order)[dim]];
    }
  } else if (!keeps_the_order_of_elements(node)) {
    return std::nullopt;
  }
  if (view.numel() != result.numel() ||
      at::isComplexType(view.dtype) != at::isComplexType(result.dtype)) {
    return std::nullopt;
  }
  view.dtype = result.dtype;
  if (c10::elementSize(view.dtype) < c10::elementSize(view.narrowest)) {
    view.narrowest = view.dtype;
  }
  return view.reshaped(result.sizes);
}

std::optional<OperandView>
follow(const Edge& edge, const std::function<bool(Node&)>& is_watched, int length) {
  Node& node = *edge.function;
  const auto own = whole(node, edge.input_nr);
  if (!own || length == kLongestChain || node.num_outputs() != 1 || !is_generated(node) ||
      is_watched(node)) {
    return own;
  }
  const Edge& next = node.next_edge(0);
  const auto argument = next.is_valid() ? whole(*next.function, next.input_nr) : std::nullopt;
  if (!argument || !replay(node, *argument, *own) ||
      next.function->input_metadata(next.input_nr).device() !=
          node.input_metadata(edge.input_nr).device()) {
    return own;
  }
  const auto view = replay(node, *follow(next, is_watched, length + 1), *own);
  return view ? view : own;
}

} // namespace

int64_t OperandView::numel() const {
  return c10::multiply_integers(sizes);
}

std::optional<OperandView> OperandView::reshaped(at::IntArrayRef shape) const {
  auto view = *this;
  view.sizes = at::DimVector(shape);
  const auto found = at::detail::computeStride(sizes, strides, view.sizes);
  if (!found) {
    return std::nullopt;
  }
  view.strides = *found;
  // The stride of a dimension of size 1 is arbitrary, and must not tell equal views apart.
  for (const auto dim : c10::irange(shape.size())) {
    view.strides[dim] = shape[dim] == 1 ? 1 : view.strides[dim];
  }
  return view;
}

bool OperandView::operator<(const OperandView& other) const {
  const auto key = [](const OperandView& v) {
    return std::tie(v.base, v.base_output, v.offset, v.dtype, v.narrowest, v.sizes, v.strides);
  };
  return key(*this) < key(other);
}

std::optional<Range> range_taken_by(const Node& node) {
  if (const auto* select = dynamic_cast<const generated::SelectBackward0*>(&node)) {
    const auto& sizes = select->self_sym_sizes;
    const auto dim = at::maybe_wrap_dim(select->dim, static_cast<int64_t>(sizes.size()));
    const auto index = select->index.expect_int();
    return Range{dim, index < 0 ? index + sizes[dim].expect_int() : index, 1};
  }
  const auto* slice = dynamic_cast<const generated::SliceBackward0*>(&node);
  if (!slice || slice->step != 1) {
    return std::nullopt;
  }
  const auto dim =
      at::maybe_wrap_dim(slice->dim, static_cast<int64_t>(slice->self_sym_sizes.size()));
  const auto size = slice->self_sym_sizes[dim].expect_int();
  const auto start = slice->start.value_or(0).expect_int();
  const auto length = node.input_metadata(0).shape_as_dim_vector()[dim].expect_int();
  return Range{dim, std::clamp<int64_t>(start < 0 ? start + size : start, 0, size), length};
}

std::optional<OperandView> view_behind(
    const Edge& edge,
    const std::function<bool(Node&)>& is_watched) {
  const auto view = edge.is_valid() ? follow(edge, is_watched, 0) : std::nullopt;
  return view ? view->reshaped(view->sizes) : view;
}

} // namespace torch::autograd::deferred
