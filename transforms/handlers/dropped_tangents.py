"""Refuses the tangents of forward_ad where torch's control flow operators would drop them.

torch.cond, scan, while_loop and map reach those operators only in a traced graph, such as that of
make_fx, of linearize or of an exported program. Elsewhere `control_flow` runs them as Python.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import internals, modes
from ..core.type_names import Function


@dataclass
class Trace:
    """What has happened while linearize traces a function."""

    has_control_flow: bool = False
    #: It is noted, since the function may have caught the error.
    was_refused: bool = False


_trace = ContextVar[Trace | None]("trace", default=None)


@contextlib.contextmanager
def watching() -> Iterator[Trace]:
    token = _trace.set(trace := Trace())
    try:
        yield trace
    finally:
        _trace.reset(token)


def note_control_flow() -> None:
    if trace := _trace.get():
        trace.has_control_flow = True


def _has_tangent(x: object) -> bool:
    # unpack_dual takes a view, which a sparse tensor lacks.
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return False
    return internals.unpack_dual(x).tangent is not None


def refuse(stock: Function, operator: Any, /, *args: object, **kwargs: object) -> object:
    """Handles the `__call__` of a control flow operator."""
    # One call of the operator comes here several times: under each running transform, then with
    # plain tensors, and last below autograd. Only the call with plain tensors shows their tangents.
    is_plain = not internals.are_transforms_active() and not internals.is_below_autograd()
    operands = internals.tree_leaves((args, kwargs)) if is_plain and modes.in_forward_mode() else ()
    if any(map(_has_tangent, operands)):
        if trace := _trace.get():
            trace.was_refused = True
        raise RuntimeError(
            f"torch's operator {operator.name()} has no forward-mode derivative, and would drop "
            "the tangent of an operand. Call torch.cond, scan, while_loop or map in a function "
            "that is not traced, exported or functionalized, or use reverse mode."
        )
    return stock(operator, *args, **kwargs)
