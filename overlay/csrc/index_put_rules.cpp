// Stands in for the series' edits to the rules of indexing. Stock's line the values up wrongly
// unless the indexed dimensions come first, so they get a view of self for which that holds.

#include <ATen/functorch/BatchRulesSamples.h>

namespace at::functorch {
namespace {

class IndexedFirst {
 public:
  IndexedFirst(const Tensor& self, const c10::List<std::optional<Tensor>>& given) {
    DimVector sliced;
    int64_t dim = 0;
    for (const std::optional<Tensor> index : given) {
      if (!index || !index->defined()) {
        sliced.push_back(dim++);
        continue;
      }
      leading_ = indices.empty() ? dim : leading_;
      const bool mask = index->scalar_type() == kBool || index->scalar_type() == kByte;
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
    return given.dim() == 0 ? given : pad_rank(given, result_rank_).movedim(range(leading_, leading_ + rank_), range(0, rank_));
  }
  Tensor selection(const Tensor& found) const {
    return found.movedim(range(0, rank_), range(leading_, leading_ + rank_));
  }

  bool needed;
  DimVector order;
  c10::List<std::optional<Tensor>> indices;

 private:
  int64_t leading_ = 0, rank_ = 0, result_rank_;
};

// These schemas begin with self and the indices, and then have the values, if any.
void indexed_first(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto count = op.schema().arguments().size();
  const auto first = stack->end() - static_cast<int64_t>(count);
  const Tensor self = first->toTensor();
  const auto view = keys.has(DispatchKey::FuncTorchBatched)
      ? std::optional(IndexedFirst(self, first[1].toOptionalTensorList()))
      : std::nullopt;
  if (!view || !view->needed) {
    op.redispatchBoxed(keys.remove(DispatchKey::FuncTorchVmapMode), stack);
    return;
  }
  first[0] = self.permute(view->order);
  first[1] = view->indices;
  if (count > 2) {
    first[2] = view->values(first[2].toTensor());
  }
  op.callBoxed(stack);
  const auto result = stack->back().toTensor();
  if (op.schema().is_mutable()) {
    stack->back() = self;
  } else {
    stack->back() = count > 2 ? result.movedim(range(0, self.dim()), view->order) : view->selection(result);
  }
}

} // namespace

// This key comes just before the batch rules.
TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  for (const char* name : {"_index_put_impl_", "index_put", "index_put_"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&indexed_first>());
  }
}

} // namespace at::functorch
