"""An operator that fails for some samples only. They are parted from the others like any that
disagree, so that the function's `except` clause sees just them."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import internals, levels, modes, tracing
from ..core.logs import users_line
from .out_arguments import by_schema
from .run import Parting, Run

#: The answer that is written down where the members fail.
_FAILED = [True]


def _error_of(
    run: Run, op: internals.OpOverload, values: Sequence[object], places: Sequence[int]
) -> Exception | None:
    """Tries the call on copies of some samples, in a vmap of their own."""

    def copy(tensor: Tensor) -> tuple[Tensor, int | None]:
        batch, dim = internals.unwrap_batched(tensor, run.level)
        if dim is None:
            return (batch.clone() if internals.schema(op).is_mutable else batch), None
        index = torch.tensor(places, dtype=torch.long, device=batch.device)
        return batch.index_select(dim, index), dim

    leaves, spec = internals.tree_flatten(list(values))
    try:
        with levels.outside(1), modes.without_derivatives():
            copies = {i: copy(x) for i, x in enumerate(leaves) if isinstance(x, Tensor)}
            with internals.vmap_level(len(places), run.randomness):
                for i, (x, dim) in copies.items():
                    leaves[i] = x if dim is None else internals.add_batch_dim(x, dim, run.level)
                args, kwargs = by_schema(op, internals.tree_unflatten(leaves, spec))
                op(*args, **kwargs)
    except Exception as error:
        return error
    return None


def _gist(error: Exception | None) -> tuple[type, str]:
    """Returns what is left of an error without the numbers, among which is the batch size."""
    return type(error), re.sub(r"\d+", "", str(error).partition("\n")[0])


def _errors(run: Run, op: internals.OpOverload, values: Sequence[object]) -> dict[int, Exception]:
    """Returns the errors by place, or none if the samples' values are not to blame."""
    places = list(run.places())
    first = _error_of(run, op, values, places[:1])
    if first and _gist(first) == _gist(_error_of(run, op, values, [])):
        return {}
    found, suspects = {places[0]: first} if first else {}, [places[1:]]
    # Failures are usually few, so halving finds them in fewer calls than trying each sample.
    while suspects:
        part = suspects.pop()
        if error := _error_of(run, op, values, part):
            if len(part) == 1:
                found[part[0]] = error
            else:
                suspects += part[len(part) // 2 :], part[: len(part) // 2]
    return found


def _part(run: Run, causes: dict[int, type], prefers_failure: bool) -> int:
    """Parts the members by the cause of their failure. Returns the place of one that stays."""
    line, groups = users_line(), run.grouped(causes.get)
    staying = max(groups, key=lambda places: (prefers_failure and places[0] in causes, len(places)))
    fails = not causes or staying[0] in causes
    question = run.question(f"failure at {line}", counts=fails) if run.is_checked() else None
    failed, passed = Parting("error", line, question, [*_FAILED]), Parting("error", line)
    run.part_with([(g, failed if g[0] in causes else passed) for g in groups if g is not staying])
    if question and fails:
        run.answer(question, [*_FAILED])
    return staying[0]


def after_error(run: Run, op: internals.OpOverload, values: Sequence[object]) -> bool:
    """Returns whether the call should be made again. Otherwise its error stands."""
    if not run.size or tracing.is_traced():
        return False
    errors = _errors(run, op, values) if len(run.places()) > 1 else {}
    causes: dict[int, type] = {place: type(error) for place, error in errors.items()}
    # A call that has written a part of its result cannot be made again.
    place = _part(run, causes, prefers_failure=internals.schema(op).is_mutable)
    if place in errors and len(set(causes.values())) > 1:
        raise errors[place]
    return bool(errors) and place not in errors


def after_check(run: Run, condition: Tensor) -> bool:
    """The same for a check, as of a distribution's arguments, that does not hold for all."""
    holds = condition.all()
    with levels.outside(1):
        flags = internals.unwrap_batched(holds, run.level)[0].tolist()
    causes: dict[int, type] = {place: bool for place in run.places() if not flags[place]}
    return _part(run, causes, prefers_failure=False) not in causes and bool(causes)
