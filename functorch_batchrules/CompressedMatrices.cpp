#include <ATen/ATen.h>
#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/CompressedMatrices.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/native/Differentiation.h>

#include <algorithm>

// See NOTE [ CSR matrices under grad and jvp ]

namespace at::functorch {
namespace {

constexpr DispatchKeySet kTransforms(
    {DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode});

bool is_grad_or_jvp_running() {
  const auto& layers = getDynamicLayerStack();
  return std::any_of(layers.begin(), layers.end(), [](const auto& layer) {
    return layer.key() == TransformType::Grad || layer.key() == TransformType::Jvp;
  });
}

bool is_wrapped(const Tensor& t) {
  return t.defined() && !native::innermost(t).is_same(t);
}

bool is_compressed(const IValue& x) {
  return x.isTensor() && x.toTensor().key_set().has(DispatchKey::SparseCsr) &&
      !is_wrapped(x.toTensor());
}

// Runs the call outside all transforms, unless one of them has wrapped an argument.
bool ran_outside(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto tensors = tensors_among(torch::jit::last(*stack, schema.arguments().size()));
  if (std::any_of(tensors.begin(), tensors.end(), is_wrapped)) {
    return false;
  }
  {
    const c10::impl::ExcludeDispatchKeyGuard outside(kTransforms);
    op.callBoxed(stack);
  }
  // grad lets a function write only into tensors that were made inside it.
  if (schema.returns().size() == 1 && !schema.returns()[0].alias_info() &&
      stack->back().isTensor() && stack->back().toTensor().layout() == kStrided) {
    stack->back() = stack->back().toTensor().clone();
  }
  return true;
}

bool is_matrix_of_numbers(const Tensor& t) {
  const Tensor& inner = native::innermost(t);
  return t.dim() == 2 && (inner.layout() == kStrided || inner.sparse_dim() == 2);
}

// to_sparse_csr(self, dense_dim), and to_sparse(self, layout, blocksize, dense_dim).
void to_csr(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto count = op.schema().arguments().size();
  const auto arguments = torch::jit::last(*stack, count);
  const auto layout = count == 2 ? kSparseCsr : arguments[1].toOptional<Layout>().value_or(kSparse);
  if (layout == kSparse || !is_grad_or_jvp_running()) {
    return dynamicLayerFrontFallback(op, stack);
  }
  if (ran_outside(op, stack)) {
    return;
  }
  const Tensor self = arguments[0].toTensor();
  if (layout != kSparseCsr || !is_matrix_of_numbers(self) ||
      arguments.back().toOptional<int64_t>().value_or(0) != 0) {
    return dynamicLayerFrontFallback(op, stack);
  }
  const bool is_dense = native::innermost(self).layout() == kStrided;
  torch::jit::drop(*stack, count);
  stack->emplace_back(is_dense ? self.to_sparse() : self.coalesce());
}

// sparse_compressed_tensor(crow_indices, col_indices, values, [size], dtype, layout, device, ...).
void from_parts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto count = op.schema().arguments().size();
  const auto arguments = torch::jit::last(*stack, count);
  const Tensor starts = arguments[0].toTensor(), columns = arguments[1].toTensor(),
               values = arguments[2].toTensor();
  const auto layout = arguments[*op.schema().argumentIndexWithName("layout")];
  if (!is_grad_or_jvp_running() || layout.toOptional<Layout>() != kSparseCsr || starts.dim() != 1 ||
      columns.dim() != 1 || values.dim() != 1) {
    return dynamicLayerFrontFallback(op, stack);
  }
  const Tensor rows = at::repeat_interleave(starts.diff().to(kLong));
  TORCH_CHECK(
      rows.sym_size(0) == columns.sym_size(0) && rows.sym_size(0) == values.sym_size(0),
      "crow_indices, col_indices and values must describe the same number of entries");
  const int64_t width = columns.numel() ? columns.max().item<int64_t>() + 1 : 0;
  const auto size = op.schema().argumentIndexWithName("size")
      ? arguments[3].toIntVector()
      : std::vector<int64_t>{starts.size(0) - 1, width};
  TORCH_CHECK(
      size.size() == 2 && size[0] == starts.size(0) - 1 && size[1] >= width &&
          (columns.numel() == 0 || columns.min().item<int64_t>() >= 0),
      "The indices of a CSR matrix do not fit its size ", IntArrayRef(size));
  const Tensor places = at::stack({rows, columns.to(kLong)});
  // Otherwise values() would come back in another order.
  TORCH_CHECK(
      (places[0] * size[1] + places[1]).diff().gt(0).all().item<bool>(),
      "Under grad and jvp, the col_indices of a CSR matrix must be sorted and distinct in each "
      "row");
  torch::jit::drop(*stack, count);
  stack->emplace_back(
      at::sparse_coo_tensor(places, values, size, values.options().layout(kSparse)).coalesce());
}

// sparse_coo_tensor(indices, values, ...) finds its size by reading the indices through a pointer.
void coo_without_size(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto count = op.schema().arguments().size();
  const auto arguments = torch::jit::last(*stack, count).vec();
  const Tensor places = arguments[0].toTensor(), values = arguments[1].toTensor();
  if (!is_wrapped(places) || places.dim() != 2 || places.numel() == 0 || values.dim() == 0) {
    return dynamicLayerFrontFallback(op, stack);
  }
  std::vector<int64_t> size;
  for (const auto& row : places.unbind()) {
    TORCH_CHECK(row.min().item<int64_t>() >= 0, "found a negative index in a sparse tensor");
    size.push_back(row.max().item<int64_t>() + 1);
  }
  size.insert(size.end(), values.sizes().begin() + 1, values.sizes().end());
  torch::jit::drop(*stack, count);
  stack->emplace_back(at::sparse_coo_tensor(
      places, values, size, values.options().layout(kSparse), arguments.back().toOptional<bool>()));
}

// Returns whether the call transposes a differentiated COO matrix under vmap. Its gradient would be
// transposed too, and no batch rule does that for mapped values.
bool transposes_mapped_values(const c10::OperatorHandle& op, ArrayRef<IValue> arguments) {
  if (arguments.empty() || !arguments[0].isTensor() || !arguments[0].toTensor().is_sparse()) {
    return false;
  }
  const Tensor& self = arguments[0].toTensor();
  const auto& name = op.schema().name();
  const auto& layers = getDynamicLayerStack();
  const bool transposes = name == "aten::t" || name == "aten::mT" || name == "aten::numpy_T" ||
      (name == "aten::transpose" && arguments[1].isInt() && self.dim() == 2 &&
       c10::maybe_wrap_dim(arguments[1].toInt(), 2) !=
           c10::maybe_wrap_dim(arguments[2].toInt(), 2));
  return transposes && native::transform_order(self) > 0 && is_matrix_of_numbers(self) &&
      std::any_of(layers.begin(), layers.end(), [](const auto& layer) {
           return layer.key() == TransformType::Vmap;
         });
}

// crow_indices(self) if kStarts, and otherwise col_indices(self).
template <bool kStarts>
void indices_of(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor self = stack->back().toTensor();
  if (!is_wrapped(self) || !native::innermost(self).is_sparse() || !is_matrix_of_numbers(self)) {
    return dynamicLayerFrontFallback(op, stack);
  }
  const Tensor places = self.indices();
  stack->back() = kStarts
      ? at::searchsorted(places[0].contiguous(), at::arange(self.size(0) + 1, places.options()))
      : places[1];
}

} // namespace

bool ran_with_compressed_matrix(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<std::ptrdiff_t>(op.schema().arguments().size());
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (transposes_mapped_values(op, arguments)) {
    const Tensor a = arguments[0].toTensor().coalesce();
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(at::sparse_coo_tensor(
        a.indices().flip(0), a.values(), {a.size(1), a.size(0)}, a.options()));
    return true;
  }
  if (std::none_of(first, stack->end(), is_compressed) || !is_grad_or_jvp_running()) {
    return false;
  }
  // A write would change a captured tensor, which grad refuses.
  if (op.schema().is_mutable()) {
    return false;
  }
  if (ran_outside(op, stack)) {
    return true;
  }
  if (op.schema().name() == "aten::addmv") {
    const Scalar beta = arguments[3].toScalar();
    const Tensor product =
        at::mv(arguments[1].toTensor(), arguments[2].toTensor()) * arguments[4].toScalar();
    // A factor of zero hides even a NaN.
    const Tensor sum =
        beta.toComplexDouble() == 0.0 ? product : product.add(arguments[0].toTensor(), beta);
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(sum);
    return true;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      op.hasKernelForDispatchKey(DispatchKey::SparseCPU) ||
          !op.hasKernelForDispatchKey(DispatchKey::SparseCsrCPU),
      op.schema().name(), " cannot take a CSR matrix under grad or jvp, which hold it as COO");
  const c10::impl::ExcludeDispatchKeyGuard outside(kTransforms);
  for (auto x = first; x != stack->end(); ++x) {
    if (is_compressed(*x) && x->toTensor().layout() == kSparseCsr) {
      *x = x->toTensor().to_sparse();
    }
  }
  return false;
}

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  const auto row = [&](std::initializer_list<const char*> operators, BoxedRule kernel) {
    for (const char* name : operators) {
      m.impl(name, as_kernel(with_autocast(kernel, Autocast::ByRule)));
    }
  };
  row({"to_sparse", "to_sparse_csr"}, to_csr);
  row({"sparse_compressed_tensor.comp_plain_value",
       "sparse_compressed_tensor.comp_plain_value_size"},
      from_parts);
  row({"sparse_coo_tensor.indices"}, coo_without_size);
  row({"crow_indices"}, indices_of<true>);
  row({"col_indices"}, indices_of<false>);
}

} // namespace at::functorch
