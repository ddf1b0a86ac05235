"""Hooks on tensors and on autograd nodes, and the backward hooks of modules, under transforms.

A hook sees one sample's gradient, as in a loop, and runs at every level that records its tensor.
Where it can only get the sum of the samples' gradients, it must be linear.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..core import batch_dims, errors, internals, levels, rebinding, tracing, wrappers
from ..core.type_names import Args, Function
from . import captured_tensors, given_weights, mapped_leaves, nested_passes, summed_gradients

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


def _on_node_for_summed_gradients(hook: Function, vmaps: list[levels.Level]) -> Function:
    """Returns a node's hook or pre-hook, which raises if not linear outside those vmaps.

    A pre-hook gets one tuple of gradients and a hook two. Either may replace the first.
    """
    runs = [(level, levels.run_at(level.number)) for level in vmaps]

    def run(first: batch_dims.Tensors, *others: batch_dims.Tensors) -> object:
        count = math.prod(v.size for v, own in runs if levels.run_at(v.number) is not own)
        # In a loop too, all samples would add to the one gradient of a leaf.
        if count <= 1 or internals.is_in_accumulate_grad():
            return hook(first, *others)

        def changed(gradients: batch_dims.Tensors) -> batch_dims.Tensors:
            own, rest = tuple(gradients[: len(first)]), tuple(gradients[len(first) :])
            found = hook(own, rest) if others else hook(own)
            return own if found is None else found

        given = [g for gradients in (first, *others) for g in gradients]
        what = "a hook on an autograd node, or one of register_backward_hook,"
        return tuple(summed_gradients.if_linear(changed, given, count, what))

    return run


def register_node_hook(stock: Function, hooks: object, hook: Function) -> object:
    """Handles _HookMixin._register_hook, which a node's register_hook and register_prehook call.

    A BatchedTensor has no grad_fn, so the node belongs to a shared tensor. Each vmap that has begun
    since the innermost grad, or each vmap if there is none, adds up its samples' gradients there.
    """
    inside = mapped_leaves.acting_level()[1]
    if inside and not tracing.is_traced():
        hook = _on_node_for_summed_gradients(
            hook, [v for v in levels.over_samples() if v in inside]
        )
    return stock(hooks, hook)


def _refuse_skipped_hook(module: torch.nn.Module, result: object) -> None:
    """Makes a backward pass raise if it reaches a result whose node the module cannot hook."""

    def refuse(_: Tensor) -> NoReturn:
        raise errors.refusal(
            f"{type(module).__name__} has a hook from the deprecated register_backward_hook, which "
            "cannot run for a result that is mapped, or that is differentiated outside the "
            "transform. Use register_full_backward_hook."
        )

    first = next((y for y in internals.tree_leaves(result) if isinstance(y, Tensor)), None)
    if first is not None and first.grad_fn is None:
        with levels.outside():
            for inner in wrappers.layers(first):
                if inner.grad_fn is not None:
                    inner.register_hook(refuse)


def get_backward_hooks(stock: Function, module: torch.nn.Module) -> object:
    """Handles Module._get_backward_hooks, which a module with such hooks calls before its forward.

    The module puts a hook of register_backward_hook on its result's grad_fn, and skips the hook if
    there is none. A forward hook that lasts for this one call looks out for that.
    """
    full, deprecated = stock(module)
    if deprecated:

        def look_once(module: torch.nn.Module, args: Args, result: object) -> None:
            handle.remove()
            _refuse_skipped_hook(module, result)

        handle = module.register_forward_hook(look_once)
        levels.at_exit(levels.depth(), handle.remove)
    return full, deprecated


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
