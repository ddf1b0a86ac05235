"""Runs a function for only some of the samples, as cond and while_loop do, with no split.

The others are riders meanwhile; see NOTE [ Riders ]. A predicate may be mapped by several vmaps.
Then each outer sample has its own riders at the inner level, and is itself a rider at the outer
level if none of its inner samples takes the way.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import batch_dims, errors, internals, levels, wrappers
from ..core.type_names import PyTree
from .run import Run, Way, running


class Takers(NamedTuple):
    """Some of the samples of the running vmaps."""

    runs: list[Run]
    #: A plain tensor of bools, with a dimension for each of those runs.
    is_taken: Tensor


def _spread(mask: Tensor, numbers: Sequence[int], runs: Sequence[Run]) -> Tensor:
    """Returns a view with a dimension for each run, of a mask that has one for each number."""
    return mask.view([run.size if run.level in numbers else 1 for run in runs])


def vote(predicate: Tensor) -> tuple[Takers | None, Takers | None] | None:
    """Returns the members for which a mapped bool is true and false, with None for no member.

    Returns None where a vmap has no run, and so can have no riders.
    """
    numbers = wrappers.mapping_levels(predicate)
    for run in reversed(running()):
        if run.level in numbers and run.way:
            numbers |= set(run.way.levels)
    runs = [run for run in running() if run.level in numbers]
    if len(runs) < len(numbers):
        return None
    for run in runs:
        run.reads += 1
    votes, layout = batch_dims.peel(predicate, through_grad=True)
    with levels.outside(), internals.DisableTorchFunction():
        sizes = {run.level: run.size for run in runs}
        yes = batch_dims.arrange(votes, layout, [-run.level for run in runs], sizes)
        masks = [_spread(run.way.is_taken, run.way.levels, runs) for run in runs if run.way]
        masks += [_spread(run.membership(), [run.level], runs) for run in runs if run.members]
        sides = [
            functools.reduce(torch.logical_and, (mask.to(yes.device) for mask in masks), side)
            for side in (yes, ~yes)
        ]
        first, second = (Takers(runs, s.contiguous()) if s.any() else None for s in sides)
    return first, second


@contextlib.contextmanager
def only_for(takers: Takers) -> Iterator[None]:
    """Makes all other samples riders for a while."""
    numbers, depth = [run.level for run in takers.runs], levels.depth()
    with levels.outside(), internals.DisableTorchFunction():
        masks = [takers.is_taken]
        while len(masks) < len(numbers):
            masks.insert(0, masks[0].any(-1))
    enclosing = [run.way for run in takers.runs]
    try:
        for run, mask in zip(takers.runs, masks, strict=True):
            run.set_way(Way(mask, numbers[: mask.dim()], depth))
        yield
    finally:
        for run, way in zip(takers.runs, enclosing, strict=True):
            run.set_way(way)


class Scopes:
    """Names the reads and draws within one call of cond, of while_loop or of a Function.

    A later run may skip a way or a step, since none of its samples takes it. What happens in the
    others and afterwards must keep its names all the same.
    """

    def __init__(self) -> None:
        self.calls = [(run, run.question("scope")) for run in running()]

    @contextlib.contextmanager
    def of(self, part: int) -> Iterator[None]:
        try:
            for run, call in self.calls:
                _set_scope(run, hash((call, part)))
            yield
        finally:
            for run, call in self.calls:
                _set_scope(run, call.scope)


def _set_scope(run: Run, scope: int) -> None:
    run.scope = scope
    if run.randomness != "error":
        internals.call_run_operator("set_scope", run.level, scope)


def taken(runs: Sequence[Run]) -> Tensor | None:
    """Returns, with a dimension for each of those runs, which samples take all running ways.

    Returns None outside any way. Raises if another vmap has a say in it too.
    """
    ways = [run.way for run in running() if run.way]
    if any(not set(way.levels) <= {run.level for run in runs} for way in ways):
        raise errors.refusal(
            "vmap: a way of cond or while_loop updates state that only some of the nested vmaps "
            "share. Branch with `if` instead."
        )
    if not ways:
        return None
    with levels.outside(), internals.DisableTorchFunction():
        masks = (_spread(way.is_taken, way.levels, runs).cpu() for way in ways)
        return functools.reduce(torch.logical_and, masks).expand([run.size for run in runs])


def is_copied_for_riders(tensor: Tensor) -> bool:
    """Whether a vmap that maps the tensor has riders."""
    runs = [run for run in running() if run.has_riders()]
    return bool(runs) and any(run.level in wrappers.mapping_levels(tensor) for run in runs)


def with_leaders_values(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy in which riders have the leader's values.

    Operators get such copies by themselves. This is for code that takes a batch apart, or saves it.
    """
    return tensor.clone() if is_copied_for_riders(tensor) else tensor


def mapped_like(flag: Tensor, tree: PyTree) -> PyTree:
    """Returns the tree, with each tensor mapped by all vmaps that map the bool.

    A result must be mapped in all runs or in none, since only reads of mapped values are compared.
    """
    numbers = wrappers.mapping_levels(flag)

    def mapped(x: Tensor) -> Tensor:
        return x if numbers <= wrappers.mapping_levels(x) else x.where(flag.to(x.device), x)

    return internals.tree_map_only(Tensor, mapped, tree) if numbers else tree


def cut_off(tensor: Tensor) -> Tensor:
    """For an input of a derivative that no operator records: keeps a way's riders out of it."""
    if not any(run.way for run in running()):
        return tensor
    copy = with_leaders_values(tensor)
    return tensor.view_as(tensor) if copy is tensor and wrappers.is_recorded(tensor) else copy
