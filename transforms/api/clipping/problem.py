"""The arguments and the results that the eager and the traced form of clipped_grad share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import internals
from ...core.type_names import Function, PyTree
from .bounds import Bounds


class Problem(NamedTuple):
    #: loss(weights, *sample) returns the loss and aux, which is () if the user's has none.
    loss: Function
    weights: PyTree
    batch: tuple[PyTree, ...]
    #: One entry for each argument in `batch`, as for vmap.
    in_dims: tuple[PyTree, ...]
    #: A bool for each sample, false for padding. None if all count.
    mask: Tensor | None
    bounds: Bounds
    randomness: str
    chunk_size: int | None
    #: Given the level of the vmap, returns a context in which no sample data can be left behind.
    guard: Callable[[int], AbstractContextManager[object]]


class Clipped(NamedTuple):
    #: The sum for each leaf of the weights.
    totals: list[Tensor]
    losses: Tensor
    aux: PyTree
    #: For each group of weights, the norm of each sample's gradient. Not finite if that is not.
    norms: list[Tensor]


def changed(problem: Problem, **fields: Any) -> Problem:
    """Does what `_replace` does, which the Dynamo of torch 2.6 cannot trace."""
    values: list[Any] = [fields.get(name, problem[i]) for i, name in enumerate(Problem._fields)]
    return Problem(*values)


def _is_whole(x: object) -> bool:
    """A container with a shape, such as a TensorDict, is indexed as a tensor is."""
    return hasattr(x, "shape")


def _mapped_leaves(problem: Problem) -> tuple[list[Any], list[int | None], internals.TreeSpec]:
    leaves, spec = internals.tree_flatten(problem.batch, _is_whole)
    dims = internals.broadcast_to_and_flatten(problem.in_dims, spec)
    pairs = list(zip(leaves, dims or [], strict=False))
    is_valid = [
        d is None or (type(d) is int and _is_whole(x) and -len(x.shape) <= d < len(x.shape))
        for x, d in pairs
    ]
    sizes = [x.shape[d] for x, d in pairs if d is not None] if all(is_valid) else []
    if not sizes or any(size != sizes[0] for size in sizes):
        # This raises vmap's own error.
        torch.func.vmap(lambda *sample: (), problem.in_dims)(*problem.batch)
        raise ValueError(f"clipped_grad: in_dims={problem.in_dims} does not fit the batch")
    return leaves, [d if d is None else d % len(x.shape) for x, d in pairs], spec


def chunks_of(problem: Problem) -> Iterator[tuple[Problem, int]]:
    """Yields the problem of each chunk, and its number of samples."""
    leaves, dims, spec = _mapped_leaves(problem)
    size = next(iter([x.shape[d] for x, d in zip(leaves, dims, strict=True) if d is not None]))
    if problem.mask is not None and problem.mask.shape[0] != size:
        raise ValueError(
            f"clipped_grad: sample_mask has {len(problem.mask)} entries for {size} samples"
        )
    step = problem.chunk_size or size
    if size <= step:
        yield problem, size
        return
    # Under Dynamo this fixes the number of chunks, where range(0, size, step) would fix the size.
    for number in range((size + step - 1) // step):
        start = number * step
        rows = slice(start, start + step)
        parts = [
            x if d is None else x[(*[slice(None)] * d, rows)]
            for x, d in zip(leaves, dims, strict=True)
        ]
        mask = None if problem.mask is None else problem.mask[rows]
        yield (
            changed(problem, batch=internals.tree_unflatten(parts, spec), mask=mask),
            min(step, size - start),
        )


def with_one_blank_sample(problem: Problem) -> Problem:
    """Replaces the batch by one sample of zeros, which the mask leaves out."""
    leaves, dims, spec = _mapped_leaves(problem)
    blanks = [
        x if d is None else x.new_zeros((*x.shape[:d], 1, *x.shape[d + 1 :]))
        for x, d in zip(leaves, dims, strict=True)
    ]
    mask = torch.zeros(1, dtype=torch.bool, device="cpu")
    return changed(problem, batch=internals.tree_unflatten(blanks, spec), mask=mask)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Returns the type of a weight's sum. Rounding it to a half type would break the bound."""
    return torch.promote_types(dtype, torch.float32)


def scale_for(squares: Tensor, bound: float | Tensor) -> Tensor:
    """Returns what clips gradients with those squared norms. Its derivative is finite at zero."""
    # A compiled graph cannot refuse a bound of NaN, which must not turn the clipping off.
    is_long = ~(squares <= bound * bound)
    return torch.where(is_long, bound * torch.where(is_long, squares, 1).rsqrt(), 1)
