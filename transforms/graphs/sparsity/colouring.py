"""Groups a pattern's columns or rows, so that one product with the Jacobian serves each group."""

from collections.abc import Iterator
from typing import NamedTuple

import networkx
import torch
from torch import Tensor

from .patterns import Pattern

#: Further orders are tried while the colouring has visited fewer pairs of columns than this.
_PATIENCE = 5_000_000
#: A nearly dense pattern with more pairs than this gets a colour for each column, with no search.
_MANY_PAIRS = 50_000_000


class Colouring(NamedTuple):
    """Each is None if that mode is not used. A column or row that needs no product has -1."""

    columns: Tensor | None
    rows: Tensor | None
    #: For each entry, whether it is read from a vjp. The others are read from a jvp.
    is_by_row: Tensor


def count(colours: Tensor | None) -> int:
    """Returns the number of products. A mode that is used takes at least one."""
    if colours is None:
        return 0
    return max(int(colours.max()) + 1, 1) if len(colours) else 1


def _lists(keys: Tensor, values: Tensor, size: int) -> list[list[int]]:
    """Returns, for each key, the values that have it."""
    ordered = values[keys.argsort(stable=True)].tolist()
    ends = torch.bincount(keys, minlength=size).cumsum(0).tolist()
    return [ordered[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class _Conflicts(networkx.Graph):  # type: ignore[misc]
    """The graph in which two columns are adjacent if they share a row.

    It works out a column's neighbours when asked, since all edges together can be far more than
    the pattern's entries.
    """

    def __init__(self, pattern: Pattern) -> None:
        super().__init__()
        self._columns_of = _lists(pattern.rows, pattern.columns, pattern.shape[0])
        self._rows_of = _lists(pattern.columns, pattern.rows, pattern.shape[1])
        self.add_nodes_from(column for column, rows in enumerate(self._rows_of) if rows)

    def __getitem__(self, column: int) -> set[int]:
        return set[int]().union(*map(self._columns_of.__getitem__, self._rows_of[column]))


def _row_sizes(pattern: Pattern) -> Tensor:
    return torch.bincount(pattern.rows, minlength=max(pattern.shape[0], 1))


def _colour_columns(pattern: Pattern) -> Tensor:
    """Colours greedily in a few orders, and keeps the best."""
    sizes, used = _row_sizes(pattern), pattern.columns.unique()
    least, pairs = int(sizes.max()), int(sizes.square().sum())
    best = torch.full([pattern.shape[1]], -1)
    best[used] = torch.arange(len(used))
    if least == len(used) or (2 * least > len(used) and pairs > _MANY_PAIRS):
        return best

    def orders() -> Iterator[Tensor]:
        yield used
        degrees = torch.zeros_like(best).index_add_(0, pattern.columns, sizes[pattern.rows])
        yield used[degrees[used].argsort(descending=True, stable=True)]
        # Taking the columns colour by colour never needs more colours, and often fewer (Culberson).
        generator = torch.Generator().manual_seed(0)
        for _ in range(min(_PATIENCE // (pairs + 20 * len(used)), 12)):
            ranks = torch.randperm(count(best), generator=generator)
            yield used[ranks[best[used]].argsort(stable=True)]

    graph = _Conflicts(pattern)
    for order in orders():
        found = networkx.greedy_color(graph, lambda *_, order=order: order.tolist())
        if max(found.values()) < count(best):
            best[list(found)] = torch.tensor([*found.values()])
        if count(best) == least:
            break
    return best


def _part(pattern: Pattern, chosen: Tensor) -> Pattern:
    return Pattern(pattern.rows[chosen], pattern.columns[chosen], pattern.shape)


def _longest_rows(pattern: Pattern) -> tuple[int, Tensor]:
    """Chooses rows to compute by vjps, so that the other rows' columns need few colours.

    Returns an estimate of the products that both need, and which entries are in those rows.
    """
    sizes = _row_sizes(pattern)
    ordered = sizes.sort(descending=True).values
    # Long rows that share no column need only one vjp, but this estimate cannot know that.
    estimate, taken = (ordered + torch.arange(len(ordered))).min(0)
    return int(estimate), (sizes > ordered[taken])[pattern.rows]


def _cost(forward: int, reverse: int) -> int:
    """A second mode takes a second pass over the function, so it must halve the products."""
    return 2 * (forward + reverse) if forward and reverse else forward + reverse


def choose(pattern: Pattern, has_forward_mode: bool) -> Colouring:
    """Returns the cheapest colouring that it finds. Forward mode wins a tie."""
    nowhere = torch.zeros(len(pattern.rows), dtype=torch.bool)
    # A row needs a jvp for each of its entries, and a column a vjp.
    sides = pattern, pattern.transposed()
    by_columns, by_rows = (max(int(_row_sizes(side).max()), 1) for side in sides)

    def coloured(is_by_row: Tensor, forward: bool, reverse: bool) -> Colouring:
        # Each mode is coloured without the other's entries. Say the vjps take whole rows: the jvps
        # mix entries in those rows, but are not read there, and no other row is in a vjp.
        columns = _colour_columns(_part(pattern, ~is_by_row)) if forward else None
        rows = _colour_columns(_part(pattern, is_by_row).transposed()) if reverse else None
        return Colouring(columns, rows, is_by_row)

    candidates = [(by_rows, ~nowhere, False, True)]
    if has_forward_mode:
        candidates.append((by_columns, nowhere, True, False))
    if has_forward_mode and len(pattern.rows):
        estimate, is_by_row = _longest_rows(pattern)
        candidates.append((2 * estimate, is_by_row, True, True))
        estimate, is_by_column = _longest_rows(sides[1])
        is_by_row = nowhere.index_put([pattern.columns.argsort(stable=True)], ~is_by_column)
        candidates.append((2 * estimate, is_by_row, True, True))

    found: list[tuple[tuple[int, bool], Colouring]] = []
    for least, is_by_row, forward, reverse in sorted(candidates, key=lambda c: (c[0], c[3])):
        if all((least, reverse) < rank for rank, _ in found):
            new = coloured(is_by_row, forward, reverse)
            found.append(((_cost(count(new.columns), count(new.rows)), reverse), new))
    return min(found, key=lambda pair: pair[0])[1]
