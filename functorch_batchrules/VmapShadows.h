#pragma once

#include <ATen/functorch/VmapRunState.h>

// NOTE [ Shadows ]
// In a loop, each sample has its own `out = torch.zeros(3)`. Under vmap there is one, with no room
// for `out[0] = x`. At such a write its storage gets a shadow: a copy for each sample. From then
// on, an operator that is given any view of the original gets the same view of the shadow.
//
// Autograd outside the vmap keeps its history on the base of a family of views, and a detached
// alias is a family of its own. So each base gets a twin on the shadow, which continues its
// history.
//
// The original's data is locked, so that code which reaches it past the dispatcher, or after the
// vmap, raises instead of reading the old values.

namespace at::functorch::runs {

// Whether any run on this thread has a shadow.
bool are_shadows_in_use();

// Gives a shadow to the storage of an unmapped tensor that the run has made, if it can have one.
void add_shadow(Run& run, const Tensor& tensor);

void drop_shadows(Run& run);

// Returns the tensor that stands for this one: itself, or a mapped view of its shadow. Where the
// tensor has wrappers of levels inside the shadow's, they are kept and given that view.
Tensor shadow_or_self(const Tensor& tensor);

// Applies shadow_or_self to the arguments of a call. Adds those that it replaces to `originals`.
// An operator such as unsqueeze_ gets the original, from whose shape each view is worked out. Then
// this returns true.
bool use_shadows(const OperatorHandle& op, Stack* stack, std::vector<Tensor>& originals);

// Makes a replaced tensor report requires_grad, once a write has given its twin a history.
void show_requires_grad(const Tensor& original);

} // namespace at::functorch::runs
