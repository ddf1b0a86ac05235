"""Handles torch.utils.checkpoint under transforms.

By the time of the backward pass the levels have changed, and functional_call has given the module
its own weights back, so the function cannot simply be called again. Instead its calls of torch are
taped as it runs, and the backward pass replays the tape.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import levels, modes, tracing, wrappers
from ..core.batch_dims import Tensors
from ..core.internals import tree_flatten, tree_unflatten
from ..core.type_names import Function, PyTree
from ..runs import draws, private_calls
from . import attach, checkpoint_tape, nested_passes
from .function_context import Like, materialized, spread

#: Tests turn the tape off, to compare it with a plain call.
enabled = True


def _recomputed(
    f: Function, tensors: Sequence[Tensor], outputs: Sequence[Tensor], is_users: bool
) -> Sequence[Tensor]:
    """Returns `outputs`, which are f(*tensors), with derivatives that save only those tensors.

    `is_users` tells whether the derivative of `f` runs the backward of a user's Function.
    """
    inputs = [i for i, x in enumerate(tensors) if wrappers.is_inexact(x)]
    others = [i for i in range(len(tensors)) if i not in inputs]
    count, likes = len(tensors), [Like.of(y) for y in outputs]

    def of_some(values: Sequence[Tensor], chosen: list[int]) -> Function:
        def partial(*given: Tensor) -> list[Tensor]:
            changed = dict(zip(chosen, given, strict=True))
            return list(f(*(changed.get(i, x) for i, x in enumerate(values))))

        return partial

    def backward(saved: Sequence[Tensor], seeds: Tensors, wanted: Sequence[bool]) -> Tensors:
        chosen = [i for i, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]

        def pull(*args: Tensor) -> Any:
            back = torch.func.vjp(of_some(args[:count], chosen), *(args[i] for i in chosen))[1]
            return back(list(args[count:]), retain_graph=False)

        args = [*saved, *materialized(seeds, likes)]
        with modes.without_derivatives():
            gradients = pull(*args)
        found = spread(_recomputed(pull, args, gradients, False), chosen, count)
        return [found[i] for i in inputs]

    def forward(saved: Sequence[Tensor], tangents: Tensors) -> Any:
        given = {i: t for i, t in zip(inputs, tangents, strict=True) if t is not None}
        primals = tuple(saved[i] for i in given)
        return torch.func.jvp(of_some(saved, list(given)), primals, tuple(given.values()))[1]

    # A Derivative counts the inputs, then the outputs, then the constants.
    order = {i: k + (k >= len(inputs)) * len(outputs) for k, i in enumerate(inputs + others)}
    derivative = attach.Derivative(
        "checkpoint", [order[i] for i in range(count)], backward, forward, is_users=is_users
    )
    groups = [tensors[i] for i in inputs], outputs, [tensors[i] for i in others]
    return attach.attach(derivative, *groups)


def _may_tape() -> bool:
    if not enabled or not torch.is_grad_enabled():
        return False
    if checkpoint_tape.recording() or tracing.is_being_compiled():
        return False
    if any(levels.state(level.number).reads_graph for level in levels.stack()):
        return False
    # Samples that run apart are handed the numbers that they drew before, which no replay draws.
    return draws.may_repeat()


def _costs_clipping_memory(tape: checkpoint_tape.Tape) -> bool:
    """Whether clipped_grad needs less memory without this checkpoint.

    A replay writes out each sample's gradients of the weights, where the graph leaves factors.
    """
    if not (call := private_calls.current()):
        return False
    inputs = [x for x, _ in tape.inputs.values() if x.requires_grad]
    weights = sum(x.numel() for x in inputs if call.level not in wrappers.mapping_levels(x))
    # About a quarter of the taped results are saved. The others are views and temporaries.
    return 4 * weights > tape.mapped_numel


def checkpoint(
    stock: Function,
    function: Function,
    *args: object,
    use_reentrant: bool | None = None,
    context_fn: Callable[[], Any] | None = None,
    determinism_check: str = "",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: object,
) -> PyTree:
    """Handles both of checkpoint's modes alike. A replay always draws the same random numbers."""
    context = context_fn()[0] if context_fn else contextlib.nullcontext()
    if not _may_tape():
        with context:
            return function(*args, **kwargs)
    with checkpoint_tape.Tape() as tape, context:
        result = function(*args, **kwargs)
    if _costs_clipping_memory(tape):
        return result
    leaves, spec = tree_flatten(result)
    taped = {
        i: place
        for i, y in enumerate(leaves)
        if wrappers.is_inexact(y) and wrappers.is_recorded(y) and (place := tape.place_of_result(y))
    }
    if not taped or not tape.can_replay({place: leaves[i] for i, place in taped.items()}):
        return result
    replay, tensors = tape.replay([*taped.values()])
    outputs = _recomputed(replay, tensors, [leaves[i] for i in taped], tape.has_functions)
    nested_passes.mark_recomputed(tape.intermediates())
    for i, y in zip(taped, outputs, strict=True):
        leaves[i] = y
    return tree_unflatten(leaves, spec)
