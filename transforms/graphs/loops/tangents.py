"""The jvp of a loop, as a loop that carries tangents too; see NOTE [ Rolled loops ]."""

import contextlib
import dataclasses
import functools

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...core import internals, levels, modes, wrappers
from .. import compiler_internals
from . import slopes
from .loop import (
    Loop,
    Parts,
    Runner,
    Step,
    Values,
    fixed_point,
    leaving,
    trial,
)


def is_present(derivative: Tensor | None) -> bool:
    """Whether a tangent or a cotangent is there, and is not autograd's symbolic zero."""
    return derivative is not None and not internals.is_zerotensor(wrappers.plain(derivative))


def or_zeros(derivatives: Values, values: Values, flags: Parts[bool]) -> Values:
    """Returns the flagged derivatives, with zeros for those that are missing."""
    return derivatives.where(flags).map(
        lambda d, x: d if is_present(d) else torch.zeros_like(x), values.where(flags)
    )


def dual_level() -> contextlib.AbstractContextManager[object]:
    """Enters forward mode's one dual level, unless it is in use."""
    return contextlib.nullcontext() if internals.has_dual_level() else forward_ad.dual_level()


def _unpack(values: Values, level: int) -> tuple[Values, Values]:
    """Takes a jvp's wrappers off. Returns the primals, and their tangents or None."""

    def unpack(x: object) -> tuple[object, Tensor | None]:
        if not isinstance(x, Tensor) or max(internals.maybe_get_level(x), 0) != level:
            return x, None
        primal, tangent = internals.unpack_dual(x)
        if not level:
            return primal, tangent
        primal = internals.unwrap_for_grad(primal, level)
        return primal, None if tangent is None else internals.unwrap_for_grad(tangent, level)

    pairs = values.map(unpack)
    return pairs.map(lambda pair: pair[0]), pairs.map(lambda pair: pair[1])


def has_plain_tangents(operands: Values) -> bool:
    """Whether forward_ad has given a tangent to a tensor outside all levels."""
    return modes.in_forward_mode() and any(_unpack(operands, 0)[1].map(is_present))


def _pack(primals: Values, tangents: Values, level: int) -> Values:
    def pack(x: object, tangent: Tensor | None) -> object:
        if not isinstance(x, Tensor):
            return x
        x = internals.wrap_for_grad(x, level) if level else x
        return x if tangent is None else internals.make_dual(x, tangent)

    return primals.map(pack, tangents)


@levels.with_exits
def _push_forward(step: Step, primals: Values, tangents: Values) -> tuple[Values, Values]:
    """Calls a step under a new jvp. Returns its results, and their tangents or None."""
    with compiler_internals.jvp_level() as level, internals.fwd_grad_mode(True), dual_level():
        return _unpack(step(_pack(primals, tangents, level)), level)


def under_jvp(
    loop: Loop, operands: Values, level: int, run: Runner, steps_apart: int | None = None
) -> Values:
    """Runs a loop whose innermost level is a jvp, or is plain forward_ad if `level` is 0."""
    primals, tangents = _unpack(operands, level)
    flags = tangents.map(is_present)
    if not any(flags) or not internals.is_fwd_grad_enabled():
        with leaving(level):
            results = run(loop, primals)
        return _pack(results, results.map(lambda _: None), level)

    with trial(loop.kind, primals) as examples:

        def of_results(flags: Parts[bool]) -> Parts[bool]:
            given = examples.where(flags).map(torch.empty_like).spread(flags)
            return _push_forward(loop.step, examples, given)[1].map(is_present)

        flags, wanted = fixed_point(flags, watch := slopes.Watch(of_results))
    steps_apart = watch.steps_apart() if steps_apart is None else steps_apart
    if steps_apart and watch.steps_apart() and slopes.has_a_step(loop, primals):
        run_rest = functools.partial(under_jvp, level=level, run=run, steps_apart=steps_apart - 1)
        return slopes.with_first_step_apart(loop, operands, run, run_rest)

    def step(values: Values) -> Values:
        primals, tangents = values.split(flags)
        results, pushed = _push_forward(loop.step, primals, tangents.spread(flags))
        return results + or_zeros(pushed, results, wanted)

    with leaving(level):
        both = primals + or_zeros(tangents, primals, flags)
        results, pushed = run(dataclasses.replace(loop, step=step), both).split(wanted)
    return _pack(results, pushed.spread(wanted), level)
