"""Makes a plan from a pattern, and tells the user what it will cost."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import internals, levels, logs, modes
from .matrices import Block
from .patterns import Finding, Pattern
from .plans import Plan

log = logs.about("sparsity")


class Sizes(NamedTuple):
    """The numbers of elements of the results and of the arguments."""

    results: tuple[int, ...]
    arguments: tuple[int, ...]
    device: torch.device

    @staticmethod
    def of(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> "Sizes":
        rows, columns = (tuple(int(x.numel()) for x in side) for side in (results, arguments))
        return Sizes(rows, columns, arguments[0].device)


@dataclass(eq=False)
class Planned:
    """A plan, and the sizes for which it was made."""

    plan: Plan
    sizes: Sizes

    def report(self, finding: Finding) -> None:
        counts = {"forward": self.plan.forward, "reverse": self.plan.reverse}
        log.info(
            "The %d by %d Jacobian at %s has %d entries, and takes %s.",
            *finding.pattern.shape,
            logs.users_line(),
            len(finding.pattern.rows),
            " and ".join(
                f"{n} {'colour' if n == 1 else 'colours'} in {mode} mode"
                for mode, n in counts.items()
                if n
            ),
        )
        for note in finding.notes:
            log.info("The Jacobian %s.", note)


@contextmanager
def aside() -> Iterator[None]:
    """Hides work on patterns from the transforms, modes and tracers that are running."""
    with (
        levels.outside(),
        internals.disable_dispatch_modes(),
        internals.DisableTorchFunction(),
        internals.disable_autocast(),
        torch.inference_mode(False),
        modes.without_derivatives(),
    ):
        yield


def role_of(tensor: Tensor) -> str:
    """Returns "colours" or "places" for that tensor of a plan, which never changes, or else ""."""
    return str(vars(tensor).get("role_in_a_plan", ""))


def _as(role: str, tensor: Tensor) -> Tensor:
    vars(tensor)["role_in_a_plan"] = role
    return tensor


def _block(
    starts: Tensor, columns: Tensor, places: Tensor, width: int, device: torch.device
) -> Block:
    if len(lengths := starts.diff().unique()) == 1 and lengths[0] > 0:
        places = places.view(-1, int(lengths[0]))
    return Block(starts.to(device), columns.to(device), _as("places", places.to(device)), width)


def _spans(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(sizes, initial=0))


def make_plan(pattern: Pattern, sizes: Sizes, has_forward_mode: bool) -> Planned:
    # networkx takes a while to import.
    from . import colouring

    chosen = colouring.choose(pattern, has_forward_mode)
    plan = Plan(colouring.count(chosen.columns), colouring.count(chosen.rows))
    rows, columns, (height, width) = pattern.rows, pattern.columns, pattern.shape
    places = torch.zeros_like(rows)
    if chosen.columns is not None:
        plan.column_colours = _as("colours", chosen.columns.to(sizes.device, torch.int32))
        places = chosen.columns[columns] * height + rows
    if chosen.rows is not None:
        plan.row_colours = _as("colours", chosen.rows.to(sizes.device, torch.int32))
        by_row = plan.forward * height + chosen.rows[rows] * width + columns
        places = by_row.where(chosen.is_by_row, places)

    for top, bottom in _spans(sizes.results):
        band = slice(*torch.searchsorted(rows, torch.tensor([top, bottom])).tolist())
        for left, right in _spans(sizes.arguments):
            is_inside = (columns[band] >= left) & (columns[band] < right)
            starts = torch.searchsorted(rows[band][is_inside], torch.arange(top, bottom + 1))
            parts = starts, columns[band][is_inside] - left, places[band][is_inside]
            plan.blocks.append(_block(*parts, right - left, sizes.device))
    return Planned(plan, sizes)
