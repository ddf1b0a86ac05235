// Stands in for the series' edits to the rules of indexing, by giving stock's rules only arguments
// that they get right. They miscount the dimensions that a mask leaves, and line up the values of
// an assignment wrongly unless the indexed dimensions come first.

#include <ATen/functorch/BatchRulesValues.h>

namespace at::functorch {
namespace {

using Indices = c10::List<std::optional<Tensor>>;

bool is_given(const std::optional<Tensor>& index) {
  return index && index->defined();
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == kBool || index.scalar_type() == kByte;
}

// Beside other indices, a mask of several dimensions becomes a vector of positions for each.
Indices with_flat_masks(const Tensor& self, const Indices& given) {
  if (std::count_if(given.begin(), given.end(), is_given) < 2) {
    return given;
  }
  Indices indices;
  int64_t dim = 0;
  for (const std::optional<Tensor> index : given) {
    const auto spanned = is_given(index) && is_mask(*index) ? index->dim() : 1;
    if (spanned > 1 && !is_mapped(*index) && dim + spanned <= self.dim() &&
        index->sym_sizes() == self.sym_sizes().slice(dim, spanned)) {
      for (const auto& positions : index->nonzero().unbind(1)) {
        indices.push_back(positions);
      }
    } else {
      indices.push_back(index);
    }
    dim += spanned;
  }
  return indices;
}

class IndexedFirst {
 public:
  IndexedFirst(const Tensor& self, const Indices& given) {
    DimVector sliced;
    int64_t dim = 0;
    for (const std::optional<Tensor> index : given) {
      if (!is_given(index)) {
        sliced.push_back(dim++);
        continue;
      }
      leading_ = indices.empty() ? dim : leading_;
      const bool mask = is_mask(*index);
      for (int64_t spanned = mask ? index->dim() : 1; spanned > 0; --spanned) {
        order.push_back(dim++);
      }
      rank_ = std::max(rank_, mask ? 1 : index->dim());
      indices.push_back(index);
    }
    const auto indexed = static_cast<int64_t>(order.size());
    needed = dim <= self.dim() && indexed > 0 && order.back() != indexed - 1;
    // Indices that are not adjacent put their dimensions first in any case.
    leading_ = needed && order.back() - order.front() == indexed - 1 ? leading_ : 0;
    result_rank_ = self.dim() - indexed + rank_;
    order.append(sliced);
    for (; dim < self.dim(); ++dim) {
      order.push_back(dim);
    }
  }

  Tensor values(const Tensor& given) const {
    return given.dim() == 0
        ? given
        : pad_rank(given, result_rank_).movedim(range(leading_, leading_ + rank_), range(0, rank_));
  }

  bool needed;
  DimVector order;
  Indices indices;

 private:
  int64_t leading_ = 0, rank_ = 0, result_rank_;
};

// These schemas begin with self and the indices, and then have the values, if any.
void indexed_first(const RuleCall& call) {
  if (took_mapped_masks(call)) {
    return;
  }
  const Tensor self = call[0].toTensor();
  call[1] = with_flat_masks(self, call[1].toOptionalTensorList());
  const IndexedFirst view(self, call[1].toOptionalTensorList());
  if (!call.find("values") || !view.needed) {
    return call.run_rule();
  }
  call[0] = self.permute(view.order);
  call[1] = view.indices;
  call[2] = view.values(call[2].toTensor());
  call.op.callBoxed(call.stack);
  call.stack->back() = call.op.schema().is_mutable()
      ? self
      : call.stack->back().toTensor().movedim(range(0, self.dim()), view.order);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  for (const char* name : {"_index_put_impl_", "index.Tensor", "index_put", "index_put_"}) {
    m.impl(name, before_rule<indexed_first>());
  }
}

} // namespace at::functorch
