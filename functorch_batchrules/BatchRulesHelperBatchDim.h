#pragma once

#include <ATen/functorch/BatchRulesHelper.h>
#include <ATen/functorch/BatchRulesHelperLikeEager.h>

// NOTE [ Rules on logical tensors ]
// A rule that uses this file has the signature of its operator, and gets the tensors as the user's
// function sees them. So it checks shapes as eager does, and is free to call other operators that
// have rules. For the step that needs the mapped dimension it calls with_batch_dim or with_folded.
// It is registered through one of the functions of BatchRulesHelperLikeEager.h.

namespace at::functorch {

// Whether the innermost vmap maps over `t`.
bool is_mapped(const Tensor& t);

// Whether a derivative may be taken through `t`, by a transform or by plain autograd.
bool is_tracked(const Tensor& t);

// Raises unless `condition` is true everywhere, in all samples of all enclosing vmaps. It waits for
// the device.
void check_all(const Tensor& condition, const char* message);

// Raises if `self` is shared by all samples, yet is to be updated from tensors that are not.
void check_updatable(const char* name, const Tensor& self, TensorList others);

// Unwraps and wraps the tensors of one call. While it lives, operators skip the innermost vmap.
// If that vmap maps none of the tensors, they count as one sample.
class Samples {
 public:
  explicit Samples(TensorList tensors);

  const c10::SymInt& size() const {
    return size_;
  }
  // The samples along a new first dimension. A shared tensor is expanded.
  Tensor stacked(const Tensor& logical) const;
  Tensor logical(const Tensor& stacked) const;

 private:
  c10::impl::ExcludeDispatchKeyGuard guard_{DispatchKey::FuncTorchBatched};
  std::optional<int64_t> level_;
  c10::SymInt size_ = 1;
};

namespace detail {

template <typename F>
Tensor map_results(const Tensor& result, F f) {
  return result.defined() ? f(result) : result;
}

template <typename F, typename... Results>
auto map_results(const std::tuple<Results...>& results, F f) {
  return std::apply([&](auto&... r) { return std::make_tuple(map_results(r, f)...); }, results);
}

} // namespace detail

// Calls `body` once, on tensors that all have the samples as their first dimension, as its results
// must. Undefined tensors pass through.
template <typename Body, typename... Tensors>
auto with_batch_dim(Body body, const Tensors&... tensors) {
  const std::array<Tensor, sizeof...(Tensors)> all{tensors...};
  const Samples samples(all);
  return detail::map_results(
      body(samples.stacked(tensors)...), [&](const Tensor& t) { return samples.logical(t); });
}

// For operators that treat the rows of a minibatch apart: calls `body` on all samples' rows.
template <typename Body, typename... Tensors>
auto with_folded(Body body, const Tensor& first, const Tensors&... rest) {
  const std::array<Tensor, 1 + sizeof...(Tensors)> all{first, rest...};
  const Samples samples(all);
  const auto fold = [&](const Tensor& t) {
    return t.defined() ? samples.stacked(t).flatten(0, 1) : t;
  };
  return detail::map_results(body(fold(first), fold(rest)...), [&](const Tensor& t) {
    return samples.logical(t.unflatten_symint(0, {samples.size(), first.sym_size(0)}));
  });
}

// A call with a batched operand, on its way to a stock rule.
struct RuleCall {
  const c10::OperatorHandle& op;
  DispatchKeySet keys;
  torch::jit::Stack* stack;

  IValue& operator[](size_t argument) const {
    return torch::jit::peek(*stack, argument, op.schema().arguments().size());
  }
  IValue* find(const char* name) const {
    const auto argument = op.schema().argumentIndexWithName(name);
    return argument ? &(*this)[*argument] : nullptr;
  }
  // Leaves the results on the stack, in place of the arguments.
  void run_rule() const {
    op.redispatchBoxed(keys.remove(DispatchKey::FuncTorchVmapMode), stack);
  }
};

template <void (*take)(const RuleCall&)>
void take_if_batched(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const RuleCall call{op, keys, stack};
  keys.has(DispatchKey::FuncTorchBatched) ? take(call) : call.run_rule();
}

// A kernel for FuncTorchVmapMode, the key just before the rules. It takes some calls from a stock
// rule, and leaves it the rest.
template <void (*take)(const RuleCall&)>
torch::CppFunction before_rule() {
  return torch::CppFunction::makeFromBoxedFunction<&take_if_batched<take>>();
}

// `sizes`, after one more.
SymDimVector prepend(c10::SymInt size, SymIntArrayRef sizes);

// Gives `t` leading dimensions of size one, up to `rank`.
Tensor pad_rank(Tensor t, int64_t rank);

// A kernel for an in-place operator that writes all of self. It copies in the result of the
// `functional` one, whose backward must not need self. That result must have self's dtype, unless
// the operator `casts` it.
torch::CppFunction through_copy(std::string functional, bool casts = false);

// "name" or "name.overload".
c10::OperatorHandle find_aten_operator(const std::string& name);

} // namespace at::functorch
