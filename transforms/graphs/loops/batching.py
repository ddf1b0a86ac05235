"""The vmap of a loop, as a loop over all samples at once; see NOTE [ Rolled loops ]."""

import dataclasses

import torch
from torch import Tensor

from ...core import errors, internals, levels
from .. import sizes
from .loop import Kind, Loop, Parts, Runner, Step, Values, fixed_point, trial


def _is_mapped(x: object, level: int) -> bool:
    return isinstance(x, Tensor) and internals.unwrap_batched(x, level)[1] is not None


@levels.with_exits
def _call_mapped(
    step: Step,
    operands: Values,
    flags: Parts[bool],
    randomness: str,
    wanted: Parts[bool] | None = None,
) -> tuple[Values, Parts[bool]]:
    """Calls a step under a new vmap. Returns its results, and which of them are mapped.

    All batch dims come first. A result that is `wanted` gets one even if the samples share it.
    """
    size = next(iter(operands.where(flags))).shape[0]
    level = internals.vmap_increment_nesting(size, randomness)

    def wrapped(x: Tensor, flag: bool) -> Tensor:
        return internals.add_batch_dim(x, 0, level) if flag else x

    def unwrapped(x: Tensor, flag: bool) -> Tensor:
        if flag:
            return internals.remove_batch_dim(x, level, size, 0)
        if _is_mapped(x, level):
            raise errors.refusal("vmap: the body of a compiled loop must do the same on each call")
        return x

    try:
        results = step(operands.map(wrapped, flags))
        wanted = wanted or results.map(lambda x: _is_mapped(x, level))
        return results.map(unwrapped, wanted), wanted
    finally:
        internals.vmap_decrement_nesting()


def _select(is_taken: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return a.where(is_taken.to(a.device).view(-1, *[1] * (a.dim() - 1)), b)


def _with_riders(is_taken: Tensor, operands: Values, flags: Parts[bool]) -> Values:
    """Gives each sample that does not take a step the operands of one that does.

    On its own operands it could raise, hang, or put NaN into a gradient; see NOTE [ Riders ].
    """
    if sizes.same(is_taken.shape[0], 0):
        return operands
    leader = is_taken.int().argmax(0, keepdim=True)

    def riding(x: Tensor, flag: bool) -> Tensor:
        return _select(is_taken, x, x.detach().index_select(0, leader.to(x.device))) if flag else x

    return operands.map(riding, flags)


def _find_mapped(
    loop: Loop, operands: Values, flags: Parts[bool], size: int, randomness: str
) -> tuple[Parts[bool], Parts[bool]]:
    """Returns which operands and results are mapped at some step."""
    with trial(loop.kind, operands) as examples:

        def of_results(flags: Parts[bool]) -> Parts[bool]:
            batches = examples.map(lambda x, f: x.new_empty(size, *x.shape) if f else x, flags)
            results = _call_mapped(loop.step, batches, flags, randomness)[1]
            return results.map(lambda _: True) if _samples_disagree(loop, flags) else results

        return fixed_point(flags, of_results)


def _samples_disagree(loop: Loop, flags: Parts[bool]) -> bool:
    """Whether the samples may differ in whether they take a step."""
    return flags.carry[0] if loop.kind == Kind.WHILE else loop.kind == Kind.WHEN and flags.whole[0]


def _with_batch_dims(operands: Values, flags: Parts[bool], level: levels.Level) -> Values:
    """Unwraps the operands. A batch dim comes first, or second where the steps have a dim too."""

    def batch(x: Tensor, flag: bool, dim: int) -> Tensor:
        if not flag:
            return x
        x, old = internals.unwrap_batched(x, level.number)
        with levels.lowered():
            return x.expand(level.size, *x.shape) if old is None else x.movedim(old, dim)

    return operands.map(batch, flags, _batch_dims(operands))


def _batch_dims(values: Values) -> Parts[int]:
    return Parts([0] * len(values.carry), [1] * len(values.rows), [0] * len(values.whole))


def _while_any(step: Step, flags: Parts[bool], operands: Values, run: Runner, loop: Loop) -> Values:
    """Runs a while_loop until its last sample has stopped. The others keep their state."""

    def for_running_samples(values: Values) -> Values:
        state = dataclasses.replace(values, carry=values.carry[1:])
        goes = state.carry[0]
        after = step(_with_riders(goes, state, flags)).carry
        carry = [_select(goes, *pair) for pair in zip(after, state.carry, strict=True)]
        return Parts([carry[0].any(), *carry])

    loop = dataclasses.replace(loop, step=for_running_samples)
    return Parts(run(loop, Parts([operands.carry[0].any()]) + operands).carry[1:])


def _when_any(step: Step, flags: Parts[bool], operands: Values, run: Runner, loop: Loop) -> Values:
    """Runs a branch if some sample takes it. The others get zeros."""

    def for_takers(values: Values) -> Values:
        own = Parts(whole=values.whole[1:])
        results = step(_with_riders(own.whole[0], own, flags))
        return results.map(lambda x: _select(own.whole[0], x, x.new_zeros(())))

    loop = dataclasses.replace(loop, step=for_takers)
    return run(loop, Parts(whole=[operands.whole[0].any()]) + operands)


def _for_longest(step: Step, operands: Values, run: Runner, loop: Loop) -> Values:
    """Runs a SIZED loop with the greatest of the samples' lengths."""

    def without_length(values: Values) -> Values:
        return step(dataclasses.replace(values, whole=values.whole[1:]))

    longest = torch.nn.functional.pad(operands.whole[0], (0, 1)).amax()
    return run(dataclasses.replace(loop, step=without_length), Parts(whole=[longest]) + operands)


def under_vmap(loop: Loop, operands: Values, level: levels.Level, run: Runner) -> Values:
    """Runs a loop whose innermost level is a vmap."""
    is_replay = loop.replays_level is not None and level.number >= loop.replays_level
    randomness, original = "same" if is_replay else level.randomness, loop.step
    if is_idle := not any(_is_mapped(x, level.number) for x in operands):
        # The step may still draw for each sample. This operand tells it the batch size.
        with levels.outside():
            sizer = torch.empty(level.size, 0, device="cpu")
        operands += Parts(whole=[internals.add_batch_dim(sizer, 0, level.number)])
        without_sizer = lambda v: original(dataclasses.replace(v, whole=v.whole[:-1]))  # noqa: E731
        loop = dataclasses.replace(loop, step=without_sizer)
    flags = operands.map(lambda x: _is_mapped(x, level.number))
    flags, wanted = _find_mapped(loop, operands, flags, level.size, randomness)
    if is_idle and not any(wanted):
        operands = dataclasses.replace(operands, whole=operands.whole[:-1])
        with levels.lowered():
            return run(dataclasses.replace(loop, step=original), operands)

    def step(values: Values) -> Values:
        return _call_mapped(loop.step, values, flags, randomness, wanted)[0]

    batches = _with_batch_dims(operands, flags, level)
    with levels.lowered():
        if _samples_disagree(loop, flags):
            for_any = _while_any if loop.kind == Kind.WHILE else _when_any
            results = for_any(step, flags, batches, run, loop)
        elif loop.kind == Kind.SIZED and flags.whole[0]:
            results = _for_longest(step, batches, run, loop)
        else:
            results = run(dataclasses.replace(loop, step=step), batches)

    def wrapped(x: Tensor, flag: bool, dim: int) -> Tensor:
        return internals.add_batch_dim(x, dim, level.number) if flag else x

    return results.map(wrapped, wanted, _batch_dims(results))
