"""The arguments and the results that the eager and the traced form of clipped_grad share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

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


def wide(dtype: torch.dtype) -> torch.dtype:
    """Returns the type of a weight's sum. Rounding it to a half type would break the bound."""
    return torch.promote_types(dtype, torch.float32)


def scale_for(squares: Tensor, bound: float | Tensor) -> Tensor:
    """Returns what clips gradients with those squared norms. Its derivative is finite at zero."""
    is_long = squares > bound * bound
    return torch.where(is_long, bound * torch.where(is_long, squares, 1).rsqrt(), 1)
