#include <ATen/ExpandUtils.h>
#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesSamples.h>

// An index that is out of its own sample's range never reaches the next sample: the kernels see
// that it is out of range.

namespace at::functorch {
namespace {

void check_long(const char* name, const Tensor& index) {
  TORCH_CHECK(
      index.scalar_type() == kLong, name, "(): Expected a long tensor for index, but got ",
      index.scalar_type());
}

void check_same_type(const char* name, const Tensor& self, const Tensor& source) {
  TORCH_CHECK(
      self.scalar_type() == source.scalar_type(), name, "(): self (", self.scalar_type(),
      ") and source (", source.scalar_type(), ") must have the same scalar type");
}

// Each sample's positions in its own flattened tensor, as positions in all of `stacked`.
Tensor in_all_samples(const Tensor& positions, const Tensor& stacked) {
  const c10::SymInt each = c10::multiply_integers(stacked.sym_sizes().slice(1));
  const auto starts = at::arange(stacked.sym_size(0), positions.options()).unsqueeze(1) * each;
  return (at::where(positions.lt(0), positions + each, positions) + starts)
      .masked_fill(positions.lt(-each) | positions.ge(each), stacked.sym_numel());
}

Tensor take(const Tensor& self, const Tensor& index) {
  check_long("take", index);
  if (!is_mapped(self)) {
    return with_batch_dim([&](const Tensor& all) { return self.take(all); }, index);
  }
  const auto run = [](const Tensor& x, const Tensor& i) { return x.take(in_all_samples(i, x)); };
  return with_batch_dim(run, self, index.flatten()).reshape_as(index);
}

template <bool in_place>
Tensor put(const Tensor& self, const Tensor& index, const Tensor& source, bool accumulate) {
  check_long("put_", index);
  if (in_place) {
    check_updatable("put_", self, {index, source});
  }
  TORCH_CHECK_INDEX(
      source.sym_numel() == index.sym_numel(),
      "put_(): Expected source and index to have the same number of elements, but got "
      "source.numel() = ",
      source.sym_numel(), ", index.numel() = ", index.sym_numel());
  const auto run = [&](const Tensor& x, const Tensor& i, const Tensor& values) -> Tensor {
    const auto positions = in_all_samples(i, x);
    return in_place ? x.put_(positions, values, accumulate) : x.put(positions, values, accumulate);
  };
  const auto result = with_batch_dim(run, self, index.flatten(), source.flatten());
  return in_place ? self : result;
}

int64_t indices_put(TensorList tensors) {
  return tensors[1].numel();
}

void check_index_vector(const char* name, const Tensor& index) {
  TORCH_CHECK_INDEX(
      index.dim() <= 1, name, "(): Index is supposed to be a vector, but got dim: ", index.dim());
}

// A vector, reshaped to run along `dim` of a tensor of that rank.
Tensor along(const Tensor& vector, int64_t dim, int64_t rank) {
  return pad_rank(vector, rank).movedim(-1, dim);
}

// The arguments of index_add, index_copy or index_reduce, checked, and with at least one dimension.
struct Slices {
  Tensor self, index, source;
  int64_t dim;

  Slices(const char* name, const Tensor& into, int64_t d, const Tensor& at, const Tensor& from)
      : self(pad_rank(into, 1)),
        index(pad_rank(at, 1)),
        source(pad_rank(from, 1)),
        dim(maybe_wrap_dim(d, into.dim())) {
    check_index_vector(name, at);
    TORCH_CHECK(
        at.scalar_type() == kLong || at.scalar_type() == kInt, name,
        "(): Expected dtype int32/int64 for index but got: ", at.scalar_type());
    check_same_type(name, self, source);
    SymDimVector expected(self.sym_sizes());
    expected[dim] = index.sym_size(0);
    TORCH_CHECK(
        source.sym_sizes() == SymIntArrayRef(expected), name,
        "(): source tensor shape must match self tensor shape, with the number of indices at "
        "dimension ",
        dim, ". Got self.shape = ", into.sym_sizes(), " source.shape = ", from.sym_sizes(), " and ",
        index.sym_size(0), " indices");
  }

  Tensor scatter_index() const {
    return along(index.to(kLong), dim, source.dim()).expand_as(source);
  }

  // Only an index that differs between the samples needs the slower scatter.
  Tensor index_if_mapped() const {
    return is_mapped(index) ? scatter_index() : Tensor();
  }
};

void check_same_rank(const char* name, const Tensor& self, const Tensor& source) {
  TORCH_CHECK(
      self.dim() == source.dim(), name,
      "(): source tensor shape must match self tensor shape. Got self.shape = ", self.sym_sizes(),
      " source.shape = ", source.sym_sizes());
}

// scatter_add has no alpha, so for it the source is scaled here.
Slices added_slices(
    const Tensor& self,
    int64_t dim,
    const Tensor& index,
    const Tensor& source,
    const Scalar& alpha) {
  check_same_rank("index_add_", self, source);
  const bool scale = is_mapped(index) && !alpha.equal(1);
  return {
      "index_add_", self, dim, index, scale ? (source * alpha).to(source.scalar_type()) : source};
}

Tensor index_add(
    const Tensor& self,
    int64_t dim,
    const Tensor& index,
    const Tensor& source,
    const Scalar& alpha) {
  const auto s = added_slices(self, dim, index, source, alpha);
  const auto run = [&](const Tensor& all, const Tensor& at, const Tensor& from) {
    return at.defined() ? all.scatter_add(s.dim + 1, at, from)
                        : all.index_add(s.dim + 1, s.index, from, alpha);
  };
  return with_batch_dim(run, s.self, s.index_if_mapped(), s.source).view_as(self);
}

// The backward of scatter_add gathers a gradient of the source for each sample.
int64_t gathered_elements(TensorList tensors) {
  const auto &index = tensors[1], &source = tensors[2];
  return is_mapped(index) && !is_mapped(source) && is_tracked(source) ? source.numel() : 0;
}

Tensor& index_add_(
    Tensor& self,
    int64_t dim,
    const Tensor& index,
    const Tensor& source,
    const Scalar& alpha) {
  check_updatable("index_add_", self, {index, source});
  const auto s = added_slices(self, dim, index, source, alpha);
  const auto run = [&](const Tensor& all, const Tensor& at, const Tensor& from) {
    return at.defined() ? all.scatter_add_(s.dim + 1, at, from)
                        : all.index_add_(s.dim + 1, s.index, from, alpha);
  };
  with_batch_dim(run, s.self, s.index_if_mapped(), s.source);
  return self;
}

Tensor& index_copy_(Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  check_long("index_copy_", index);
  check_updatable("index_copy_", self, {index, source});
  const Slices s("index_copy_", self, dim, index, source);
  const auto run = [&](const Tensor& all, const Tensor& at, const Tensor& from) {
    return at.defined() ? all.scatter_(s.dim + 1, at, from)
                        : all.index_copy_(s.dim + 1, s.index, from);
  };
  with_batch_dim(run, s.self, s.index_if_mapped(), s.source);
  return self;
}

// For every in-place scatter. Their schemas begin with self and dim.
void scatter_(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto tensors = tensors_among(arguments);
  check_updatable(op.schema().name().c_str(), tensors[0], tensors);
  arguments[1] = maybe_wrap_dim(arguments[1].toInt(), tensors[0].dim()) + 1;
  for (auto& argument : arguments) {
    if (argument.isTensor()) {
      const auto logical = pad_rank(argument.toTensor(), 1);
      argument = Samples(tensors).stacked(logical);
    }
  }
  const Samples samples(tensors);
  op.callBoxed(&arguments);
  stack->emplace_back(tensors[0]);
}

Slices reduced_slices(
    const Tensor& self,
    int64_t dim,
    const Tensor& index,
    const Tensor& source,
    std::string_view reduce) {
  TORCH_CHECK(
      reduce == "prod" || reduce == "mean" || reduce == "amax" || reduce == "amin",
      "index_reduce(): Expected reduce to be one of prod, mean, amax or amin but got ", reduce,
      ".");
  Slices s("index_reduce", self, dim, index, source);
  check_same_rank("index_reduce", self, source);
  TORCH_CHECK_INDEX(
      s.self.sym_size(s.dim) > 0 || index.sym_numel() == 0, "index out of range in self");
  if (index.is_cpu()) {
    // For an index that is out of range this raises IndexError, as index_reduce does.
    at::embedding(at::zeros({}, kBool).expand_symint({s.self.sym_size(s.dim), 1}), index);
  }
  return s;
}

Tensor masked_fill(const Tensor& self, const Tensor& mask, const Tensor& value) {
  TORCH_CHECK(
      value.dim() == 0,
      "masked_fill_ only supports a 0-dimensional value tensor, but got tensor with ", value.dim(),
      " dimension(s).");
  TORCH_CHECK(
      mask.scalar_type() == kBool,
      "masked_fill_ only supports boolean masks, but got mask with dtype ", mask.scalar_type());
  TORCH_CHECK(
      self.is_complex() || !value.is_complex(),
      "Converting a complex value to a non-complex type is not supported");
  return at::where(mask, value.to(self.options()), self);
}

template <typename Value>
Tensor index_fill(const Tensor& self, int64_t dim, const Tensor& index, const Value& value) {
  check_index_vector("index_fill_", index);
  check_long("index_fill_", index);
  dim = maybe_wrap_dim(dim, self.dim());
  const auto x = pad_rank(self, 1);
  const auto none = at::zeros_symint(x.sym_size(dim), index.options().dtype(kBool));
  const auto chosen = none.put(index, at::ones_like(index, kBool));
  return x.masked_fill(along(chosen, dim, x.dim()), value).view_as(self);
}

// Fills through scatter, which takes an index or a value for each sample.
void scatter_fill_(const Tensor& self, int64_t dim, const Tensor& index, const Scalar& value) {
  SymDimVector sizes(self.sym_sizes());
  sizes[dim] = index.sym_size(0);
  self.scatter_(dim, along(index, dim, self.dim()).expand_symint(sizes), value);
}

// A repeated index must take the value once, or it would count twice in the value's gradient.
void scatter_fill_(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& value) {
  TORCH_CHECK(
      value.dim() == 0 && (self.is_complex() || !value.is_complex()),
      "index_fill_ only supports a 0-dimensional value tensor, which is real if self is");
  const auto sorted = std::get<0>(index.sort());
  const auto repeated = sorted.eq(at::constant_pad_nd(sorted, {1, 0}, -1).slice(0, 0, -1));
  // Adding this changes no number, not even the sign of a zero.
  const Scalar nothing = self.is_floating_point() ? Scalar(-0.0) : Scalar(false);
  scatter_fill_(self, dim, sorted, nothing);
  SymDimVector sizes(self.sym_sizes());
  sizes[dim] = index.sym_size(0);
  const auto spread = [&](const Tensor& t) {
    return along(t, dim, self.dim()).expand_symint(sizes);
  };
  const auto once =
      at::where(repeated, at::full({}, nothing, self.options()), value.to(self.options()));
  self.scatter_add_(dim, spread(sorted), spread(once));
}

template <typename Value>
Tensor& index_fill_(Tensor& self, int64_t dim, const Tensor& index, const Value& value) {
  check_index_vector("index_fill_", index);
  check_long("index_fill_", index);
  dim = maybe_wrap_dim(dim, self.dim());
  std::vector<Tensor> others{index};
  if constexpr (std::is_same_v<Value, Tensor>) {
    others.push_back(value);
  }
  check_updatable("index_fill_", self, others);
  const auto x = pad_rank(self, 1), ids = pad_rank(index, 1);
  if (std::any_of(others.begin(), others.end(), is_mapped)) {
    scatter_fill_(x, dim, at::where(ids.lt(0), ids + x.sym_size(dim), ids), value);
  } else {
    with_batch_dim([&](const Tensor& all) { return all.index_fill_(dim + 1, ids, value); }, x);
  }
  return self;
}

// The element of the source that each true element of the mask takes. The others get `spare`.
Tensor source_positions(const Tensor& flat_mask, const c10::SymInt& spare) {
  return at::where(flat_mask, flat_mask.cumsum(0) - 1, spare);
}

Tensor masked_scatter(const Tensor& self, const Tensor& mask, const Tensor& source) {
  TORCH_CHECK(
      mask.scalar_type() == kBool,
      "masked_scatter_ only supports boolean masks, but got mask with dtype ", mask.scalar_type());
  check_same_type("masked_scatter", self, source);
  const auto full = mask.expand_symint(infer_size_symint(self.sym_sizes(), mask.sym_sizes()));
  check_all(
      full.sum().le(source.sym_numel()), "Number of elements of source < number of ones in mask");
  if (source.sym_numel() == 0) {
    return self.expand_as(full) + source.sum(source.scalar_type());
  }
  return at::where(full, source.take(source_positions(full.flatten(), 0)).view_as(full), self);
}

// The mask is broadcast, and each of its elements gets a position.
int64_t masked_elements(TensorList tensors) {
  return std::max(tensors[0].numel(), tensors[1].numel());
}

Tensor masked_scatter_backward(const Tensor& grad, const Tensor& mask, SymIntArrayRef sizes) {
  const c10::SymInt count = c10::multiply_integers(sizes);
  return grad.new_zeros_symint(count + 1)
      .scatter_add(0, source_positions(mask.expand_as(grad).flatten(), count), grad.flatten())
      .narrow_symint(0, 0, count)
      .view_symint(sizes);
}

Tensor slice_scatter(
    const Tensor& self,
    const Tensor& src,
    int64_t dim,
    std::optional<c10::SymInt> start,
    std::optional<c10::SymInt> end,
    c10::SymInt step) {
  const auto slice = self.slice_symint(dim, start, end, step);
  TORCH_CHECK(
      slice.sym_sizes() == src.sym_sizes(),
      "expected src to have a size equal to the slice of self. src size = ", src.sym_sizes(),
      ", slice size = ", slice.sym_sizes());
  const auto run = [&](const Tensor& x, const Tensor& y) {
    return at::slice_scatter_symint(x, y, maybe_wrap_dim(dim, self.dim()) + 1, start, end, step);
  };
  return with_batch_dim(run, self, src);
}

Tensor unfold_backward(
    const Tensor& grad,
    SymIntArrayRef input_sizes,
    int64_t dim,
    int64_t size,
    int64_t step) {
  if (input_sizes.empty()) {
    return grad.sum();
  }
  dim = maybe_wrap_dim(dim, static_cast<int64_t>(input_sizes.size()));
  const auto run = [&](const Tensor& g) {
    return at::unfold_backward_symint(g, prepend(g.sym_size(0), input_sizes), dim + 1, size, step);
  };
  return with_batch_dim(run, grad);
}

// The length of the result depends on the data, so all samples must agree on it.
Tensor repeat_interleave(const Tensor& repeats, std::optional<c10::SymInt> output_size) {
  TORCH_CHECK(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat");
  const auto run = [&](const Tensor& all) {
    const auto samples = all.sym_size(0);
    const auto totals = all.sum(1);
    if (output_size) {
      check_all(
          totals.eq(*output_size), "repeat_interleave: output_size is not the sum of repeats");
    } else {
      check_all(
          totals.eq(totals.slice(0, 0, 1)),
          "vmap: repeat_interleave needs repeats that have the same sum in every sample");
    }
    const auto flat = at::repeat_interleave_symint(
        all.flatten(), output_size ? std::optional(*output_size * samples) : std::nullopt);
    const auto length = output_size.value_or(flat.sym_size(0) / samples.max(1));
    return flat.view_symint({samples, length}).remainder(all.sym_size(1).max(1));
  };
  return with_batch_dim(run, repeats);
}

Tensor nonzero_static(const Tensor& self, const c10::SymInt& size, int64_t fill_value) {
  TORCH_CHECK(size >= 0, "nonzero_static: 'size' must be an non-negative integer");
  const auto longs = self.options().dtype(kLong);
  auto position = at::searchsorted(self.ne(0).flatten().cumsum(0), at::arange(size, longs) + 1);
  const auto missing = position.ge(self.sym_numel()).unsqueeze(1);
  std::vector<Tensor> columns(self.dim() + 1, position.unsqueeze(1).narrow(1, 0, 0));
  for (auto dim = self.dim() - 1; dim >= 0; --dim) {
    const auto extent = self.sym_size(dim).max(1);
    columns[dim] = position.remainder(extent).unsqueeze(1);
    position = position.div(extent, "floor");
  }
  return at::cat(columns, 1).masked_fill(missing, fill_value);
}

} // namespace

Tensor front_mode::index_reduce(
    const Tensor& self,
    int64_t dim,
    const Tensor& index,
    const Tensor& source,
    std::string_view reduce,
    bool include_self) {
  const auto s = reduced_slices(self, dim, index, source, reduce);
  return s.self.scatter_reduce(s.dim, s.scatter_index(), s.source, reduce, include_self)
      .view_as(self);
}

Tensor& front_mode::index_reduce_(
    Tensor& self,
    int64_t dim,
    const Tensor& index,
    const Tensor& source,
    std::string_view reduce,
    bool include_self) {
  const auto s = reduced_slices(self, dim, index, source, reduce);
  s.self.scatter_reduce_(s.dim, s.scatter_index(), s.source, reduce, include_self);
  return self;
}

std::vector<Tensor> front_mode::tensor_split(const Tensor& self, const Tensor& where, int64_t dim) {
  if (where.dim() != 1 || where.scalar_type() != kLong || !where.is_cpu()) {
    return native::tensor_split(self, where, dim);
  }
  const auto indices = c10::fmap(where.unbind(), [](const Tensor& t) { return t.item<int64_t>(); });
  return self.tensor_split(indices, dim);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("take", like_eager(take));
  m.impl("put", in_groups(put<false>, indices_put));
  m.impl("put_", in_groups(put<true>, indices_put));
  m.impl("index_add", in_groups(index_add, gathered_elements));
  m.impl("index_add_", like_eager(index_add_));
  m.impl("index_copy_", like_eager(index_copy_));
  m.impl("index_fill.int_Scalar", like_eager(index_fill<Scalar>));
  m.impl("index_fill.int_Tensor", like_eager(index_fill<Tensor>));
  m.impl("index_fill_.int_Scalar", like_eager(index_fill_<Scalar>));
  m.impl("index_fill_.int_Tensor", like_eager(index_fill_<Tensor>));
  m.impl("masked_fill.Tensor", like_eager(masked_fill));
  m.impl("masked_fill_.Tensor", through_copy("masked_fill.Tensor"));
  m.impl("masked_scatter", in_groups(masked_scatter, masked_elements));
  m.impl("masked_scatter_", through_copy("masked_scatter"));
  m.impl("masked_scatter_backward", in_groups(masked_scatter_backward, masked_elements));
  for (const char* name :
       {"scatter_.reduce", "scatter_.src", "scatter_.value", "scatter_.value_reduce",
        "scatter_add_"}) {
    m.impl(name, like_eager(scatter_));
  }
  m.impl("slice_scatter", like_eager(slice_scatter));
  m.impl("unfold_backward", like_eager(unfold_backward));
  m.impl("repeat_interleave.Tensor", like_eager(repeat_interleave));
  m.impl("nonzero_static", in_groups(nonzero_static, all_elements));
}

} // namespace at::functorch
