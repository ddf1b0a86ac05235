"""Takes a loop through the running levels, from the innermost; see NOTE [ Rolled loops ]."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...core import errors, internals, levels, wrappers
from . import batching, cotangents, draws, programs, tangents
from .loop import Kind, Loop, Values, are_fake, one_steps_results, results_like, run_in_python


def _below_autograd(loop: Loop, operands: Values) -> Values:
    if internals.has_proxy_mode():
        return programs.add_to_graph(loop, operands)
    # Dynamo and AOTAutograd first run a graph only to learn the shapes.
    return results_like(loop.kind, operands, one_steps_results(loop, operands))


def run(loop: Loop, operands: Values) -> Values:
    """Runs a loop under whatever transforms and tracers are running."""
    operands = operands.map(lambda x: wrappers.without_dead(x) if isinstance(x, Tensor) else x)
    level = levels.innermost()
    # A back end such as "eager" runs Dynamo's graph on real tensors. A scan reads none of them.
    if (level is None or loop.kind == Kind.SCAN) and not are_fake(operands):
        return run_in_python(loop, operands)
    if level is None and tangents.has_plain_tangents(operands):
        return tangents.under_jvp(loop, operands, 0, run)
    if level is None:
        return cotangents.under_grad(loop, operands, 0, _below_autograd, run)
    if level.kind == levels.VMAP:
        return batching.under_vmap(loop, operands, level, run)
    if level.kind == levels.JVP:
        return tangents.under_jvp(loop, operands, level.number, run)
    if level.kind == levels.GRAD:
        return cotangents.under_grad(loop, operands, level.number, run, run)
    raise errors.refusal("A compiled scan, while_loop, cond or map cannot run under functionalize.")


def _from_the_start(
    name: str, tensors: list[Tensor], numbers: list[int], *_: object
) -> list[Tensor]:
    """Runs the loop of an operator's call through the rules, as if it had not been traced yet."""
    program = programs.by_name[name]
    return [*draws.run_repeatably(program.source, program.operands(tensors, numbers), run)]


def _under_autograd(
    operator: internals.OpOverload, name: str, tensors: list[Tensor], *rest: Any
) -> Any:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return _from_the_start(name, tensors, *rest)
    with internals.below_autograd():
        return operator(name, tensors, *rest)


# AOTAutograd differentiates the operators in a graph that was traced again. The step of such a loop
# then runs under a grad, and may call them in turn.
for _operator in programs.loop_operator, programs.random_loop_operator:
    programs.library.impl(_operator, functools.partial(_under_autograd, _operator), "Autograd")
    programs.library.impl(_operator, _from_the_start, "FuncTorchDynamicLayerFrontMode")
