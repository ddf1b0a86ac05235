"""Refuses the tangents of forward_ad where torch's control flow operators would drop them.

torch.cond, scan, while_loop and map reach those operators only in a traced graph, such as that of
make_fx or of an exported program. Elsewhere `control_flow` runs them as Python.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..core import internals, modes
from ..core.type_names import Function

_is_linearizing = ContextVar("is_linearizing", default=False)


class _MetControlFlow(BaseException):
    """Ends the block of `left_at_control_flow`. A user's `except Exception` does not catch it."""


@contextlib.contextmanager
def left_at_control_flow() -> Iterator[None]:
    """Ends the block, without an error, if it is about to trace a cond or a loop.

    linearize tries torch's tracer in such a block, and goes on without tracing if it ends so.
    """
    token = _is_linearizing.set(True)
    try:
        with contextlib.suppress(_MetControlFlow):
            yield
    finally:
        _is_linearizing.reset(token)


def before_tracing() -> None:
    """Is called before a cond or a loop goes into a graph as one of torch's operators."""
    if _is_linearizing.get():
        raise _MetControlFlow


def _has_tangent(x: object) -> bool:
    # unpack_dual takes a view, which a sparse tensor lacks.
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return False
    return internals.unpack_dual(x).tangent is not None


def refuse(stock: Function, operator: Any, /, *args: object, **kwargs: object) -> object:
    """Handles the `__call__` of a control flow operator."""
    # The operator calls itself again below each transform, and below autograd. Only the call
    # between those two can read the tangents of forward_ad.
    is_between = not internals.are_transforms_active() and not internals.is_below_autograd()
    if (
        is_between
        and modes.in_forward_mode()
        and any(map(_has_tangent, internals.tree_leaves((args, kwargs))))
    ):
        raise RuntimeError(
            f"torch's operator {operator.name()} has no forward-mode derivative, and would drop "
            "the tangent of an operand. Call torch.cond, scan, while_loop or map in a function "
            "that is not traced or exported, or use reverse mode."
        )
    return stock(operator, *args, **kwargs)
