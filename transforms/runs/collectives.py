"""Counts the collectives of torch.distributed, which a vmap that splits must not call."""

import contextlib
from collections.abc import Iterator

from ..core import internals

_uncounted = 0


def count() -> int:
    return internals.count_collectives() - _uncounted


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For collectives that each rank calls once, however many runs its vmap takes."""
    global _uncounted
    before = internals.count_collectives()
    try:
        yield
    finally:
        _uncounted += internals.count_collectives() - before
