"""What a job is, and the table in which it stands."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from torch.utils._pytree import tree_leaves

from ..cases import Case
from ..contestants import Array, Contestant, Entry


class Job(NamedTuple):
    #: The name of its row.
    title: str
    #: Takes the contestant and the value of --scale. It is called with torch's generator seeded.
    enter: Callable[[Contestant, float], Entry | None]
    #: The table's contestants that do not take part.
    without: tuple[str, ...] = ()
    #: These three are those of `measure.Trial`.
    tolerance: float = 2e-3
    by_sample: bool = False
    wide_pool: bool = False


class Column(NamedTuple):
    title: str
    #: The cell shows the fastest of these.
    contestants: tuple[str, ...]


class Table(NamedTuple):
    title: str
    rivals: tuple[Column, ...]
    jobs: dict[str, Job]
    shows_memory: bool = False
    #: Stands under the table.
    note: str = ""


def scaled(size: int, scale: float) -> int:
    return max(2, round(size * scale))


def by_position(result: object) -> dict[str, Array]:
    """Names the arrays of a result that is one array, or nested lists of them."""
    return {str(i): array for i, array in enumerate(tree_leaves(result))}


def of_case(title: str, case: Case, without: tuple[str, ...] = (), wide_pool: bool = False) -> Job:
    """Returns the job that runs a workload in the form of cases.py. --scale sets its samples."""

    def enter(contestant: Contestant, scale: float) -> Entry | None:
        return contestant.enter(dataclasses.replace(case, samples=scaled(case.samples, scale)))

    return Job(title, enter, without, case.tolerance, case.vmapped, wide_pool)
