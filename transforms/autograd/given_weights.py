"""Keeps track of the weights that functional_call has given a module.

A hook or a Function's backward runs after functional_call has returned, when the module has its own
weights again. If it calls the module it needs the given ones, so those are put back for it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from ..core import levels
from ..core.type_names import Function

#: Each entry has a module's table of parameters, buffers or attributes; a name; and its tensor.
Weights = Sequence[tuple[dict[str, Any], str, Any]]

_ABSENT = object()


class _Calls(list[Callable[[], Weights]]):
    """For each running functional_call, a function that returns the weights it has put in."""


def running_calls() -> _Calls:
    # A module keeps its given weights when a handler leaves a level, so no level owns them.
    return levels.state(0).part(_Calls)


def in_force() -> Weights:
    """Returns the weights that the running functional_calls have put into their modules."""
    if len(running_calls()) == 1:
        return running_calls()[0]()
    return [entry for weights in running_calls() for entry in weights()]


@contextlib.contextmanager
def replaced(weights: Weights) -> Iterator[None]:
    """Puts the weights into their modules for a while."""
    before = [table.get(name, _ABSENT) for table, name, _ in weights]
    try:
        for table, name, tensor in weights:
            table[name] = tensor
        yield
    finally:
        for (table, name, _), tensor in zip(weights, before, strict=True):
            if tensor is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = tensor


@contextlib.contextmanager
def reinstated(weights: Weights) -> Iterator[None]:
    """Puts weights from `in_force` into their modules again, for the time of a backward."""
    running_calls().append(lambda: weights)
    try:
        with replaced(weights):
            yield
    finally:
        running_calls().pop()


def note_conversion(weight: Tensor, converted: Tensor) -> None:
    """Notes that Module.to has put `converted` in the place of a given weight."""
    vars(converted)["_converted_from"] = vars(weight).get("_converted_from", weight)


def with_those_in_force(hook: Function) -> Function:
    """Returns the hook, which will find the modules with the weights that they have now."""
    if not (weights := in_force()):
        return hook

    def run(*args: object) -> object:
        with reinstated(weights):
            return hook(*args)

    return run
