"""The autograd kernel of a custom operator, under transforms and in forward mode.

Like that of a built-in operator, it runs once for each level, and handles that level alone.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core import internals, modes, wrappers
from ..core.batch_dims import Tensors
from ..core.internals import tree_flatten, tree_leaves, tree_unflatten
from . import attach
from .function_context import Context, Like, Places, Record, materialized, spread

Kernel = Callable[..., Any]


def _is_leaf(value: object) -> bool:
    return not isinstance(value, list | tuple) or not any(
        isinstance(leaf, Tensor) for leaf in tree_leaves(value)
    )


def _derivative(op: Any, info: Any, args: Any, kwargs: Any, result: Any) -> tuple[Any, Any, Any]:
    """Also returns the positions of the differentiable results, and the constants."""
    leaves, spec = tree_flatten(args, _is_leaf)
    results, result_spec = tree_flatten(result, _is_leaf)
    inputs = [i for i, x in enumerate(leaves) if wrappers.is_inexact(x)]
    ctx = Context(tree_unflatten([wrappers.is_inexact(x) for x in leaves], spec))
    if internals.setup_context_of(info):
        full, keywords = internals.fill_defaults(internals.schema(op), args, kwargs)
        named = {"keyword_only_inputs": keywords} if keywords else {}
        with modes.without_derivatives():
            internals.setup_context_of(info)(ctx=ctx, inputs=full, output=result, **named)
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
        if not internals.backward_of(info):
            raise RuntimeError(
                f"Trying to differentiate {op} but no autograd formula was registered. "
                "Please use register_autograd to add one."
            )
        needs = tree_unflatten(list(map(bool, spread(wanted, inputs, len(arg_likes)))), spec)
        given = spread(seeds, outputs, len(result_likes))
        given = materialized(given, result_likes) if record.materialize_grads else given
        nested = tree_unflatten(given, result_spec)
        with record.context(dict(zip(positions, saved, strict=True)), needs) as ctx:
            found = internals.backward_of(info)(ctx, *(nested if several else (nested,)))
        flat: list[Any] = []
        for gradient, width in zip(found if isinstance(found, tuple) else (found,), widths):  # noqa: B905
            flat += gradient if isinstance(gradient, list) else [gradient] * width
        return [
            arg_likes[i].as_gradient(flat[i]) if is_wanted and flat[i] is not None else None
            for i, is_wanted in zip(inputs, wanted, strict=True)
        ]

    rows = (
        attach.by_rows(backward, [results[i] for i in outputs])
        if internals.backward_of(info)
        else None
    )
    derivative = attach.Derivative(str(op), positions, backward, slow_forward=rows, is_users=True)
    return derivative, outputs, places.constants


def for_every_mode(op: Any, info: Any, kernel: Kernel) -> Kernel:
    @wraps(kernel)
    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not internals.has_dual_level() and not internals.are_transforms_active():
            return kernel(keys, *args, **kwargs)
        inputs = [x for x in tree_leaves(args) if wrappers.is_inexact(x)]
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not is_recorded and all(forward_ad.unpack_dual(x).tangent is None for x in inputs):
            return kernel(keys, *args, **kwargs)
        with internals.below_autograd():
            result = op.redispatch(keys & internals.keys_after_autograd(), *args, **kwargs)
        derivative, outputs, constants = _derivative(op, info, args, kwargs, result)
        results, spec = tree_flatten(result, _is_leaf)
        if outputs:
            found = attach.attach_here(derivative, inputs, [results[i] for i in outputs], constants)
            for i, y in zip(outputs, found, strict=True):
                results[i] = y
        return tree_unflatten(results, spec)

    return run


def making_it_for_every_mode(make: Callable[..., Kernel]) -> Callable[..., Kernel]:
    return wraps(make)(lambda op, info: for_every_mode(op, info, make(op, info)))
