"""Takes a loop through the running levels, from the innermost; see NOTE [ Rolled loops ]."""

import torch
from torch import Tensor

from ...core import errors, internals, levels, wrappers
from . import batching, cotangents, programs, tangents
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
    if level is None:
        return cotangents.under_grad(loop, operands, 0, _below_autograd, run)
    if level.kind == levels.VMAP:
        return batching.under_vmap(loop, operands, level, run)
    if level.kind == levels.JVP:
        return tangents.under_jvp(loop, operands, level.number, run)
    if level.kind == levels.GRAD:
        return cotangents.under_grad(loop, operands, level.number, run, run)
    raise errors.refusal("A compiled scan, while_loop, cond or map cannot run under functionalize.")


def _under_autograd(name: str, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    """The operator's autograd kernel. AOTAutograd meets it in a graph that was traced again."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        program = programs.by_name[name]
        return [*run(program.source, program.operands(tensors, numbers))]
    with internals.below_autograd():
        results: list[Tensor] = programs.loop_operator(name, tensors, numbers)
    return results


programs.library.impl("loop", _under_autograd, "Autograd")
