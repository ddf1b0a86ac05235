"""Lets an outer jvp differentiate the `jvp` method of an autograd.Function."""

from typing import Any

from torch import Tensor

from ..core import internals, levels, wrappers
from ..core.levels import JVP
from ..core.type_names import Function


def with_outer_tangents(generate: Function, interpreter: Any, function: type) -> Any:
    """Handles generate_single_level_function.

    Autograd runs a Function's jvp with forward mode off. This turns it on for the outer jvps, and
    hides this level's own tangents from the method.
    """
    generated = generate(interpreter, function)
    if interpreter.key() != JVP or sum(level.kind == JVP for level in levels.stack()) < 2:
        return generated
    inner = generated.jvp

    def primal(t: Any) -> Any:
        return internals.unpack_dual(t).primal if wrappers.is_inexact(t) else t

    def jvp(ctx: Any, *tangents: Tensor | None) -> object:
        def result(t: Any) -> Any:
            # A Function that works in place must return the very tangent that it was given.
            return t if any(t is given for given in tangents) else primal(t)

        with internals.fwd_grad_mode(True):
            saved = tuple(map(primal, ctx.saved_tensors))
            found = inner(internals.ctx_with_saved_tensors(ctx, saved), *tangents)
            return tuple(map(result, found)) if isinstance(found, tuple) else result(found)

    generated.jvp = staticmethod(jvp)
    return generated
