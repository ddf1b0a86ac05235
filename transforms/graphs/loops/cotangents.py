"""The vjp of a loop, as a loop in the other direction; see NOTE [ Rolled loops ]."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...core import errors, internals, levels, wrappers
from . import slopes
from .loop import (
    Kind,
    Loop,
    Parts,
    Runner,
    Step,
    Values,
    fixed_point,
    leaving,
    step_at,
    step_unless_stopped,
    trial,
)
from .tangents import is_present, or_zeros


def requires_grad(x: object, level: int) -> bool:
    """Whether a grad records the value. Level 0 is plain autograd."""
    return (
        isinstance(x, Tensor) and max(internals.maybe_get_level(x), 0) == level and x.requires_grad
    )


def _wrapped(values: Values, level: int) -> Values:
    is_tensor = values.map(lambda x: bool(level) and isinstance(x, Tensor))
    return values.map(lambda x, flag: internals.wrap_for_grad(x, level) if flag else x, is_tensor)


def _unwrapped(values: Values, level: int) -> Values:
    def unwrapped(x: object) -> object:
        if not isinstance(x, Tensor):
            return x
        x = wrappers.without_dead(x)
        return internals.unwrap_for_grad(x, level) if level else x

    return values.map(unwrapped)


@contextlib.contextmanager
def _recorded(
    step: Step, operands: Values, flags: Parts[bool]
) -> Iterator[tuple[Values, Values, int]]:
    """Calls a step under a new grad. Yields its operands and results in there, and the level."""
    # A checkpoint around the loop must not pack tensors that have wrappers.
    was_ignoring = internals.ignore_saved_tensor_hooks(True)
    try:
        with torch.enable_grad(), internals.grad_level() as level:
            inputs = _wrapped(operands, level)
            internals.create_differentiable([*inputs.where(flags)], level)
            yield inputs, step(inputs), level
    finally:
        internals.ignore_saved_tensor_hooks(was_ignoring)


@levels.with_exits
def _recorded_results(step: Step, operands: Values, flags: Parts[bool]) -> Parts[bool]:
    with _recorded(step, operands, flags) as (_, results, level):
        return results.map(lambda x: requires_grad(x, level))


@levels.with_exits
def _pull_back(step: Step, operands: Values, flags: Parts[bool], cotangents: Values) -> Values:
    """Returns the cotangents of a step's flagged operands, with None where there is none."""
    with _recorded(step, operands, flags) as (inputs, results, level):
        given = results.map(lambda x, g: g is not None and requires_grad(x, level), cotangents)
        if not any(given):
            return flags.map(lambda _: None)
        with levels.backward_on_this_thread():
            pulled = torch.autograd.grad(
                [*results.where(given)],
                [*inputs.where(flags)],
                [*cotangents.where(given)],
                create_graph=True,
                allow_unused=True,
            )
        return _unwrapped(flags.where(flags).like(pulled), level).spread(flags)


def _flipped(values: Values) -> Values:
    return dataclasses.replace(values, rows=[x if x is None else x.flip(0) for x in values.rows])


def _transposed(
    loop: Loop,
    operands: Values,
    flags: Parts[bool],
    cotangents: Values,
    run: Runner,
    steps_apart: int | None = None,
) -> Values:
    """Returns the cotangents of the flagged operands of a loop that is no WHILE, or None for each.

    `operands.carry` has the state before each step, stacked.
    """
    # The backward loop reads the states as further rows.
    saved = Parts((), [*operands.rows, *operands.carry], operands.whole)
    layout, count = saved.map(lambda _: None), len(operands.rows)

    def as_forward(saved: Values) -> Values:
        return Parts(saved.rows[count:], saved.rows[:count], saved.whole)

    def backward_loop(given: Parts[bool], wanted: Parts[bool]) -> Loop:
        def step(values: Values) -> Values:
            kept, seeds = values.split(layout)
            pulled = _pull_back(loop.step, as_forward(kept), flags, seeds.spread(given))
            return or_zeros(pulled, as_forward(kept), wanted)

        return dataclasses.replace(loop, step=step)

    # A state gets a cotangent only if some result depends on it, since 0 * inf would be NaN.
    at_first = cotangents.map(is_present)
    with trial(loop.kind, saved + Parts((), cotangents.rows, cotangents.whole)) as examples:
        example, others = examples.split(saved)
        all_given = Parts(as_forward(example).carry) + others

        def of_results(given: Parts[bool]) -> Parts[bool]:
            seeds = all_given.where(given).map(torch.empty_like).spread(given)
            return _pull_back(loop.step, as_forward(example), flags, seeds).map(is_present)

        given, wanted = fixed_point(at_first, watch := slopes.Watch(of_results))
    if not any(wanted):
        return flags.map(lambda _: None)
    steps_apart = watch.steps_apart() if steps_apart is None else steps_apart
    if steps_apart and watch.steps_apart() and slopes.has_a_step(loop, saved):
        found = watch.rounds[0][1]
        last = step_at(backward_loop(at_first, found), saved + cotangents.where(at_first), -1, run)
        last = last.spread(found)
        earlier = Parts([x[:-1] for x in operands.carry], _but_last(operands.rows), operands.whole)
        seeds = Parts(last.carry, _but_last(cotangents.rows), cotangents.whole)
        return _joined(
            _transposed(loop, earlier, flags, seeds, run, steps_apart - 1), last, earlier
        )
    final = [
        g if is_present(g) else states.new_zeros(states.shape[1:])
        for g, states, flag in zip(cotangents.carry, operands.carry, given.carry, strict=True)
        if flag
    ]
    both = saved + dataclasses.replace(cotangents.where(given), carry=final)
    in_order = _flipped if loop.kind == Kind.SCAN else lambda values: values
    return in_order(run(backward_loop(given, wanted), in_order(both))).spread(wanted)


def _but_last(rows: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [x if x is None else x[:-1] for x in rows]


def _joined(earlier: Values, last: Values, operands: Values) -> Values:
    """Joins the cotangents from a scan's last step to those from its `operands` before that."""

    def stacked(a: Tensor | None, b: Tensor | None, x: Tensor) -> Tensor | None:
        if a is None and b is None:
            return None
        a = torch.zeros_like(x) if a is None else a
        return torch.cat([a, x.new_zeros(1, *x.shape[1:]) if b is None else b[None]])

    def added(a: Tensor | None, b: Tensor | None) -> Tensor | None:
        return b if a is None else a if b is None else a + b

    rows = map(stacked, earlier.rows, last.rows, operands.rows)
    return Parts(earlier.carry, [*rows], [*map(added, earlier.whole, last.whole)])


def _as_sized(loop: Loop, state_count: int, run: Runner) -> Loop:
    """Returns a while_loop as a scan of at least its number of steps, of which the rest do nothing.

    The operands are that number, the first state, and those that every step reads.
    """

    def unless_stopped(values: Values) -> Values:
        return step_unless_stopped(loop, dataclasses.replace(values, rows=()), run)

    def all_steps(values: Values) -> Values:
        state, others = values.whole[1 : 1 + state_count], values.whole[1 + state_count :]
        final = run(Loop(Kind.SCAN, unless_stopped), Parts(state, values.rows, others)).carry
        return Parts(whole=final)

    return dataclasses.replace(loop, kind=Kind.SIZED, step=all_steps)


def _forward(loop: Loop, operands: Values, run: Runner) -> tuple[Values, Values]:
    """Returns a loop's results, and what `_backward` needs."""
    if loop.kind == Kind.WHILE:

        def counting(values: Values) -> Values:
            *state, count = values.carry
            return Parts([*loop.step(dataclasses.replace(values, carry=state)).carry, count + 1])

        zero = torch.zeros((), dtype=torch.int64, device=operands.carry[0].device)
        *final, count = run(
            dataclasses.replace(loop, step=counting), operands + Parts([zero])
        ).carry
        return Parts(final), Parts(whole=[count, *operands])

    def stacking(values: Values) -> Values:
        return Parts(rows=values.carry) + loop.step(values)

    results = run(dataclasses.replace(loop, step=stacking), operands)
    states, results = results.split(Parts(rows=operands.carry))
    return results, dataclasses.replace(operands, carry=states.rows)


def _backward(
    loop: Loop, saved: Values, flags: Parts[bool], cotangents: Values, run: Runner
) -> Sequence[Tensor | None]:
    if loop.kind != Kind.WHILE:
        return [*_transposed(loop, saved, flags, cotangents, run)]
    # The states are not kept, since a graph cannot hold a tensor whose length depends on data.
    # The new operand only stands in for the rows that a SIZED loop makes when it runs.
    saved += Parts(rows=[torch.empty(2, dtype=torch.bool, device=saved.whole[1].device)])
    sized, sized_flags = _as_sized(loop, len(flags.carry), run), Parts((), [False], [False, *flags])
    return _transposed(sized, saved, sized_flags, Parts(whole=cotangents.carry), run).whole[1:]


@contextlib.contextmanager
def _below(level: int) -> Iterator[None]:
    """Leaves a level inside a Function's forward, which has turned outer recording off."""
    with torch.enable_grad(), internals.fwd_grad_mode(True), leaving(level):
        yield


@dataclasses.dataclass
class _Call:
    """One call of a loop that a level records."""

    loop: Loop
    operands: Values
    level: int
    #: Which operands and which results require a gradient at some step.
    flags: Parts[bool]
    differentiable: Parts[bool]
    #: Runs a loop outside the level, and under whatever levels a backward pass finds.
    run_below: Runner
    run: Runner

    def replayed(self) -> Loop:
        """Returns the loop for running it again with the same draws."""
        earlier = self.loop.replays_level
        level = self.level if earlier is None else min(self.level, earlier)
        return dataclasses.replace(self.loop, replays_level=level)


@functools.cache
def _function() -> Any:
    """Returns the autograd.Function of a loop. Its base class is missing while torch imports."""

    class RolledLoop(internals.single_level_function()):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
            operands = _unwrapped(call.operands, call.level)
            with _below(call.level):
                results, saved = _forward(call.loop, operands, call.run_below)
            results, saved = _wrapped(results, call.level), _wrapped(saved, call.level)
            # The given wrappers are saved, so that autograd notices a later write into one.
            given = {id(inner): x for inner, x in zip(operands, call.operands, strict=True)}
            saved = saved.map(lambda x, y: given.get(id(y), x), _unwrapped(saved, call.level))
            ctx.save_for_backward(*(x for x in saved if isinstance(x, Tensor)))
            ctx.sizes = saved.map(lambda x: None if isinstance(x, Tensor) else x)
            ctx.is_input = call.operands.map(lambda x: requires_grad(x, call.level))
            ctx.inputs = inputs
            ctx.call = dataclasses.replace(call, operands=Parts())
            ctx.mark_non_differentiable(*results.where(call.differentiable.map(lambda f: not f)))
            ctx.set_materialize_grads(False)
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
            call, tensors = ctx.call, ctx.saved_tensors
            # If the level has ended, its number may now be another's.
            has_ended = any(map(internals.is_dead_tensor_wrapper, tensors))
            level, rest = 0 if has_ended else call.level, iter(tensors)
            saved = _unwrapped(ctx.sizes.map(lambda x: next(rest) if x is None else x), level)
            seeds = _unwrapped(call.differentiable.like(cotangents), level)
            seeds = seeds.where(call.differentiable).spread(call.differentiable)
            pulled = _backward(call.replayed(), saved, call.flags, seeds, call.run)
            gradients = tuple(call.flags.like(pulled).where(ctx.is_input))
            if level and level == levels.depth() and torch.is_grad_enabled():
                with internals.single_level_functions():
                    gradients = FirstOrder.apply(gradients, *ctx.inputs, *cotangents)
            return None, *gradients

    class FirstOrder(internals.single_level_function()):  # type: ignore[misc]
        """Refuses a second derivative at the same level, where the saved states are constants."""

        @staticmethod
        def forward(ctx: Any, gradients: Sequence[Tensor | None], *_: object) -> tuple[Any, ...]:
            values = _unwrapped(Parts(gradients), levels.depth())
            return tuple(_wrapped(values, levels.depth()))

        @staticmethod
        def backward(ctx: Any, *_: object) -> NoReturn:
            raise errors.refusal(
                "autograd.grad cannot differentiate a compiled loop twice. Nest torch.func.grad."
            )

    return RolledLoop


def as_function(node: Any) -> tuple[Callable[..., list[Tensor]], list[Tensor]]:
    """Returns the loop of an autograd node as a function of the node's inputs, and their values."""
    call, rest = node.call, iter(node.saved_tensors)
    saved = _unwrapped(node.sizes.map(lambda x: next(rest) if x is None else x), call.level)
    if call.loop.kind == Kind.WHILE:
        operands = call.flags.like(saved.whole[1:])
    else:
        operands = dataclasses.replace(saved, carry=[states[0] for states in saved.carry])

    def function(*inputs: Tensor) -> list[Tensor]:
        given = iter(inputs)
        changed = operands.map(lambda x, flag: next(given) if flag else x, node.is_input)
        return [*call.run(call.replayed(), changed)]

    return function, [*operands.where(node.is_input)]


def _risky_first_steps(step: Step, examples: Values, flags: Parts[bool]) -> int:
    """Returns at how many first steps the backward of a state that is still constant may be NaN."""

    def of_results(flags: Parts[bool]) -> Parts[bool]:
        _pull_back(step, examples, flags, step(examples).map(torch.empty_like))
        return _recorded_results(step, examples, flags)

    fixed_point(flags, watch := slopes.Watch(of_results))
    return watch.steps_apart()


def under_grad(
    loop: Loop,
    operands: Values,
    level: int,
    run_below: Runner,
    run: Runner,
    steps_apart: int | None = None,
) -> Values:
    """Runs a loop whose innermost level is a grad, or is plain autograd if `level` is 0."""
    is_input = operands.map(lambda x: requires_grad(x, level))
    if not any(is_input) or not torch.is_grad_enabled():
        plain = _unwrapped(operands, level)
        with leaving(level):
            results = run_below(loop, plain)
        return _wrapped(results, level)
    # The cotangent of a constant first state is dropped, but a jvp would mix it into the others.
    is_under_jvp = any(each.kind == levels.JVP for each in levels.stack())
    with trial(loop.kind, operands) as examples:
        of_results = functools.partial(_recorded_results, loop.step, examples)
        flags, differentiable = fixed_point(is_input, of_results)
        if steps_apart is None and is_under_jvp and flags != is_input:
            steps_apart = _risky_first_steps(loop.step, examples, is_input)
    if steps_apart and slopes.has_a_step(loop, operands):
        run_rest = functools.partial(
            under_grad, level=level, run_below=run_below, run=run, steps_apart=steps_apart - 1
        )
        return slopes.with_first_step_apart(loop, operands, run, run_rest)
    call = _Call(loop, operands, level, flags, differentiable, run_below, run)
    with internals.single_level_functions():
        return differentiable.like(_function().apply(call, *operands.where(is_input)))
