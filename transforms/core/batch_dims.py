"""Turns the batch dims of BatchedTensors into ordinary dimensions and back, and loops over samples.

A Layout names each dimension of an unwrapped tensor. A sample's own dimension is named by its
position in the sample, and a batch dim by minus the number of its vmap. So [-2, 0, -1] describes
vectors that are mapped by level 2 along the first dimension, and by level 1 along the last.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import errors, generators, internals, levels, wrappers
from .internals import tree_flatten
from .levels import VMAP, Level

Layout = list[int]
Tensors = Sequence[Tensor | None]


def peel(tensor: Tensor, above: int = 0, through_grad: bool = False) -> tuple[Tensor, Layout]:
    """Unwraps the BatchedTensors of the vmaps above a level, and returns the layout too.

    It stops at a wrapper of grad or jvp, unless `through_grad`. It runs no operator.
    """
    layout = list(range(tensor.dim()))
    for tensor in wrappers.layers(tensor):  # noqa: B020
        if internals.is_batchedtensor(tensor) and internals.maybe_get_level(tensor) > above:
            layout.insert(internals.maybe_get_bdim(tensor), -internals.maybe_get_level(tensor))
        elif not through_grad:
            break
    return tensor, layout


def arrange(tensor: Tensor, layout: Layout, wanted: Layout, sizes: dict[int, int]) -> Tensor:
    """Returns a view in another layout. A missing batch dim is expanded to its size in `sizes`."""
    for name in set(wanted) - set(layout):
        tensor, layout = tensor.expand(sizes[-name], *tensor.shape), [name, *layout]
    return tensor if layout == wanted else tensor.permute([layout.index(n) for n in wanted])


def wrap(tensor: Tensor, layout: Layout, names: Sequence[int] | None = None) -> Tensor:
    """Undoes `peel`, for all batch dims or for those in `names`. It runs no operator."""
    layout = list(layout)
    for name in sorted((n for n in layout if n < 0) if names is None else names, reverse=True):
        tensor = internals.add_batch_dim(tensor, layout.index(name), -name)
        layout.remove(name)
    return tensor


def numbers(level: Level) -> Tensor:
    """Returns a mapped scalar on the CPU that holds each sample's index."""
    with levels.outside():
        return wrap(torch.arange(level.size, device="cpu"), [-level.number])


def take_apart(tensors: Tensors, level: Level) -> tuple[list[Any], list[bool]]:
    """Unwraps the tensors for one vmap, with their batch dims first, and tells which had one.

    The caller must have left that level, by `levels.outside`.
    """
    pairs: Any = [
        (t, None) if t is None else internals.unwrap_batched(t, level.number) for t in tensors
    ]
    return [t.movedim(d, 0) if d else t for t, d in pairs], [d is not None for _, d in pairs]


def map_again(
    f: Callable[..., Tensors], tensors: Tensors, mapped: Sequence[bool], level: Level
) -> list[Tensor | None]:
    """Runs `f` in a new vmap with the size and the randomness of `level`.

    Unlike torch.vmap, it allows None among the arguments and results, and needs no mapped argument.
    """
    count = 0

    def without_nones(*args: Tensor | None) -> dict[int, Tensor]:
        nonlocal count
        count = len(results := f(*args))
        return {i: y for i, y in enumerate(results) if y is not None}

    flat, spec = tree_flatten(tuple(tensors))
    dims = [0 if m and t is not None else None for t, m in zip(flat, mapped, strict=True)]
    found = internals.flat_vmap(without_nones, level.size, dims, flat, spec, 0, level.randomness)
    return [found.get(i) for i in range(count)]


def _stack(results: Sequence[Tensors], what: str) -> list[Tensor | None]:
    """Stacks the samples' results. A None among tensors counts as zeros."""
    stacked = []
    for ys in zip(*results, strict=True):
        given = [y for y in ys if y is not None]
        if len(shapes := {tuple(y.shape) for y in given}) > 1:
            raise RuntimeError(f"vmap: {what} gives results of different shapes, {sorted(shapes)}")
        filled = [torch.zeros_like(given[0]) if y is None and given else y for y in ys]
        stacked.append(torch.stack(filled) if given else None)
    return stacked


def one_by_one(f: Callable[..., Tensors], tensors: Tensors, what: str) -> list[Tensor | None]:
    """Calls `f` outside all transforms, on the plain tensors of each sample in turn.

    The results have no derivatives. `what` names the cause in warnings and errors.
    """
    if (level := levels.innermost()) is None:
        return list(f(*tensors))
    tensors = [t if t is None else wrappers.shadow_or_self(t) for t in tensors]
    run = levels.run_at(level.number)
    if level.kind != VMAP:
        inner = [t if t is None else internals.unwrap_for_grad(t, level.number) for t in tensors]
        with levels.outside(1):
            results = one_by_one(f, inner, what)
        return [y if y is None else internals.wrap_for_grad(y, level.number) for y in results]
    with levels.outside(1):
        inner, mapped = take_apart(tensors, level)
        if not any(mapped):
            return one_by_one(f, inner, what)
        if not level.size:
            raise RuntimeError(f"vmap: {what} must run for each sample, but there are none")
        errors.report_loop(f"{what} cannot be mapped, and must run once for each sample")
        now = start = generators.default_states(t for t in inner if t is not None)
        if run and level.randomness == "same":
            start = run.start_of_loop(now)
        rows = []
        for i in range(level.size):
            if level.randomness == "same":
                generators.set_states(start)
            sample = [t if t is None or not m else t[i] for t, m in zip(inner, mapped, strict=True)]
            rows.append(one_by_one(f, sample, what))
        if start is not now:
            generators.set_states(now)
        if level.randomness == "error" and generators.has_drawn(start):
            raise RuntimeError(f"vmap: {what} draws random numbers, so pass vmap a `randomness`")
        results = _stack(rows, what)
    return [y if y is None else internals.add_batch_dim(y, 0, level.number) for y in results]
