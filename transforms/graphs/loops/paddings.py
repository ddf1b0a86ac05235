"""Turns the gradients of a tensor's slices into one concatenation.

Autograd pads each slice's gradient with zeros and adds them up, as for the gates of a cell.
Inductor would compute that with a mask on every load.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .loop import Step, Values
from .step_graphs import StepGraph

aten = torch.ops.aten


class _Padded:
    """A sum of pieces, each of which is zero outside a range of one dim."""

    def __init__(self, dim: int, size: int, pieces: list["_Piece"]) -> None:
        self.dim, self.size, self.pieces = dim, size, pieces

    @functools.cached_property
    def dense(self) -> Tensor:
        dim, model = self.dim, self.pieces[0].values
        ends = sorted({0, self.size, *(x for piece in self.pieces for x in piece[:2])})
        parts = []
        for start, stop in itertools.pairwise(ends):
            terms = [
                piece.values.narrow(dim, start - piece.start, stop - start)
                for piece in self.pieces
                if piece.start <= start < piece.stop
            ]
            shape = *model.shape[:dim], stop - start, *model.shape[dim + 1 :]
            parts.append(functools.reduce(torch.add, terms) if terms else model.new_zeros(shape))
        return torch.cat(parts, dim)


class _Piece(NamedTuple):
    start: int
    stop: int
    values: Tensor


def _dense(x: Any) -> Any:
    return x.dense if isinstance(x, _Padded) else x


def _slice_backward(values: Tensor, shape: list[int], dim: int, *bounds: int) -> _Padded | None:
    dim %= len(shape)
    if not all(isinstance(x, int) for x in (shape[dim], *bounds)):
        return None
    start, stop, step = slice(*bounds).indices(shape[dim])
    is_simple = step == 1 and start < stop and values.dim() == len(shape)
    return _Padded(dim, shape[dim], [_Piece(start, stop, values)]) if is_simple else None


def _add(a: object, b: object) -> _Padded | None:
    if not isinstance(a, _Padded) or not isinstance(b, _Padded):
        return None
    kinds = {(x.dim, x.size, x.pieces[0].values.dim(), x.pieces[0].values.dtype) for x in (a, b)}
    others = {str(x.pieces[0].values.select(x.dim, 0).shape) for x in (a, b)}
    return _Padded(a.dim, a.size, a.pieces + b.pieces) if len(kinds) == len(others) == 1 else None


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is aten.add.Tensor and not kwargs and (padded := _add(*args)):
            return padded
        args, kwargs = fx.node.map_aggregate((args, kwargs), _dense)
        if target is aten.slice_backward.default and (padded := _slice_backward(*args)):
            return padded
        return target(*args, **kwargs)


def with_concatenations(step: StepGraph) -> Step:
    def run(operands: Values) -> Values:
        return step.outputs.like(map(_dense, _Interpreter(step.module).run(*operands)))

    return run
