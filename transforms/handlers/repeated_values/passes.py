"""Finds the derivatives that will be taken of a decomposition, and adds code to their passes.

NOTE [ Repeated values ] in decompositions.py says what for.
"""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ...autograd import attach
from ...core import batch_dims, internals, levels, wrappers
from ...core.batch_dims import Tensors
from ...core.levels import VMAP


class Mode(enum.Enum):
    FORWARD = enum.auto()
    REVERSE = enum.auto()


class Pass(NamedTuple):
    """One derivative that may be taken of the decomposition."""

    mode: Mode
    #: The number of its transform's level, or 0 for plain autograd.
    level: int

    @property
    def is_certain(self) -> bool:
        """False for plain autograd, where tensors often require a gradient that nobody asks for."""
        return self.level > 0 or self.mode is Mode.FORWARD


def passes_of(matrix: Tensor) -> list[Pass]:
    """Lists the derivatives that may be taken of what is made from `matrix`, innermost first."""
    found = []
    # A copy shows which levels record now. One that is under no_grad does not.
    for layer in wrappers.layers(matrix.clone()):
        if internals.is_batchedtensor(layer) or internals.is_dead_tensor_wrapper(layer):
            continue
        level = max(internals.maybe_get_level(layer), 0)
        with levels.down_to(level):
            if layer.requires_grad:
                found.append(Pass(Mode.REVERSE, level))
            if internals.unpack_dual(layer).tangent is not None:
                found.append(Pass(Mode.FORWARD, level))
    return found


def at_level(number: int, f: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Calls `f` outside the levels above `number`, whose batch dims become leading dimensions.

    The tensors must all be mapped by the same vmaps.
    """
    level, tensors = levels.innermost(), tuple(map(wrappers.without_dead, tensors))
    if level is None or level.number <= number:
        return f(*tensors)
    if level.kind == VMAP:
        with levels.outside(1):
            inner, mapped = batch_dims.take_apart(tensors, level)
            result = at_level(number, f, *inner)
        return internals.add_batch_dim(result, 0, level.number) if any(mapped) else result
    inner = [internals.unwrap_for_grad(t, level.number) for t in tensors]
    with levels.lowered():
        result = at_level(number, f, *inner)
    return internals.wrap_for_grad(result, level.number)


def watched(
    x: Tensor, watch: Callable[..., None], constants: Sequence[Tensor], name: str
) -> Tensor:
    """Returns `x`. At every level its gradient or tangent is shown to `watch`, with `constants`."""

    def passing(saved: Sequence[Tensor], given: Tensors, *_: object) -> Tensors:
        if given[0] is not None:
            watch(given[0].detach(), *saved)
        return given

    saved = range(2, 2 + len(constants))
    return attach.attach(attach.Derivative(name, saved, passing, passing), [x], [x], constants)[0]


def with_backward(x: Tensor, backward: Callable[[Tensor], Tensor], name: str) -> Tensor:
    """Returns `x`, whose gradient at the innermost level alone passes through `backward`."""
    if not x.requires_grad:
        return x
    level = levels.depth()
    result = internals.wrap_for_grad(internals.unwrap_for_grad(x, level), level)
    derivative = attach.Derivative(
        name, (), lambda _, given, __: [None if given[0] is None else backward(given[0])]
    )
    return attach.attach_here(derivative, [x], [result], ())[0]
