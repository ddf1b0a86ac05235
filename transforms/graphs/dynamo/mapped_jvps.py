"""Tells a compiled jacfwd from vmap(jvp(...)), which puts the same two levels into a graph.

The first stands for one call, and the second for a loop over samples. That matters to running
statistics, and to a backward that is not linear. In eager, jacfwd marks its vmap while it runs. A
graph keeps nothing of that, so each node that asks for the mark is made to set it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ...core import levels, tracing
from ...core.type_names import Function

if TYPE_CHECKING:
    from torch import fx


class _LatestJvp:
    """What Dynamo has found of the last jvp that began directly inside a level."""

    is_of_jacfwd = False


@tracing.run_while_tracing
def _note(is_of_jacfwd: bool) -> None:
    levels.state(levels.depth()).part(_LatestJvp).is_of_jacfwd = is_of_jacfwd


def noting_jacfwd(jvp_with_argnums: Function) -> Function:
    """Decorates _jvp_with_argnums, which gets argnums from jacfwd, and None from jvp."""

    @functools.wraps(jvp_with_argnums)
    def run(
        func: Function, primals: object, tangents: object, argnums: object, **options: object
    ) -> object:
        if torch.compiler.is_dynamo_compiling():
            _note(argnums is not None)
        return jvp_with_argnums(func, primals, tangents, argnums, **options)

    return run


def _vmaps_around_jvps() -> list[int]:
    kinds = {level.number: level.kind for level in levels.stack()}
    return [n for n in kinds if kinds[n] == levels.VMAP and kinds.get(n + 1) == levels.JVP]


@contextlib.contextmanager
def _marking(distances: list[int]) -> Iterator[None]:
    """Marks the vmaps of jacfwd that lie so many levels outside the innermost one.

    Numbers would not do, as the body of a loop runs again under other levels.
    """
    with contextlib.ExitStack() as marks:
        for number in _vmaps_around_jvps():
            if levels.depth() - number in distances:
                marks.enter_context(levels.as_directions(number))
        yield


def _with_marks(target: Function, distances: list[int]) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        with _marking(distances):
            return target(*args, **kwargs)

    # Our passes know a node by this name. For the module, see `nodes.as_target`.
    call.__name__, call.__module__ = target.__name__, "__main__"
    return call


def marking_jacfwd(get_fake_value: Function) -> Function:
    """Decorates Dynamo's get_fake_value, which runs each new node of a graph on fake tensors."""

    @functools.wraps(get_fake_value)
    def run(node: fx.Node, *args: object, **kwargs: object) -> object:
        numbers = [n for n in _vmaps_around_jvps() if levels.state(n).part(_LatestJvp).is_of_jacfwd]
        if not numbers:
            return get_fake_value(node, *args, **kwargs)
        distances, marks = [levels.depth() - n for n in numbers], [levels.mark(n) for n in numbers]
        reads = [mark.reads for mark in marks]
        with _marking(distances):
            value = get_fake_value(node, *args, **kwargs)
        if callable(node.target) and reads != [mark.reads for mark in marks]:
            node.target = _with_marks(node.target, distances)
        return value

    return run
