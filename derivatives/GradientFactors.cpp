#include <torch/csrc/autograd/GradientFactors.h>

#include <ATen/Functions.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/BuiltInGraphs.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <map>
#include <unordered_map>

namespace torch::autograd::deferred {
namespace {

using at::DimVector;
using at::Tensor;
using namespace generated;

enum class Kind {
  Mm,
  Addmm,
  Bmm,
  Baddbmm,
  Mv,
  Addmv,
  Convolution,
  Scan,
  Embedding,
  EmbeddingBag,
  IndexSelect,
  Index,
  Slice
};

std::optional<Kind> kind_of(const Node& node) {
  static const std::unordered_map<std::string, Kind> kinds{
      {"AddmmBackward0", Kind::Addmm},
      {"AddmvBackward0", Kind::Addmv},
      {"BaddbmmBackward0", Kind::Baddbmm},
      {"BmmBackward0", Kind::Bmm},
      {"ConvolutionBackward0", Kind::Convolution},
      {"EmbeddingBackward0", Kind::Embedding},
      {"EmbeddingBagBackward0", Kind::EmbeddingBag},
      {"IndexBackward0", Kind::Index},
      {"IndexSelectBackward0", Kind::IndexSelect},
      {"MmBackward0", Kind::Mm},
      {"MvBackward0", Kind::Mv},
      {"RnnScanBackward0", Kind::Scan},
      {"SelectBackward0", Kind::Slice},
      {"SliceBackward0", Kind::Slice}};
  const auto found = is_generated(node) ? kinds.find(node.name()) : kinds.end();
  return found == kinds.end() ? std::nullopt : std::optional(found->second);
}

template <typename T>
T& as(Node& node) {
  return dynamic_cast<T&>(node);
}

// Returns nothing for a tensor that is sparse or nested, or has symbolic sizes.
std::optional<at::IntArrayRef> shape_of(const Node& node, uint32_t output) {
  const auto& metadata = node.input_metadata(output);
  if (metadata.is_nested_tensor() || metadata.options().layout() != at::kStrided) {
    return std::nullopt;
  }
  return c10::asIntArrayRefSlowOpt(metadata.shape_as_dim_vector());
}

int64_t product_of(at::IntArrayRef sizes) {
  return c10::multiply_integers(sizes);
}

bool is_by_columns(c10::SymIntArrayRef strides) {
  return strides.size() == 2 && strides[0] == 1 && strides[1] != 1;
}

// In the options of a convolution, one number may stand for all dimensions.
int64_t at_dim(const std::vector<c10::SymInt>& values, int64_t dim) {
  return values[values.size() == 1 ? 0 : dim].expect_int();
}

class Finder {
 public:
  Finder(Node& node, at::IntArrayRef result) : node_(node), result_(result) {}

  c10::SmallVector<Use, 3> find(Kind kind) {
    switch (kind) {
      case Kind::Mm: {
        const auto& mm = as<MmBackward0>(node_);
        matrix(0, result_[1], is_by_columns(mm.self_sym_strides));
        matrix(1, result_[0], is_by_columns(mm.mat2_sym_strides));
        break;
      }
      case Kind::Addmm: {
        const auto& addmm = as<AddmmBackward0>(node_);
        if (addmm.alpha.equal(1)) {
          matrix(1, result_[1], is_by_columns(addmm.mat1_sym_strides));
          matrix(2, result_[0], is_by_columns(addmm.mat2_sym_strides));
        }
        break;
      }
      case Kind::Bmm:
        matrix(0, result_[2]);
        matrix(1, result_[1]);
        break;
      case Kind::Baddbmm:
        if (as<BaddbmmBackward0>(node_).alpha.equal(1)) {
          matrix(1, result_[2]);
          matrix(2, result_[1]);
        }
        break;
      case Kind::Mv:
        matrix(0, 1);
        break;
      case Kind::Addmv:
        if (as<AddmvBackward0>(node_).alpha.equal(1)) {
          matrix(1, 1);
        }
        break;
      case Kind::Convolution:
        filters(as<ConvolutionBackward0>(node_));
        break;
      case Kind::Scan:
        // The edges of w_ih, w_hh and w_hr.
        for (const size_t edge : {3, 4, 7}) {
          matrix(edge, result_[1] * result_[2]);
        }
        break;
      case Kind::Embedding:
        if (const auto& table = as<EmbeddingBackward0>(node_);
            !table.scale_grad_by_freq && !table.sparse) {
          rows();
        }
        break;
      case Kind::EmbeddingBag:
        bags(as<EmbeddingBagBackward0>(node_));
        break;
      case Kind::IndexSelect:
        if (as<IndexSelectBackward0>(node_).dim == 0) {
          rows();
        }
        break;
      case Kind::Index:
        if (as<IndexBackward0>(node_).indices_.size() == 1) {
          rows();
        }
        break;
      case Kind::Slice:
        if (operand(0) && range_taken_by(node_)) {
          uses_.push_back({&node_, 0, Form::Slice, {}, product_of(result_)});
        }
    }
    return uses_;
  }

 private:
  std::optional<at::IntArrayRef> operand(size_t edge) const {
    const Edge& next = node_.next_edge(edge);
    const auto shape = next.is_valid() ? shape_of(*next.function, next.input_nr) : std::nullopt;
    return shape && !shape->empty() && product_of(*shape) && product_of(result_) ? shape
                                                                                 : std::nullopt;
  }

  void product(size_t edge, const DimVector& shape, int64_t positions, bool is_transposed = false) {
    const auto numel = shape[0] * positions * (shape[1] + shape[2]);
    uses_.push_back({&node_, edge, Form::Product, shape, numel, is_transposed});
  }

  void matrix(size_t edge, int64_t positions, bool is_transposed = false) {
    if (const auto shape = operand(edge)) {
      const auto groups = shape->size() == 3 ? shape->front() : 1;
      product(edge, {groups, shape->end()[-2], shape->back()}, positions, is_transposed);
    }
  }

  void filters(const ConvolutionBackward0& node) {
    const auto shape = operand(1);
    if (!shape || node.input_metadata(0).options().dtype().isScalarType(at::kComplexFloat) ||
        node.input_metadata(0).options().dtype().isScalarType(at::kComplexDouble)) {
      return;
    }
    auto positions = result_[0];
    for (const auto dim : c10::irange(static_cast<int64_t>(result_.size()) - 2)) {
      auto size = result_[2 + dim];
      // A transposed convolution has a window for each position of its input.
      if (node.transposed) {
        size += 2 * at_dim(node.padding, dim) - at_dim(node.output_padding, dim) -
            at_dim(node.dilation, dim) * ((*shape)[2 + dim] - 1);
        size = (size - 1) / at_dim(node.stride, dim) + 1;
      }
      positions *= size;
    }
    const auto groups = node.groups.expect_int();
    product(1, {groups, shape->front() / groups, product_of(shape->slice(1))}, positions);
    uses_.back().is_only_for_clipping = true;
  }

  // Mode 2 takes the maximum, whose gradient goes to another row in each column.
  void bags(const EmbeddingBagBackward0& node) {
    if (node.mode != 2 && !node.scale_grad_by_freq && !node.sparse) {
      rows();
    }
    for (Use& use : uses_) {
      use.is_only_for_clipping = true;
    }
  }

  void rows() {
    const auto dtype = c10::typeMetaToScalarType(node_.input_metadata(0).options().dtype());
    if (const auto shape = operand(0); shape && !at::isComplexType(dtype)) {
      const DimVector matrices{1, shape->front(), product_of(shape->slice(1))};
      uses_.push_back({&node_, 0, Form::Rows, matrices, product_of(result_)});
    }
  }

  Node& node_;
  at::IntArrayRef result_;
  c10::SmallVector<Use, 3> uses_;
};

// For the result first @ second, of matrices or of stacks of them.
Factors of_product(bool is_first, const Tensor& cotangent, const SavedVariable& other) {
  const auto stacked = [](const Tensor& t) { return t.dim() == 2 ? t.unsqueeze(0) : t; };
  const Tensor saved = other.unpack();
  if (saved.layout() != at::kStrided) {
    return {};
  }
  const Tensor g = stacked(cotangent), x = stacked(saved.conj());
  return is_first ? Factors{g.mT(), x.mT()} : Factors{x, g};
}

Factors of_outer_product(const Tensor& cotangent, const SavedVariable& vector) {
  return {cotangent.view({1, 1, -1}), vector.unpack().conj().view({1, 1, -1})};
}

// Each position of `small` meets one window of `large`. Both are [N, channels, *positions].
Factors of_convolution(const ConvolutionBackward0& node, const Tensor& cotangent) {
  const Tensor input = node.input_.unpack();
  const Tensor& small = node.transposed ? input : cotangent;
  Tensor large = node.transposed ? cotangent : input;
  const auto filter = *shape_of(*node.next_edge(1).function, node.next_edge(1).input_nr);
  const auto rank = small.dim() - 2;
  DimVector padding;
  for (auto dim = rank - 1; dim >= 0; --dim) {
    padding.append(2, at_dim(node.padding, dim));
  }
  large = at::constant_pad_nd(large, padding);
  for (const auto dim : c10::irange(rank)) {
    const auto dilation = at_dim(node.dilation, dim), span = (filter[2 + dim] - 1) * dilation + 1;
    large = large.unfold(2 + dim, span, at_dim(node.stride, dim))
                .narrow(2 + dim, 0, small.size(2 + dim))
                .slice(-1, 0, span, dilation);
  }
  const auto groups = node.groups.expect_int(), positions = small.numel() / small.size(1);
  const auto by_position = [&](const Tensor& t) {
    const auto grouped = t.unflatten(1, {groups, -1}).movedim(2, 2 + rank).transpose(0, 1);
    return grouped.reshape({groups, positions, -1});
  };
  return {by_position(small), by_position(large)};
}

Factors of_rows(const Use& use, const Tensor& rows, const Tensor& cotangent) {
  const Tensor values = cotangent.reshape({1, -1, use.matrices[2]});
  return {rows.reshape(-1).to(values.device(), at::kLong), values};
}

Factors of_embedding(const Use& use, const Tensor& cotangent) {
  const auto& node = as<EmbeddingBackward0>(*use.node);
  auto factors = of_rows(use, node.indices_.unpack(), cotangent);
  if (const auto padding = node.padding_idx.expect_int(); padding >= 0) {
    factors.right = factors.right.masked_fill(factors.left.eq(padding).unsqueeze(1), 0);
  }
  return factors;
}

// Each index gets the cotangent of its bag, times its own share in that bag.
Factors of_embedding_bag(const Use& use, const Tensor& cotangent) {
  const auto& node = as<EmbeddingBagBackward0>(*use.node);
  const Tensor indices = node.indices_.unpack(), offsets = node.offsets_.unpack();
  const Tensor weights = node.per_sample_weights_.unpack();
  if (indices.dim() != 1 || indices.size(0) == 0 || indices.size(0) >= use.matrices[1]) {
    return {};
  }
  const auto count = cotangent.size(0);
  const Tensor places = at::arange(indices.size(0), offsets.options());
  const Tensor found = at::searchsorted(offsets, places, /*out_int32=*/false, /*right=*/true) - 1;
  // With include_last_offset, an index can lie beyond the last bag.
  const Tensor counts = found.lt(count).logical_and(indices.ne(node.padding_idx));
  const Tensor bags = found.clamp_max(count - 1);
  Tensor values = cotangent.index_select(0, bags);
  if (node.mode == 1) {
    const Tensor sizes =
        at::zeros({count}, bags.options()).index_add(0, bags, counts.to(at::kLong));
    values = values / sizes.index_select(0, bags).unsqueeze(1);
  }
  values = weights.defined() ? values * weights.unsqueeze(1) : values;
  return of_rows(use, indices, values.masked_fill(counts.logical_not().unsqueeze(1), 0));
}

Factors of_index(const Use& use, const Tensor& cotangent) {
  const Tensor rows = as<IndexBackward0>(*use.node).indices_[0].unpack();
  if (!rows.defined() || (rows.dtype() != at::kLong && rows.dtype() != at::kInt)) {
    return {};
  }
  // A negative index counts from the end.
  return of_rows(use, rows.remainder(use.matrices[1]), cotangent);
}

Tensor joined(const std::vector<Factors>& terms, Tensor Factors::* side, int64_t dim) {
  const auto parts = c10::fmap(terms, [&](const Factors& term) { return term.*side; });
  return parts.size() == 1 ? parts[0] : at::cat(parts, dim);
}

// Each pass takes slices that do not overlap, and joins them with zeros in the gaps.
Tensor sum_of_slices(at::IntArrayRef shape, const std::vector<Factors>& terms) {
  const auto dim = terms[0].range.dim;
  // By start and length.
  std::map<std::pair<int64_t, int64_t>, Tensor> slices;
  for (const auto& term : terms) {
    Tensor& slice = slices[{term.range.start, term.range.length}];
    slice = slice.defined() ? slice + term.right : term.right;
  }
  const Tensor zero = at::zeros({}, terms[0].right.options());
  Tensor total;
  while (!slices.empty()) {
    std::vector<Tensor> parts;
    int64_t end = 0;
    const auto fill_up_to = [&](int64_t start) {
      if (start > end) {
        DimVector gap(shape);
        gap[dim] = start - end;
        parts.push_back(zero.expand(gap));
      }
    };
    for (auto next = slices.begin(); next != slices.end(); next = slices.lower_bound({end, 0})) {
      const auto [start, length] = next->first;
      fill_up_to(start);
      parts.push_back(std::move(next->second));
      slices.erase(next);
      end = start + length;
    }
    fill_up_to(shape[dim]);
    const Tensor layer = at::cat(parts, dim).contiguous();
    total = total.defined() ? total + layer : layer;
  }
  return total;
}

} // namespace

c10::SmallVector<Use, 3> uses_in(Node& node) {
  const auto kind = kind_of(node);
  const auto result = kind ? shape_of(node, 0) : std::nullopt;
  return result ? Finder(node, *result).find(*kind) : c10::SmallVector<Use, 3>();
}

bool is_recurrent(const Node& node) {
  return kind_of(node) == Kind::Scan;
}

Factors factors_of(const Use& use, const Tensor& cotangent) {
  Node& node = *use.node;
  switch (*kind_of(node)) {
    case Kind::Mm: {
      const auto& mm = as<MmBackward0>(node);
      return of_product(use.edge == 0, cotangent, use.edge == 0 ? mm.mat2_ : mm.self_);
    }
    case Kind::Addmm: {
      const auto& addmm = as<AddmmBackward0>(node);
      return of_product(use.edge == 1, cotangent, use.edge == 1 ? addmm.mat2_ : addmm.mat1_);
    }
    case Kind::Bmm: {
      const auto& bmm = as<BmmBackward0>(node);
      return of_product(use.edge == 0, cotangent, use.edge == 0 ? bmm.mat2_ : bmm.self_);
    }
    case Kind::Baddbmm: {
      const auto& baddbmm = as<BaddbmmBackward0>(node);
      return of_product(
          use.edge == 1, cotangent, use.edge == 1 ? baddbmm.batch2_ : baddbmm.batch1_);
    }
    case Kind::Mv:
      return of_outer_product(cotangent, as<MvBackward0>(node).vec_);
    case Kind::Addmv:
      return of_outer_product(cotangent, as<AddmvBackward0>(node).vec_);
    case Kind::Convolution:
      return of_convolution(as<ConvolutionBackward0>(node), cotangent);
    case Kind::Embedding:
      return of_embedding(use, cotangent);
    case Kind::IndexSelect:
      return of_rows(use, as<IndexSelectBackward0>(node).index_.unpack(), cotangent);
    case Kind::Index:
      return of_index(use, cotangent);
    case Kind::EmbeddingBag:
      return of_embedding_bag(use, cotangent);
    case Kind::Slice: {
      const auto range = *range_taken_by(node);
      const bool is_select = dynamic_cast<SelectBackward0*>(&node);
      return {{}, is_select ? cotangent.unsqueeze(range.dim) : cotangent, range};
    }
    case Kind::Scan:
      break;
  }
  return {};
}

Tensor written_out(const Use& use, at::IntArrayRef shape, std::vector<Factors> terms) {
  if (use.form == Form::Slice) {
    return sum_of_slices(shape, terms);
  }
  const Tensor left = joined(terms, &Factors::left, use.form == Form::Rows ? 0 : 1);
  const Tensor right = joined(terms, &Factors::right, 1);
  terms.clear();
  if (use.form == Form::Rows) {
    return at::embedding_dense_backward(right.squeeze(0), left, use.matrices[1], -1, false)
        .view(shape);
  }
  // Under vmap, mm folds the samples into one product where bmm would copy a shared factor.
  const auto times = [](const Tensor& a, const Tensor& b) {
    return a.size(0) == 1 ? a.squeeze(0).t().mm(b.squeeze(0)) : a.mT().bmm(b);
  };
  return use.is_transposed ? times(right, left).t() : times(left, right).view(shape);
}

} // namespace torch::autograd::deferred
