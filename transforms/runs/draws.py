"""Gives a later run the numbers that its samples drew before. See NOTE [ Draws of a run ]."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import errors, internals, levels, modes, wrappers
from ..core.logs import users_line
from .out_arguments import by_schema
from .run import Run, running

#: In the place of a batch dim: the samples share the numbers, or a generator's state is kept.
_SHARED, _STATE = -1, -2


class _Draw(NamedTuple):
    #: How many draws of its run came before it.
    position: int
    #: As the levels outside the vmap see it.
    value: Tensor
    batch_dim: int


class Draws:
    """The draws of one run."""

    def __init__(self) -> None:
        self.by_key: dict[int, _Draw] = {}
        #: The keys that this run has taken over from an earlier one.
        self.inherited: set[int] = set()


class SameDraws:
    """With randomness="same": the draws of all runs of a call. The first run holds them."""

    def __init__(self) -> None:
        self.by_key: dict[int, _Draw] = {}
        self.is_complete = True


def inherits_any(run: Run) -> bool:
    """Whether the run may get an earlier run's numbers."""
    return bool(run.group or (SameDraws in run.parts and run.part(SameDraws).by_key))


def at_first_draw(run: Run) -> list[bool]:
    run.has_draws = True
    return [inherits_any(run)]


def may_be_needed(run: Run) -> bool:
    """Whether another run may ask for the draws of this one, which has ended."""
    return run.has_draws and (bool(run.waiting) or (run.randomness == "same" and run.is_eventful))


def collect(
    run: Run, keys: list[int], values: list[Tensor], batch_dims: list[int], is_complete: bool
) -> None:
    """Takes over what C++ has kept."""
    found = map(_Draw, range(len(keys)), values, batch_dims)
    run.part(Draws).by_key = own = dict(zip(keys, found, strict=True))
    if run.randomness == "same":
        shared = run.call().part(SameDraws)
        shared.is_complete &= is_complete
        for key, draw in own.items():
            shared.by_key.setdefault(key, draw)


def _before_parting(run: Run, key: int) -> _Draw | None:
    if not (group := run.group) or not (draw := group.parent.part(Draws).by_key.get(key)):
        return None
    return draw if draw.position < group.mark.draws else None


def check_all_inherited(run: Run) -> None:
    """If a later run has skipped one of several alike draws, the others have got wrong numbers."""
    inherited = run.part(Draws).inherited
    # Alike draws have consecutive keys.
    if any(key + 1 not in inherited and _before_parting(run, key + 1) for key in inherited):
        run.stray(users_line())


def refuse_if_groups_differ(run: Run) -> None:
    """Called for a draw that no earlier run has kept, which it may have made all the same."""
    if run.randomness == "same" and run.group and not run.call().part(SameDraws).is_complete:
        raise errors.refusal(
            "vmap: the samples run apart, but randomness='same' cannot give each group the same "
            "numbers, since they are too many, or a fused kernel draws them. Draw before "
            "vmap, and pass the numbers in."
        )


@contextlib.contextmanager
def repeating() -> Iterator[None]:
    """For draws that repeat others from a saved state. Runs neither keep nor replace them."""
    was_repeating, _ = internals.call_run_operator("set_repeating_draws", True)
    try:
        yield
    finally:
        if internals.call_run_operator("set_repeating_draws", was_repeating)[1]:
            for run in running():
                run.must_repeat = True


def may_repeat() -> bool:
    """Whether a saved state gives the numbers that a draw has now. In a later run it does not."""
    return not any(run.randomness != "error" and inherits_any(run) for run in running())


def _from_state(state: Tensor, op: internals.OpOverload, values: Sequence[Any]) -> Tensor:
    """Draws with this group's own parameters from the stream that the other groups have used."""
    args, kwargs = by_schema(op, values)
    with levels.outside():
        generator = torch.Generator(next(x for x in args if isinstance(x, Tensor)).device)
        generator.set_state(wrappers.plain(state))
    names = [parameter.name for parameter in internals.schema(op).arguments]
    if names.index("generator") < len(args):
        args[names.index("generator")] = generator
    else:
        kwargs["generator"] = generator
    with repeating():
        drawn: Tensor = op(*args, **kwargs)
    return drawn


def _numbers(run: Run, draw: _Draw) -> Tensor:
    """Returns this run's part of an earlier draw."""
    with levels.outside(1):
        value = draw.value.detach()
        if draw.batch_dim == _SHARED:
            return value
        if run.randomness == "same" or not run.group:
            return value.select(draw.batch_dim, 0)
        places = torch.tensor(run.group.batch(), device=value.device)
        own = value.index_select(draw.batch_dim, places)
    return internals.add_batch_dim(own, draw.batch_dim, run.level)


def replace(
    run: Run, key: int, drawn: Tensor, op: internals.OpOverload, values: Sequence[Any]
) -> list[Tensor]:
    """Puts earlier numbers in the place of `drawn`. Returns new results, or none if it writes."""
    is_same = run.randomness == "same"
    draw = run.call().part(SameDraws).by_key.get(key) if is_same else _before_parting(run, key)
    if not draw:
        refuse_if_groups_differ(run)
        return []
    run.part(Draws).inherited.add(key)
    if draw.batch_dim == _STATE:
        return [_from_state(draw.value, op, values)]
    numbers = _numbers(run, draw)
    # These have derivatives that depend on the numbers.
    if op.name() == "aten::native_dropout":
        x, rate, is_training = values
        scale = 1 if is_training is False else 0 if rate == 1 else 1 / (1 - rate)
        return [x * numbers * scale, numbers.clone()]
    if op.name() == "aten::_standard_gamma":
        fixed = values[0].detach()
        return [numbers + (values[0] - fixed) * internals.standard_gamma_grad(fixed, numbers)]
    if op.name().startswith("aten::rrelu"):
        fixed = values[0].detach()
        slopes = (numbers / fixed).where(fixed != 0, sum(values[-4:-2]) / 2)
        if op.name() == "aten::rrelu_with_noise":
            values[1].copy_(slopes)
        return [values[0] * slopes]
    with modes.without_derivatives():
        drawn.copy_(numbers)
    return []
