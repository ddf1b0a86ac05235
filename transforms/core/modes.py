"""Autograd's modes, and the two kinds of torch function mode that the handlers use."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import internals


class Observer(TorchFunctionMode):
    """A torch function mode that may refuse a call, and never changes one."""


class Substituting(TorchFunctionMode):
    """A torch function mode that replaces some arguments of every call, also of a Function's."""

    def substitute(self, x: Any) -> Any:
        raise NotImplementedError


def in_forward_mode() -> bool:
    """Whether operators propagate tangents now."""
    return internals.has_dual_level() and internals.is_fwd_grad_enabled()


@contextlib.contextmanager
def without_derivatives() -> Iterator[None]:
    """Turns off both reverse and forward mode."""
    with torch.no_grad(), internals.fwd_grad_mode(False):
        yield


def _replace_function_modes(old: Sequence[object], new: Sequence[object]) -> None:
    for _ in old:
        internals.pop_function_mode()
    for mode in new:
        internals.push_function_mode(mode)


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Turns off all modes but Observers. Tensor subclasses and new modes go on working."""
    active = internals.function_modes()
    observers = [mode for mode in active if isinstance(mode, Observer)]
    _replace_function_modes(active, observers)
    try:
        yield
    finally:
        _replace_function_modes(observers, active)
