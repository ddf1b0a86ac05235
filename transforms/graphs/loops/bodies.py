"""Runs the graphs that Dynamo has traced from the functions of scan, while_loop, cond and map."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...core import internals, levels
from .. import compiler_internals
from ..nodes import as_target, function_name
from . import draws, rules, tangents
from .loop import Kind, Loop, Parts, Values

#: The calls by which Dynamo's graph wraps and unwraps tensors, with the place of their level.
_LEVEL_ARGUMENTS = {
    "_add_batch_dim": 2,
    "_remove_batch_dim": 1,
    "_unwrap_for_grad": 1,
    "_wrap_for_grad": 1,
}


class Body:
    """The graph of one function, which takes its own arguments and then the values it captures.

    Dynamo traces it under the transforms of that moment. The rules run it under others, and later.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.is_grad_enabled = module, torch.is_grad_enabled()
        graph = module.graph
        self.has_jvp = "_jvp_increment_nesting" in map(function_name, graph.nodes)
        for node in [*graph.nodes]:
            if function_name(node) in ("_enter_dual_level", "_exit_dual_level"):
                graph.erase_node(node)
            elif (place := _LEVEL_ARGUMENTS.get(function_name(node))) is not None:
                # Each names the innermost level, whose number depends on the levels outside.
                with graph.inserting_before(node):
                    node.update_arg(place, graph.call_function(as_target(levels.depth)))
        module.recompile()

    def __call__(self, *args: object) -> list[Tensor]:
        with (
            torch.set_grad_enabled(self.is_grad_enabled),
            internals.fwd_grad_mode(internals.is_fwd_grad_enabled()),
            tangents.dual_level() if self.has_jvp else contextlib.nullcontext(),
            compiler_internals.unwinding_transforms(),
        ):
            return [x for x in self.module.forward(*args) if isinstance(x, Tensor)]


def _run(loop: Loop, operands: Values) -> Values:
    """Runs a loop whose step keeps the present autocast, also when a backward pass calls it."""
    devices = {x.device.type for x in operands if isinstance(x, Tensor)}
    casts = [
        (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        for device in filter(torch.amp.is_autocast_available, devices)
    ]

    def step(values: Values) -> Values:
        with contextlib.ExitStack() as stack:
            for device, dtype, is_enabled in casts:
                if is_enabled or torch.is_autocast_enabled(device):
                    stack.enter_context(
                        torch.autocast(device, dtype, is_enabled, cache_enabled=False)
                    )
            return loop.step(values)

    return draws.run_repeatably(dataclasses.replace(loop, step=step), operands, rules.run)


def _as_flag(predicate: Tensor) -> Tensor:
    return predicate.reshape(()).bool()


def scan(
    bodies: Sequence[Body],
    captured: Sequence[Sequence[Any]],
    carry: Sequence[Tensor],
    rows: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    def step(values: Values) -> Values:
        results = bodies[0](*values)
        return Parts(results[: len(values.carry)], results[len(values.carry) :])

    return tuple(_run(Loop(Kind.SCAN, step), Parts(carry, rows, captured[0])))


def while_loop(
    bodies: Sequence[Body], captured: Sequence[Sequence[Any]], carry: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    (goes_on, body), count = bodies, len(captured[0])

    def step(values: Values) -> Values:
        state = body(*values.carry[1:], *values.whole[count:])
        return Parts([_as_flag(goes_on(*state, *values.whole[:count])[0]), *state])

    goes = _as_flag(goes_on(*carry, *captured[0])[0])
    operands = Parts([goes, *carry], (), [*captured[0], *captured[1]])
    return tuple(_run(Loop(Kind.WHILE, step), operands).carry[1:])


def cond(
    bodies: Sequence[Body], captured: Sequence[Sequence[Any]], predicate: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    def branch(number: int, is_taken: Tensor) -> Values:
        loop = Loop(Kind.WHEN, lambda values: Parts(whole=bodies[number](*values.whole[1:])))
        return _run(loop, Parts(whole=[is_taken, *captured[number]]))

    flag = _as_flag(predicate[0])
    pairs = zip(branch(0, flag), branch(1, ~flag), strict=True)
    return tuple(a.where(flag.to(a.device), b) for a, b in pairs)
