"""Makes the autograd kernel of a torch.library custom operator work under transforms.

It also gains forward mode. Like the kernel of a built-in operator, it runs once for each level, and
handles that level alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels, modes, wrappers
from ..core.batch_dims import Tensors
from ..core.internals import OpOverload, tree_flatten, tree_leaves, tree_unflatten
from ..core.type_names import Args, Function, Kwargs, PyTree
from . import attach, transposition
from .function_context import Context, Like, Places, Record, materialized, spread

#: A graph's vmap has no run to tell its size. Any number over 1 leads to the same check.
_SAMPLES_IN_A_GRAPH = 256


def _is_leaf(value: object) -> bool:
    """A list without tensors, such as a list of sizes, is one argument."""
    return not isinstance(value, list | tuple) or not any(
        isinstance(leaf, Tensor) for leaf in tree_leaves(value)
    )


def _derivative(
    op: OpOverload, info: object, args: Args, kwargs: Kwargs, result: PyTree
) -> tuple[attach.Derivative, list[int], list[Tensor]]:
    """Returns the call's derivative, the positions of its differentiable results, and constants."""
    leaves, spec = tree_flatten(args, _is_leaf)
    results, result_spec = tree_flatten(result, _is_leaf)
    inputs = [i for i, x in enumerate(leaves) if wrappers.is_inexact(x)]
    ctx = Context(tree_unflatten([wrappers.is_inexact(x) for x in leaves], spec))
    setup_context, users_backward = internals.setup_context_of(info), internals.backward_of(info)
    if setup_context:
        full, keywords = internals.fill_defaults(internals.schema(op), args, kwargs)
        named = {"keyword_only_inputs": keywords} if keywords else {}
        with modes.without_derivatives():
            setup_context(ctx=ctx, inputs=full, output=result, **named)
    outputs = [
        i
        for i, y in enumerate(results)
        if wrappers.is_inexact(y) and not any(y is t for t in ctx.non_differentiable)
    ]
    places = Places([leaves[i] for i in inputs], [results[i] for i in outputs])
    record, positions = Record.of(ctx, places), sorted(places.used)
    arg_likes: Any = [Like.of(x) for x in leaves]
    result_likes, several = [Like.of(y) for y in results], isinstance(result, tuple)
    widths = [len(tree_leaves(arg, _is_leaf)) for arg in args]

    def backward(saved: Sequence[Tensor], seeds: Tensors, wanted: Sequence[bool]) -> Tensors:
        if not users_backward:
            raise RuntimeError(
                f"Trying to differentiate {op} but no autograd formula was registered. "
                "Please use register_autograd to add one."
            )
        needs = tree_unflatten(list(map(bool, spread(wanted, inputs, len(arg_likes)))), spec)
        given = spread(seeds, outputs, len(result_likes))
        given = materialized(given, result_likes) if record.materialize_grads else given
        nested = tree_unflatten(given, result_spec)
        with record.context(dict(zip(positions, saved, strict=True)), needs) as ctx:
            found = users_backward(ctx, *(nested if several else (nested,)))
        flat: list[Any] = []
        for gradient, width in zip(found if isinstance(found, tuple) else (found,), widths):  # noqa: B905
            flat += gradient if isinstance(gradient, list) else [gradient] * width
        return [
            arg_likes[i].as_gradient(flat[i]) if is_wanted and flat[i] is not None else None
            for i, is_wanted in zip(inputs, wanted, strict=True)
        ]

    rows = (
        transposition.by_rows(backward, [results[i] for i in outputs]) if users_backward else None
    )
    derivative = attach.Derivative(str(op), positions, backward, slow_forward=rows, is_users=True)
    return derivative, outputs, places.constants


def _any_requires_grad(value: object) -> bool:
    """Every call of a custom operator asks this, so it does without a pytree."""
    if isinstance(value, list | tuple):
        return any(map(_any_requires_grad, value))
    return isinstance(value, Tensor) and value.requires_grad


def _samples_sharing(op: OpOverload, info: object) -> int:
    """Returns for how many samples the running call stands, since none of its operands is mapped.

    The dispatcher has left their vmaps by now, so they are no longer on the stack.
    """
    if not torch.is_grad_enabled() or not internals.backward_of(info):
        return 1
    numbers = internals.call_run_operator("levels_sharing_call", internals.schema(op).name)
    runs = [levels.run_at(n) for n in numbers if levels.is_over_samples(n)]
    return math.prod(run.size if run else _SAMPLES_IN_A_GRAPH for run in runs)


def for_every_mode(op: OpOverload, info: object, kernel: Function) -> Function:
    """Wraps the autograd kernel. `info` holds what was passed to register_autograd."""

    @wraps(kernel)
    def run(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        is_plain = not internals.has_dual_level() and not internals.are_transforms_active()
        count = _samples_sharing(op, info) if _any_requires_grad(args) else 1
        if is_plain and count <= 1:
            return kernel(keys, *args, **kwargs)
        inputs = [x for x in tree_leaves(args) if wrappers.is_inexact(x)]
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not is_recorded and all(internals.unpack_dual(x).tangent is None for x in inputs):
            return kernel(keys, *args, **kwargs)
        with internals.below_autograd():
            result = op.redispatch(keys & internals.AFTER_AUTOGRAD, *args, **kwargs)
        derivative, outputs, constants = _derivative(op, info, args, kwargs, result)
        if count > 1:
            derivative = attach.for_summed_gradients(derivative, count)
        results, spec = tree_flatten(result, _is_leaf)
        if outputs:
            found = attach.attach_here(derivative, inputs, [results[i] for i in outputs], constants)
            for i, y in zip(outputs, found, strict=True):
                results[i] = y
        return tree_unflatten(results, spec)

    return run


def making_it_for_every_mode(make: Callable[..., Function]) -> Callable[..., Function]:
    """Decorates make_autograd_impl, which makes that kernel for each custom operator."""
    return wraps(make)(lambda op, info: for_every_mode(op, info, make(op, info)))
