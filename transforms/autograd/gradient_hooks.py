"""Tensor.register_hook and the backward hooks of modules, under transforms.

A hook sees one sample's gradient, as in a loop, and runs at every level that records its tensor.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..core import batch_dims, internals, levels, rebinding, wrappers
from ..core.type_names import Args, Function
from . import captured_tensors, given_weights, nested_passes, summed_gradients

Hook = Callable[[Tensor], Tensor | None]


class _Handles:
    """Acts as one RemovableHandle for a hook that is registered at several levels."""

    def __init__(self, handles: list[RemovableHandle]) -> None:
        self.handles, self.id = handles, handles[0].id

    def remove(self, *_: object) -> None:
        for handle in self.handles:
            handle.remove()

    def __enter__(self) -> "_Handles":
        return self

    __exit__ = remove


class _WithCaptured:
    """Calls a hook, with substitutes for the mapped tensors that it has captured."""

    def __init__(self, hook: Hook, tensor: Tensor) -> None:
        self.hook: Hook = given_weights.with_those_in_force(hook)
        #: Each such tensor, and the mapped one that it stands for, which may be its shadow.
        self.captured: list[tuple[Tensor, Tensor]] = []
        if wrappers.mapping_levels(tensor):
            found = captured_tensors.find([hook, *captured_tensors.globals_of(hook)])
            found = captured_tensors.needing_substitutes(found, [tensor])
            self.captured = [(x, wrappers.shadow_or_self(x)) for x in found]
        #: By the number of a vmap in the forward, that of the vmap which now runs in its place.
        self.numbers: dict[int, int] = {}

    def __call__(self, gradient: Tensor) -> Tensor | None:
        is_renumbered = any(old != new for old, new in self.numbers.items())
        if not any(is_renumbered or x is not mapped for x, mapped in self.captured):
            return self.hook(gradient)
        pairs = [(x, captured_tensors.renumbered(y, self.numbers)) for x, y in self.captured]
        with nested_passes.Substitution(pairs) as mode:
            return mode.substitute(self.hook(gradient))  # type: ignore[no-any-return]


def _for_each_sample(hook: Hook, level: levels.Level, dim: int, numbers: dict[int, int]) -> Hook:
    """Returns the hook for the whole batch, whose samples lie along `dim`."""

    def run(gradient: Tensor | None) -> Tensor | None:
        first = gradient if gradient is None else gradient.movedim(dim, 0)
        numbers[level.number] = levels.depth() + 1
        try:
            (found,) = batch_dims.map_again(lambda g: [hook(g)], [first], [True], level)
        finally:
            numbers.pop(level.number, None)
        return found if found is None else found.movedim(0, dim)

    return run


def _for_summed_gradient(hook: Hook, count: int) -> Hook:
    """Returns the hook for the sum of `count` samples' gradients. It raises if not linear."""

    def changed(gradients: batch_dims.Tensors) -> batch_dims.Tensors:
        found = hook(gradients[0])  # type: ignore[arg-type]
        return gradients if found is None else [found]

    return lambda g: summed_gradients.if_linear(changed, [g], count, "a hook")[0]


def register_hook(stock: Function, tensor: Tensor, hook: Hook) -> object:
    """Handles Tensor.register_hook."""
    if torch.overrides.has_torch_function_unary(tensor):
        return stock(tensor, hook)
    nested_passes.refuse_recomputed([tensor])
    owner = batch_dims.peel(tensor)[0]
    is_mapped_leaf = owner is not tensor and owner.requires_grad and owner.is_leaf
    if is_mapped_leaf and rebinding.can_rebind(tensor):
        # The batch may be the caller's argument to vmap, which must not keep the hook.
        rebinding.rebind(tensor, tensor.view_as(tensor))
        owner = batch_dims.peel(tensor)[0]
    hook = users = _WithCaptured(hook, tensor)
    stack, handles = levels.stack(), []
    sharing = [v for v in levels.over_samples() if v.number not in wrappers.mapping_levels(tensor)]
    for inner in wrappers.layers(tensor):
        if internals.is_batchedtensor(inner):
            level = stack[internals.maybe_get_level(inner) - 1]
            hook = _for_each_sample(hook, level, internals.maybe_get_bdim(inner), users.numbers)
        elif inner.requires_grad and (inner is owner or not inner.is_leaf):
            # In a loop too, all samples would add to the one gradient of a leaf.
            number = internals.maybe_get_level(inner)
            count = math.prod(v.size for v in sharing if v.number > number)
            own = _for_summed_gradient(hook, count) if count > 1 and not inner.is_leaf else hook
            with internals.DisableTorchFunctionSubclass():
                handles.append(stock(inner, own))
    return _Handles(handles) if len(handles) > 1 else handles[0] if handles else stock(owner, hook)


class _Junction:
    """Stands for the node on which a module's backward hooks are registered."""

    def register_hook(self, hook: Function) -> None:
        self.hook = hook


class _Through(torch.autograd.Function):
    """Passes tensors on unchanged, and calls a module's backward hook on their gradients."""

    @staticmethod
    def forward(ctx: Any, junction: _Junction, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.junction, ctx.live = junction, ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(t for t, m in zip(tensors, ctx.live, strict=True) if not m))
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        given = tuple(g if m else None for g, m in zip(gradients, ctx.live, strict=True))
        return None, *(ctx.junction.hook(given, given) or given)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        return tangents


def is_module_hook(node: object) -> bool:
    """Whether an autograd node calls a module's backward hook, or collects gradients for one."""
    return getattr(getattr(node, "derivative", None), "name", "") == _Through.__name__


def pass_through_hook(
    stock: Function, owner: object, register: Function, args: Args
) -> tuple[Args, list[int] | None]:
    """Handles BackwardHook._apply_on_tensors, which needs a grad_fn that a BatchedTensor lacks."""
    where = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
    if not torch.is_grad_enabled() or not any(wrappers.is_recorded(args[i]) for i in where):
        return args, None
    register(junction := _Junction())
    through: Any = _Through.apply
    passed = dict(zip(where, through(junction, *(args[i] for i in where)), strict=True))
    values = [passed.get(i, arg) for i, arg in enumerate(args)]
    return tuple(values) if type(args) is tuple else type(args)(*values), where
