"""Computes a Jacobian's entries from one product for each colour. Dynamo traces all of this."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core.type_names import Function
from .matrices import Block

#: Takes the differentiated tensors. Returns the differentiated results, and the tensors of the aux.
FlatFunction = Callable[..., tuple[list[Tensor], list[Tensor]]]
#: A plan's blocks, the values of each, and the tensors of the aux.
Entries = tuple[list[Block], list[Tensor], list[Tensor]]


class Plan:
    """How to compute one Jacobian."""

    def __init__(self, forward: int, reverse: int) -> None:
        #: The numbers of jvps and of vjps.
        self.forward, self.reverse = forward, reverse
        #: A colour for each element of the arguments, and of the results, if that mode is used.
        self.column_colours: Tensor | None = None
        self.row_colours: Tensor | None = None
        #: For each result in turn, a block for each argument.
        self.blocks: list[Block] = []


class Run:
    """One call of the function, with its pullback. `vjp` must behave as torch.func's does."""

    def __init__(self, f: FlatFunction, primals: Sequence[Tensor], vjp: Function) -> None:
        self.primals, self.vjp = primals, vjp
        self.results, self.pull, self.aux = vjp(f, *primals, has_aux=True)

    def ones(self) -> list[Tensor]:
        """Returns a cotangent for each result, which no vmap maps."""
        return [torch.ones(y.shape, dtype=y.dtype, device=y.device) for y in self.results]

    def probe(self, cotangents: list[Tensor]) -> Tensor:
        # With gradients on, the tape can tell whether autograd could transpose each call.
        with torch.enable_grad():
            gradients = self.pull(cotangents)
            if any(x.layout != torch.strided for x in gradients):
                raise RuntimeError(
                    "A sparse Jacobian needs dense gradients, so leave out `sparse=True`."
                )
            return _joined(gradients)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flat = [x.reshape(-1).to(tensors[0].device) for x in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def _directions(colours: Tensor, count: int, likes: Sequence[Tensor]) -> list[Tensor]:
    """Returns, for each tensor, a direction for each colour with ones at that colour's elements."""
    ones = colours == torch.arange(count, dtype=torch.int32, device=colours.device)[:, None]
    parts = ones.split([x.numel() for x in likes], 1)
    return [parts[i].to(x.device, x.dtype).view(count, *x.shape) for i, x in enumerate(likes)]


def _jvps(run: Run, tangents: list[Tensor]) -> Tensor:
    def pull(*cotangents: Tensor) -> list[Tensor]:
        return list(run.pull(list(cotangents)))

    push = run.vjp(pull, *run.ones())[1]

    def column(*tangent: Tensor) -> Tensor:
        return _joined(push(list(tangent)))

    matrix: Tensor = torch.func.vmap(column, randomness="same")(*tangents)
    return matrix


def _vjps(run: Run, cotangents: list[Tensor]) -> Tensor:
    def row(*cotangent: Tensor) -> Tensor:
        real = _joined(run.pull(list(cotangent)))
        if not any(v.is_complex() for v in cotangent):
            return real
        turned = [1j * v if v.is_complex() else torch.zeros_like(v) for v in cotangent]
        return real + 1j * _joined(run.pull(turned))

    matrix: Tensor = torch.func.vmap(row, randomness="same")(*cotangents)
    return matrix


def entries(run: Run, plan: Plan) -> Entries:
    """Takes the plan's jvps and vjps, and gathers the values of each block from them."""
    products, width = [], len(run.primals)
    if plan.column_colours is not None:
        products.append(_jvps(run, _directions(plan.column_colours, plan.forward, run.primals)))
    if plan.row_colours is not None:
        products.append(_vjps(run, _directions(plan.row_colours, plan.reverse, run.results)))
    flat, values = _joined(products), []
    for i, block in enumerate(plan.blocks):
        y, x = run.results[i // width], run.primals[i % width]
        taken = (flat if y.is_complex() else flat.real)[block.places].flatten()
        values.append(taken.to(torch.promote_types(x.dtype, y.dtype)))
    return plan.blocks, values, run.aux
