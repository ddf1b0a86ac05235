#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesValues.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/functorch/VmapRuns.h>
#include <ATen/native/Differentiation.h>

// Operators that turn values into a Python number or a shape. They answer where the samples agree,
// and else for the group with which the run goes on; see NOTE [ Runs of a vmap ]. Where there are
// no values, as in a fake tensor, or nobody would run the other groups, the call goes on to the
// rule that refuses it.

namespace at::functorch {
namespace {

using Indices = c10::List<std::optional<Tensor>>;

bool is_mapped_anywhere(const Tensor& t) {
  const auto* wrapper = t.defined() ? maybeGetTensorWrapper(t) : nullptr;
  return wrapper ? is_mapped_anywhere(wrapper->value()) : t.defined() && isBatchedTensor(t);
}

bool has_values(const Tensor& t) {
  if (const auto* batched = maybeGetBatchedImpl(t)) {
    return batched->value().sym_size(batched->bdim()).maybe_as_int() > 0 &&
        has_values(batched->value());
  }
  const auto* wrapper = maybeGetTensorWrapper(t);
  return wrapper ? has_values(wrapper->value())
                 : t.has_storage() && !t.storage().device().is_meta();
}

// The value that all samples have, as a tensor that this vmap does not map.
std::optional<Tensor> agreed(const RuleCall& call, const Tensor& value) {
  if (!is_mapped(value)) {
    return value;
  }
  return has_values(value) ? read_for_all_samples(call.op.schema().name(), value) : std::nullopt;
}

void finish(const RuleCall& call, const torch::jit::Stack& results) {
  torch::jit::drop(*call.stack, call.op.schema().arguments().size());
  call.stack->insert(call.stack->end(), results.begin(), results.end());
}

// The operator gets one value of that argument for all samples.
template <size_t kArgument>
void on_agreed_value(const RuleCall& call) {
  const auto given = call[kArgument].toTensor();
  const auto value = agreed(call, given);
  if (!value) {
    return call.run_rule();
  }
  call[kArgument] = *value;
  const auto tensors =
      tensors_among(torch::jit::last(*call.stack, call.op.schema().arguments().size()));
  if (std::any_of(tensors.begin(), tensors.end(), is_mapped)) {
    return call.run_rule();
  }
  const c10::impl::ExcludeDispatchKeyGuard guard(DispatchKey::FuncTorchBatched);
  call.op.callBoxed(call.stack);
}

void in_parts(const RuleCall& call) {
  const auto tensors =
      tensors_among(torch::jit::last(*call.stack, call.op.schema().arguments().size()));
  std::all_of(tensors.begin(), tensors.end(), has_values) ? run_composite(call.op, call.stack)
                                                          : call.run_rule();
}

bool equal(const Tensor& self, const Tensor& other) {
  // Beside a mapped number, a shared one would have less say in the type that they are compared in.
  const auto type = promoteTypes(self.scalar_type(), other.scalar_type());
  return self.sym_sizes() == other.sym_sizes() &&
      self.to(type).eq(other.to(type)).all().item<bool>();
}

void allclose(const RuleCall& call) {
  find_aten_operator("isclose").callBoxed(call.stack);
  call.stack->back() = call.stack->back().toTensor().all().item<bool>();
}

void nonzero(const RuleCall& call) {
  const auto self = call[0].toTensor();
  if (!is_mapped(self)) {
    return on_agreed_value<0>(call);
  }
  const auto count = agreed(call, self.ne(0).sum());
  if (!count) {
    return call.run_rule();
  }
  const auto each = count->item<int64_t>();
  const auto run = [&](const Tensor& all) {
    return at::nonzero(all).slice(1, 1).unflatten(0, {all.size(0), each});
  };
  finish(
      call,
      {each ? with_batch_dim(run, without_riders(self))
            : at::empty({0, self.dim()}, self.options().dtype(kLong))});
}

// For a rule that takes only results of one length.
template <Tensor (*length)(const RuleCall&)>
void of_agreed_length(const RuleCall& call) {
  const auto self = call[0].toTensor();
  if (is_mapped(self) && has_values(self) && self.numel() > 0) {
    if (const auto value = length(call); value.defined()) {
      agreed(call, value);
      call[0] = without_riders(self);
    }
  }
  call.run_rule();
}

Tensor nonzeros(const RuleCall& call) {
  return call[0].toTensor().ne(0).sum();
}

Tensor bins(const RuleCall& call) {
  const auto self = call[0].toTensor();
  return isIntegralType(self.scalar_type(), /*includeBool=*/false)
      ? self.amax().to(kLong).clamp_min(call[2].toInt() - 1)
      : Tensor();
}

Tensor repeats(const RuleCall& call) {
  return call[1].isNone() ? call[0].toTensor().sum() : Tensor();
}

// A zero that has the operator's own derivative in self, which raises: it is the sum of the
// operator's first result for none of the elements.
Tensor zero_from_the_operator(const RuleCall& call) {
  auto stack = torch::jit::last(*call.stack, call.op.schema().arguments().size()).vec();
  const Samples samples(stack[0].toTensor());
  stack[0] = samples.stacked(stack[0].toTensor()).narrow(0, 0, 0).flatten();
  call.op.callBoxed(&stack);
  return stack[0].toTensor().sum();
}

// _unique, _unique2 and unique_consecutive, over all elements.
void unique(const RuleCall& call) {
  const auto self = call[0].toTensor();
  const auto *dim = call.find("dim"), *counted = call.find("return_counts");
  if (!is_mapped(self) || !has_values(self) || self.numel() == 0 || (dim && !dim->isNone())) {
    return on_agreed_value<0>(call);
  }
  const auto longs = self.options().dtype(kLong);
  auto values = self.flatten(), order = at::arange(self.numel(), longs);
  if (call.find("sorted")) {
    std::tie(values, order) = values.sort();
  }
  const auto changes = values.slice(0, 1).ne(values.slice(0, 0, -1));
  const auto is_first = at::cat({at::ones({1}, changes.options()), changes});
  const auto firsts = is_first.nonzero().squeeze(1), none = at::empty({0}, longs);
  const auto groups = is_first.cumsum(0) - 1;
  torch::jit::Stack results{
      values.index_select(0, firsts),
      call.find("return_inverse")->toBool() ? groups.scatter(0, order, groups).view(self.sizes())
                                            : none};
  if (native::is_differentiated(self)) {
    results[0] = results[0].toTensor() - zero_from_the_operator(call);
  }
  if (counted) {
    const auto ends = at::cat({firsts.slice(0, 1), at::full({1}, self.numel(), longs)});
    results.emplace_back(counted->toBool() ? ends - firsts : none);
  }
  finish(call, results);
}

void masked_select(const RuleCall& call) {
  const auto mask = call[1].toTensor();
  if (!is_mapped(mask)) {
    return call.run_rule();
  }
  TORCH_CHECK(mask.scalar_type() == kBool, "masked_select: expected BoolTensor for mask");
  const auto both = at::broadcast_tensors({call[0].toTensor(), mask});
  finish(call, {both[0].flatten().index({both[1].flatten()})});
}

void masked_select_backward(const RuleCall& call) {
  const auto grad = call[0].toTensor(), mask = call[2].toTensor();
  // Stock's rule lines up the dimensions wrongly if the input is broadcast to the mask.
  if (!is_mapped(mask) && (!is_mapped(grad) || call[1].toTensor().dim() >= mask.dim())) {
    return call.run_rule();
  }
  const auto all = at::broadcast_tensors({call[1].toTensor(), mask})[1];
  const auto zeros = grad.new_zeros_symint(all.sym_sizes(), call[1].toTensor().scalar_type());
  finish(call, {zeros.masked_scatter(all, grad)});
}

bool is_mask(const std::optional<Tensor>& index) {
  return index && index->defined() && index->dim() > 0 &&
      (index->scalar_type() == kBool || index->scalar_type() == kByte);
}

void check_mask(const Tensor& self, const Tensor& mask, int64_t dim) {
  TORCH_CHECK_INDEX(
      dim + mask.dim() <= self.dim() && self.sym_sizes().slice(dim, mask.dim()) == mask.sym_sizes(),
      "The shape of the mask ", mask.sym_sizes(),
      " does not match the shape of the indexed tensor ", self.sym_sizes(), " at index ", dim);
}

// Where a mapped mask is the only index and all its places get the same, their number is no matter.
bool put_by_selecting(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RuleCall call{op, {}, stack};
  const auto self = call[0].toTensor();
  auto values = call[2].toTensor();
  const auto indices = call[1].toOptionalTensorList().vec();
  const auto is_given = [](const std::optional<Tensor>& t) { return t && t->defined(); };
  const auto found = std::find_if(indices.begin(), indices.end(), is_mask);
  if (found == indices.end() || !is_mapped_anywhere(**found) ||
      std::count_if(indices.begin(), indices.end(), is_given) > 1 ||
      values.scalar_type() != self.scalar_type()) {
    return false;
  }
  auto mask = (*found)->to(kBool);
  const auto dim = found - indices.begin();
  check_mask(self, mask, dim);
  const auto trailing = self.sym_sizes().slice(dim + mask.dim());
  while (values.dim() > static_cast<int64_t>(trailing.size()) && values.sym_size(0) == 1) {
    values = values.squeeze(0);
  }
  if (!is_expandable_to(values.sym_sizes(), trailing)) {
    return false;
  }
  for ([[maybe_unused]] const auto& size : trailing) {
    mask = mask.unsqueeze(-1);
  }
  values = values.to(self.device());
  const auto result =
      at::where(mask.to(self.device()), call[3].toBool() ? self + values : values, self);
  finish(call, {op.schema().is_mutable() ? self.copy_(result) : result});
  return true;
}

// A view operator in place. The view goes into the wrapper, so an argument's batch stays as it is.
void of_view(const RuleCall& call) {
  const auto self = call[0].toTensor();
  if (!is_mapped(self)) {
    return on_agreed_value<0>(call);
  }
  const auto& name = call.op.schema().name();
  TORCH_CHECK(
      !call.find("stride") || self.is_non_overlapping_and_dense(),
      "vmap: as_strided_ needs each sample to be dense in memory. Call contiguous() first.");
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(name.substr(0, name.size() - 1).c_str(), "")
      .callBoxed(call.stack);
  const auto view = std::exchange(call.stack->back(), self).toTensor();
  auto* batched = maybeGetBatchedImpl(self);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  const_cast<Tensor&>(batched->value()) = maybeGetBatchedImpl(view)->value();
  batched->unsafe_set_bdim(maybeGetBatchedImpl(view)->bdim());
  batched->refreshTensorMetadata();
}

} // namespace

bool took_mapped_masks(const RuleCall& call) {
  const auto given = call[1].toOptionalTensorList().vec();
  const auto is_mapped_mask = [](const auto& t) { return is_mask(t) && is_mapped(*t); };
  if (std::none_of(given.begin(), given.end(), is_mapped_mask)) {
    return false;
  }
  if (call.find("values") && put_by_selecting(call.op, call.stack)) {
    return true;
  }
  Indices indices;
  for (const auto& index : given) {
    if (!is_mask(index)) {
      indices.push_back(index);
      continue;
    }
    check_mask(call[0].toTensor(), *index, static_cast<int64_t>(indices.size()));
    for (const auto& positions : index->nonzero().unbind(1)) {
      indices.push_back(positions);
    }
  }
  call[1] = indices;
  call.op.callBoxed(call.stack);
  return true;
}

void front_mode::put_under_mask(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!put_by_selecting(op, stack)) {
    dynamicLayerFrontFallback(op, stack);
  }
}

void front_mode::is_nonzero(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (const auto self = stack->back().toTensor();
      is_mapped_anywhere(self) && self.scalar_type() != kBool) {
    stack->back() = self.ne(0);
  }
  dynamicLayerFrontFallback(op, stack);
}

void front_mode::one_hot(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const RuleCall call{op, {}, stack};
  const auto self = call[0].toTensor();
  if (!is_mapped_anywhere(self) || self.scalar_type() != kLong || self.sym_numel() == 0 ||
      !has_values(self)) {
    return dynamicLayerFrontFallback(op, stack);
  }
  auto classes = call[1].toInt();
  classes = classes == -1 ? self.amax().item<int64_t>() + 1 : classes;
  if (self.is_cpu()) {
    check_all(self.ge(0), "Class values must be non-negative.");
    check_all(self.lt(classes), "Class values must be smaller than num_classes.");
  }
  auto sizes = self.sym_sizes().vec();
  sizes.emplace_back(classes);
  finish(
      call,
      {at::zeros({}, self.options()).expand_symint(sizes).scatter(-1, self.unsqueeze(-1), 1)});
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("equal", equal);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  for (const char* name : {"_local_scalar_dense", "unique_dim", "unique_dim_consecutive"}) {
    m.impl(name, before_rule<on_agreed_value<0>>());
  }
  for (const char* name : {"is_nonzero", "item", "where"}) {
    m.impl(name, before_rule<in_parts>());
  }
  for (const char* name : {"_unique", "_unique2", "unique_consecutive"}) {
    m.impl(name, before_rule<unique>());
  }
  m.impl("_pack_padded_sequence", before_rule<on_agreed_value<1>>());
  m.impl("allclose", before_rule<allclose>());
  m.impl("argwhere", before_rule<of_agreed_length<nonzeros>>());
  m.impl("as_strided_", before_rule<of_view>());
  m.impl("bincount", before_rule<of_agreed_length<bins>>());
  m.impl("detach_", before_rule<of_view>());
  m.impl("masked_select", before_rule<masked_select>());
  m.impl("masked_select_backward", before_rule<masked_select_backward>());
  m.impl("nonzero", before_rule<nonzero>());
  m.impl("repeat_interleave.Tensor", before_rule<of_agreed_length<repeats>>());
}

} // namespace at::functorch
