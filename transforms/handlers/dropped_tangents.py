"""Refuses the tangents of forward_ad where torch's control flow operators would drop them.

torch.cond, scan, while_loop and map reach those operators only in a traced graph, such as that of
make_fx, of linearize or of an exported program. Elsewhere `control_flow` runs them as Python.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..core import internals, modes
from ..core.type_names import Function

_failures = ContextVar[list[str] | None]("failures", default=None)


@contextlib.contextmanager
def collecting_failures() -> Iterator[list[str]]:
    """Yields the names of the conds and loops that torch has failed to trace in the block.

    linearize asks, since the traced function may catch their errors and go on in another way.
    """
    failures: list[str] = []
    token = _failures.set(failures)
    try:
        yield failures
    finally:
        _failures.reset(token)


def call_stock(stock: Function, /, *args: object, **kwargs: object) -> Any:
    """Calls torch's own cond or loop, and reports a failure to `collecting_failures`."""
    try:
        return stock(*args, **kwargs)
    except Exception:
        if (failures := _failures.get()) is not None:
            failures.append(stock.__name__)
        raise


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
        raise RuntimeError(
            f"torch's operator {operator.name()} has no forward-mode derivative, and would drop "
            "the tangent of an operand. Call torch.cond, scan, while_loop or map in a function "
            "that is not traced, exported or functionalized, or use reverse mode."
        )
    return stock(operator, *args, **kwargs)
