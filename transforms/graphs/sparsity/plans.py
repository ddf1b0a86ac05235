"""Computes a Jacobian's entries from one product for each colour. Dynamo traces all of this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...core import levels
from .matrices import Block

if TYPE_CHECKING:
    from .tapes import Recorder

#: Takes the differentiated tensors. Returns the differentiated results, and the tensors of the aux.
FlatFunction = Callable[..., tuple[list[Tensor], list[Tensor]]]


class Plan:
    """How to compute one Jacobian. A probe, which only finds the pattern, has no colours."""

    def __init__(self, forward: int, reverse: int) -> None:
        #: The numbers of jvps and of vjps.
        self.forward, self.reverse = forward, reverse
        #: A colour for each element of the arguments, and of the results.
        self.column_colours: Tensor | None = None
        self.row_colours: Tensor | None = None
        #: For each result in turn, a block for each argument.
        self.blocks: list[Block] = []


#: A probe for each mode. It takes one product, in a direction of all ones.
PROBES = {"forward": Plan(1, 0), "reverse": Plan(0, 1)}


class Products(NamedTuple):
    #: For each mode that the plan uses: the directions, and a matrix of colours by elements.
    directions: list[list[Tensor]]
    matrices: list[Tensor]
    results: list[Tensor]
    aux: list[Tensor]


#: A plan's blocks, the values of each, and the tensors of the aux.
Entries = tuple[list[Block], list[Tensor], list[Tensor]]


def _directions(colours: Tensor | None, count: int, likes: Sequence[Tensor]) -> list[Tensor]:
    """Returns, for each tensor, a direction for each colour with ones at that colour's elements."""
    sizes = [x.numel() for x in likes]
    # The results may have changed their sizes since the plan was made. The tape will show that.
    if colours is None or len(colours) != sum(sizes):
        colours = torch.zeros(sum(sizes), dtype=torch.int32, device=likes[0].device)
    ones = colours == torch.arange(count, dtype=torch.int32, device=colours.device)[:, None]
    parts = ones.split(sizes, 1)
    return [parts[i].to(x.device, x.dtype).view(count, *x.shape) for i, x in enumerate(likes)]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(-1).to(tensors[0].device) for x in tensors])


def _jvps(
    f: FlatFunction, primals: Sequence[Tensor], tangents: list[Tensor]
) -> tuple[list[Tensor], tuple[Tensor, list[Tensor]]]:
    def push(*tangent: Tensor) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        results, pushed, aux = torch.func.jvp(f, tuple(primals), tangent, has_aux=True)  # type: ignore[misc]
        return results, _joined(pushed), aux

    mapped = torch.func.vmap(push, randomness="same")
    results, matrix, aux = levels.over_directions(mapped, *tangents)
    return [y[0] for y in results], (matrix, [x[0] for x in aux])


def _vjps(pull: Callable[..., Sequence[Tensor]], cotangents: list[Tensor]) -> Tensor:
    def row(*cotangent: Tensor) -> Tensor:
        real = _joined(pull(list(cotangent)))
        if not any(v.is_complex() for v in cotangent):
            return real
        turned = [1j * v if v.is_complex() else torch.zeros_like(v) for v in cotangent]
        return real + 1j * _joined(pull(turned))

    matrix: Tensor = torch.func.vmap(row, randomness="same")(*cotangents)
    return matrix


def products(
    f: FlatFunction, primals: Sequence[Tensor], plan: Plan, recorder: Recorder | None = None
) -> Products:
    """Runs the function once, and takes the plan's jvps and vjps."""
    directions, matrices = [], []
    if plan.forward:
        directions.append(_directions(plan.column_colours, plan.forward, primals))
        if recorder is not None:
            recorder.begin("forward", directions[0])

    def run(*given: Tensor) -> tuple[list[Tensor], tuple[Tensor | tuple[()], list[Tensor]]]:
        if plan.forward:
            return _jvps(f, given, directions[0])
        results, aux = f(*given)
        return results, ((), aux)

    # With gradients on, the tape can tell the calls that the function makes under its own no_grad.
    with torch.enable_grad():
        if plan.reverse:
            results, pull, (pushed, aux) = torch.func.vjp(run, *primals, has_aux=True)  # type: ignore[misc]
        else:
            results, (pushed, aux) = run(*primals)
    if plan.forward:
        matrices.append(pushed)
        if recorder is not None:
            recorder.end("forward", pushed)
    if plan.reverse:
        directions.append(_directions(plan.row_colours, plan.reverse, results))
        if recorder is not None:
            recorder.begin("reverse", directions[-1])
        matrices.append(_vjps(pull, directions[-1]))
        if recorder is not None:
            recorder.end("reverse", matrices[-1])
    return Products(directions, matrices, results, aux)


def entries(found: Products, primals: Sequence[Tensor], plan: Plan) -> Entries:
    """Gathers the values of each block from the products."""
    flat = found.matrices[0].reshape(-1) if len(found.matrices) == 1 else _joined(found.matrices)
    values = []
    for i, block in enumerate(plan.blocks):
        y, x = found.results[i // len(primals)], primals[i % len(primals)]
        taken = (flat if y.is_complex() else flat.real)[block.places].flatten()
        values.append(taken.to(torch.promote_types(x.dtype, y.dtype)))
    # Under no_grad, a copy drops the history that the function has recorded all the same.
    aux = found.aux if torch.is_grad_enabled() else [x.clone() for x in found.aux]
    return plan.blocks, values, aux
