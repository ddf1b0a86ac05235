#pragma once

#include <ATen/functorch/BatchRulesHelperAutocast.h>

// Turns a rule on logical tensors into a kernel that behaves as a loop over eager calls would.

// NOTE [ Samples in groups ]
// Some rules need more memory than their operator does: they compute it from parts, or their kernel
// wants a copy of a shared operand for each sample. Such a rule states that cost, and then takes
// the samples in groups whose total is bounded. A sample that is costly enough to dwarf the
// overhead of a call runs alone, on views of the operands, so that nothing is copied, forward or
// backward.

namespace at::functorch {

// The elements of scratch memory that a rule needs for each sample, given the call's tensors.
using Cost = int64_t (*)(TensorList);

// For a rule that computes its operator from parts.
int64_t all_elements(TensorList tensors);
// For one that copies the shared operands. Nothing, unless they outweigh the mapped ones.
int64_t shared_elements(TensorList tensors);
// For an in-place one that first computes its result elsewhere.
int64_t elements_of_self(TensorList tensors);

// A rule throws this for values on which it cannot match its kernel. The samples then run alone.
struct LeaveToKernel {};

namespace detail {

torch::CppFunction like_eager(BoxedRule rule, Autocast policy, Cost cost, bool eager_is_safe);

} // namespace detail

// Follows autocast, and leaves a call with nothing mapped to the operator. If the rule raises, the
// samples are tried one by one, so that what eager refuses is refused with eager's error. What
// eager accepts after all, such as a sparse operand, loops as it would with no rule, and with that
// warning.
template <typename Rule>
torch::CppFunction like_eager(Rule rule, Autocast policy = Autocast::Whole) {
  return detail::like_eager(boxed(rule), policy, nullptr, /*eager_is_safe=*/true);
}

// The same, with NOTE [ Samples in groups ].
template <typename Rule>
torch::CppFunction in_groups(Rule rule, Cost cost, Autocast policy = Autocast::Whole) {
  return detail::like_eager(boxed(rule), policy, cost, /*eager_is_safe=*/true);
}

// For an operator whose kernel trusts its arguments: no sample reaches it except through the rule.
template <typename Rule>
torch::CppFunction guarding(Rule rule, Cost cost = nullptr) {
  return detail::like_eager(boxed(rule), Autocast::Whole, cost, /*eager_is_safe=*/false);
}

// Runs the operator's own CompositeImplicitAutograd kernel, whose parts have rules.
torch::CppFunction composite_kernel();

template <typename Library>
void register_composites(Library& m, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    m.impl(name, composite_kernel());
  }
}

} // namespace at::functorch
