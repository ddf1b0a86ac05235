"""Follows a tape, to find the entries of a Jacobian that can be nonzero."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import internals
from . import rules
from .sets import ALL, NONE, Sets
from .tapes import Known, Place, Step, Tape


@dataclass(eq=False)
class Pattern:
    """The entries of a matrix that can be nonzero, sorted by row and then by column."""

    rows: Tensor
    columns: Tensor
    shape: tuple[int, int]

    def transposed(self) -> Pattern:
        order = self.columns.argsort(stable=True)
        return Pattern(self.columns[order], self.rows[order], (self.shape[1], self.shape[0]))

    def _flat(self) -> Tensor:
        return self.rows * self.shape[1] + self.columns

    def equals(self, other: Pattern) -> bool:
        return self.shape == other.shape and torch.equal(self._flat(), other._flat())


def _places(value: object) -> list[Place]:
    if isinstance(value, list):
        return [place for x in value for place in _places(x)]
    return [value] if isinstance(value, Place) else []


def _unit(place: Place) -> int:
    """Returns the bytes of a real number of that type, or 0 if the tensor's memory is hidden."""
    return 0 if place.strides is None else place.dtype.itemsize // (1 + place.dtype.is_complex)


class _Storages:
    """Keeps a set for each real number of each storage, so views and writes need no rules."""

    def __init__(self, sets: Sets) -> None:
        self.sets = sets
        #: By a storage's number: its sets, and the unit in which they are counted.
        self.contents: dict[int, tuple[Tensor, int]] = {}

    def _view(self, place: Place) -> Tensor:
        """Returns the sets of a tensor, with a last dim for the parts of each number."""
        parts = 1 + place.dtype.is_complex
        strides = [parts * stride for stride in place.strides or ()]
        reach = sum(max(n - 1, 0) * s for n, s in zip(place.shape, strides, strict=True))
        flat, unit = self.contents[place.storage]
        if (missing := parts * (place.offset + 1) + reach - len(flat)) > 0:
            flat = torch.constant_pad_nd(flat, (0, missing), NONE)
            self.contents[place.storage] = flat, unit
        return flat.as_strided([*place.shape, parts], [*strides, 1], parts * place.offset)

    def read(self, place: Place) -> Tensor:
        if place.storage not in self.contents:
            return torch.tensor(NONE).expand(place.shape)
        flat, unit = self.contents[place.storage]
        if not unit or unit != _unit(place):
            return self.sets.whole(flat).expand(place.shape)
        parts = self._view(place)
        return (self.sets.along(parts, [-1]) if place.dtype.is_complex else parts)[..., 0]

    def write(self, place: Place, sets: Tensor) -> None:
        empty = torch.zeros(0, dtype=torch.int64)
        flat, unit = self.contents.setdefault(place.storage, (empty, _unit(place)))
        strides = zip(place.shape, place.strides or (), strict=False)
        if unit and unit == _unit(place) and all(n < 2 or stride for n, stride in strides):
            self._view(place).copy_(sets[..., None].clone())
        else:
            whole = self.sets.union([self.sets.whole(flat), self.sets.whole(sets)])
            self.contents[place.storage] = whole.view(1), 0

    def argument(self, value: object) -> object:
        if isinstance(value, list):
            return [self.argument(x) for x in value]
        return self.read(value) if isinstance(value, Place) else value


def _values(known: object) -> object:
    if isinstance(known, list):
        return [_values(x) for x in known]
    return known.values if isinstance(known, Known) else None


def _follow(step: Step, storages: _Storages) -> tuple[list[Tensor], bool]:
    """Returns the sets of a step's results, and whether a rule has given them."""
    args: dict[str, Any] = {
        a.name: storages.argument(step.args.get(a.name, a.default_value))
        for a in internals.schema(step.op).arguments
    }
    known = {name: _values(x) for name, x in step.known.items()}
    operands = _places([*step.args.values()])
    call = rules.Call(step.op, storages.sets, args, known, [x.shape for x in step.results])
    call.has_masks = any(x.dtype in rules.MASK_TYPES for x in _places(step.args.get("indices")))

    rule = rules.rule_for(step.op)
    if not rules.is_product(step.op):
        # The rules take neither an index that depends on the cotangents, nor a sparse operand.
        indices = _places([step.args.get(name) for name in step.known])
        if any(x.strides is None for x in operands):
            rule = None
        elif any(x.storage in storages.contents for x in indices):
            rule = rules.pointwise if rules.name_of(step.op) in rules.SELECTIONS else None
    if not any(x.shape.numel() for x in step.results):
        return [torch.tensor(NONE)] * len(step.results), True
    found = rule(call) if rule else None
    sets = rules.dense(call) if found is None else found
    return [sets] * len(step.results) if isinstance(sets, Tensor) else [*sets], found is not None


def _needed_steps(steps: list[Step], result: Place) -> list[tuple[Step, set[int]]]:
    """Returns the steps that lead to the result, each with the storages that no later one reads."""
    needed, found = {result.storage}, []
    for step in reversed(steps):
        if any(x.storage in needed for x in step.results):
            used = {x.storage for x in _places([*step.args.values(), *step.results])}
            found.append((step, used - needed))
            needed |= used
    return found[::-1]


class Finding(NamedTuple):
    pattern: Pattern
    #: Whether the transpose of the backward pass is known to be the jvp.
    can_transpose: bool
    #: Whether each operator had a rule. Those operators all have a derivative.
    has_only_rules: bool
    #: Where the pattern was filled in, if that was asked for.
    notes: list[str]


def _can_transpose(step: Step) -> bool:
    """Rules out a call that autograd might skip without an error, such as a custom operator."""
    are_dense = all(x.strides is not None for x in step.results)
    # The derivative of an embedding's backward forgets this option.
    if step.args.get("scale_grad_by_freq"):
        return False
    # These have no derivative in older releases, and Dynamo could not go back to reverse mode.
    if "grid_sampler" in (name := rules.name_of(step.op)) or name == "_cdist_backward":
        return False
    return are_dense and bool(name) and rules.may_be_linear(step.op) and not step.is_unrecorded


def find(tape: Tape, wants_notes: bool = False) -> Finding:
    """Returns the pattern of the Jacobian whose backward pass is on the tape."""
    assert tape.gradient is not None
    sizes = [x.shape.numel() for x in tape.cotangents]
    sets = Sets(sum(sizes))
    storages = _Storages(sets)
    for place, singles in zip(tape.cotangents, sets.singles().split(sizes), strict=True):
        storages.write(place, singles.view(place.shape))

    steps = [] if tape.loss else _needed_steps(tape.steps, tape.gradient)
    notes = [f"became dense through {tape.loss}"] if tape.loss else []
    is_dense, has_only_rules = False, True
    for step, finished in steps:
        if not any(x.storage in storages.contents for x in _places([*step.args.values()])):
            continue
        results, has_rule = _follow(step, storages)
        has_only_rules &= has_rule
        for place, result in zip(step.results, results, strict=True):
            storages.write(place, result)
        for storage in finished:
            storages.contents.pop(storage, None)
        if wants_notes and not is_dense:
            widest = max(int(sets.sizes(x).max()) if x.numel() else 0 for x in results)
            is_dense = widest > max(sets.inputs // 2, 1)
            if is_dense or not has_rule:
                why = "" if has_rule else ", which has no rule,"
                notes.append(
                    f"{'became dense' if is_dense else 'was filled in'} at {step.line}: in the "
                    f"backward pass {step.op}{why} joins {widest} of its {sets.inputs} rows"
                )

    columns = storages.read(tape.gradient)
    for dim in tape.batch_dims:
        columns = sets.along(columns, [dim]).squeeze(dim)
    if tape.loss:
        columns = torch.full_like(columns, ALL)
    pattern = Pattern(*sets.members(columns), (len(columns), sets.inputs)).transposed()
    # A single dense column costs little.
    if 2 * len(pattern.rows) < pattern.shape[0] * pattern.shape[1]:
        notes = [note.replace("became dense", "got a dense column") for note in notes]
    is_hidden = bool(tape.loss) or tape.has_detached
    can_transpose = not is_hidden and all(_can_transpose(step) for step, _ in steps)
    return Finding(pattern, can_transpose, has_only_rules, notes)
