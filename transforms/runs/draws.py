"""Gives a sample the random numbers that it had before its vmap was split.

New ones would bias a branch that depends on them. So each draw is recorded, and a group repeats it
with its samples in their old places in the old batch. Draws are found by the generator's state and
not by counting, since checkpoint and inner vmaps set that state back. Past the end of the record, a
group jumps to numbers that no other has had.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, modes
from ..core.generators import Source, States, canonical, get_state, set_states
from ..core.levels import VMAP, Level
from .out_arguments import by_schema


def _key(state: Tensor) -> bytes:
    with levels.outside():
        return bytes(state.tolist())


def _copy(tensor: Tensor, is_written: bool) -> Tensor:
    """The order in which a kernel fills a tensor depends on its strides."""
    if is_written:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    return tensor.clone()


class _Draw(NamedTuple):
    #: The place of each sample in the batch.
    places: dict[int, int]
    #: By position, the tensor arguments that were mapped.
    batches: dict[int, Tensor]


class Draws:
    """Those of one run, with those that it inherits."""

    def __init__(self) -> None:
        self.starts: States = {}
        #: After the last new draw of these samples, and of any group of the call.
        self.ends: States = {}
        self.furthest: States = {}
        self.records: dict[Any, _Draw] = {}
        self.jumps: dict[bytes, Tensor] = {}
        #: The states that the record explains.
        self.known: set[bytes] = set()
        self.is_whole, self.is_drawing = True, False
        #: The samples whose numbers the run's are to get, and the run's own. None is all.
        self.rows: Sequence[int] | None = None
        self.own_rows: Sequence[int] | None = None

    def note_start(self, source: Source) -> None:
        if (source := canonical(source)) not in self.starts:
            self.starts[source] = get_state(source)

    def has_drawn(self) -> bool:
        return any(_key(get_state(source)) != _key(state) for source, state in self.starts.items())

    def check_whole(self) -> None:
        known = self.known | set(map(_key, self.starts.values()))
        if not self.is_whole or any(_key(get_state(source)) not in known for source in self.starts):
            raise RuntimeError(
                "vmap: the samples disagree on a value after random draws that cannot be repeated, "
                "such as those of a fused attention kernel, or from a new seed. Draw before vmap, "
                "and pass the numbers in."
            )

    def for_group(self, rows: Sequence[int], own_rows: Sequence[int]) -> "Draws":
        """Also sets the generators for that group's run."""
        group = Draws()
        group.starts, group.ends, group.records = {**self.starts}, {**self.ends}, {**self.records}
        group.jumps = self.jumps | {_key(end): self.furthest[s] for s, end in self.ends.items()}
        group.known = self.known | set(map(_key, group.jumps.values()))
        group.furthest, group.rows, group.own_rows = self.furthest, rows, own_rows
        set_states(self.furthest | self.starts)
        return group

    def draw(self, source: Source, op: Any, values: Sequence[Any]) -> list[Any]:
        """Makes the call, under a vmap whose samples draw differently."""
        level, source = levels.stack()[-1], canonical(source)
        if self.is_drawing or level.randomness != "different":
            return []
        state = _key(before := get_state(source))
        self.is_whole &= state in self.known or state == _key(self.starts[source])
        if state in self.jumps:
            set_states({source: self.jumps[state]})
            state = _key(self.jumps[state])
        key = state, op, tuple(v.shape for v in values if isinstance(v, Tensor))
        self.is_drawing = True
        try:
            if key in self.records:
                return self._repeat(self.records[key], op, values, level)
            record = self._record(op, values, level)
            results = _call(op, values)
        finally:
            self.is_drawing = False
        if (reached := _key(after := get_state(source))) != state:
            self.records[key] = record
            self.ends[source] = self.furthest[source] = after
            self.known.add(reached)
            # A fused kernel also returns a seed, from which its backward draws again.
            self.is_whole &= len(results) <= 2
        else:
            # An operator that may draw has not, so the jump is still to come.
            set_states({source: before})
        return results

    def _record(self, op: Any, values: Sequence[Any], level: Level) -> _Draw:
        places = {row: i for i, row in enumerate(self.own_rows or range(level.size))}
        with levels.outside(1), modes.without_derivatives():
            batches = _batches(values, level)
            return _Draw(places, {i: _copy(t, i in _written(op)) for i, t in batches.items()})

    def _repeat(self, record: _Draw, op: Any, values: Sequence[Any], level: Level) -> list[Any]:
        size, written = len(record.places), _written(op)

        def in_old_batch(*tensors: Tensor) -> list[Any]:
            given = dict(zip(whole, tensors, strict=True))
            return _call(op, [given.get(i, value) for i, value in enumerate(values)])

        with levels.outside(1):
            places = torch.tensor([record.places[row] for row in self.rows or range(size)])
            batches, whole = _batches(values, level), {}
            for i, part in batches.items():
                old = record.batches.get(i, part[:1].detach().expand(size, *part.shape[1:]))
                whole[i] = _copy(old, i in written and i in record.batches)
                whole[i].index_copy_(0, places.to(part.device), part)
            old_level = Level(level.number, VMAP, size, "different")
            found: Any = batch_dims.map_again(
                in_old_batch, list(whole.values()), [True] * len(whole), old_level
            )
            for i in written & batches.keys():
                batches[i].copy_(whole[i].index_select(0, places.to(whole[i].device)))
            if internals.schema(op).returns[0].alias_info:
                return [values[0]]
            own = (y.index_select(0, places.to(y.device)) for y in found)
            return [batch_dims.wrap(y, [-level.number]) for y in own]


def _written(op: Any) -> set[int]:
    return {
        i
        for i, a in enumerate(internals.schema(op).arguments)
        if a.alias_info and a.alias_info.is_write
    }


def _batches(values: Sequence[Any], level: Level) -> dict[int, Tensor]:
    inner, mapped = batch_dims.take_apart(
        [v if isinstance(v, Tensor) else None for v in values], level
    )
    return {i: t for i, t in enumerate(inner) if mapped[i]}


def _call(op: Any, values: Sequence[Any]) -> list[Any]:
    args, kwargs = by_schema(op, values)
    result = op(*args, **kwargs)
    return list(result) if isinstance(result, tuple) else [result]
