"""Calls the function once for each sample, with no vmap, where nearly all would run apart anyway.

A run of one sample costs several times as much as a plain call. The earlier runs are discarded, so
the result is that of a Python loop by construction. That is safe only if they have left no trace.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ..core import subclasses
from .run import Run

#: Tests turn it off, to compare it with runs.
enabled = True
#: The loop draws NumPy's numbers anew. If the discarded draws had decided that it is taken, the
#: result would be biased. With this many samples, chance hardly decides whether most disagree.
_FEWEST_SAMPLES = 16


def leaves_no_trace(run: Run) -> bool:
    """Whether a finished run may be discarded, and its samples be called as in eager code."""
    return not (run.has_draws or run.effects or run.uses_control_flow)


def suits(first: Run, leaves: Sequence[Any], in_dims: Sequence[int | None]) -> bool:
    mapped = (x for x, dim in zip(leaves, in_dims, strict=True) if dim is not None)
    are_ordinary = all(type(x) in subclasses.ORDINARY for x in mapped)
    return enabled and are_ordinary and first.size >= _FEWEST_SAMPLES and first.randomness != "same"


def samples(leaves: Sequence[Any], in_dims: Sequence[int | None], size: int) -> Iterator[Any]:
    """Yields the leaves of each sample's arguments."""
    pairs = zip(leaves, in_dims, strict=True)
    return zip(*([x] * size if dim is None else x.unbind(dim) for x, dim in pairs), strict=True)
