"""Forward mode for a function that has only a backward.

A backward is linear in its cotangents, so differentiating it in those gives the tangents.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import internals
from ..core.batch_dims import Tensors
from . import nested_passes

#: Takes the saved tensors, the outputs' cotangents, and which inputs want a gradient. Returns the
#: inputs' gradients. In all these sequences None stands for zeros.
Backward = Callable[[Sequence[Tensor], Tensors, Sequence[bool]], Tensors]
#: Takes the saved tensors and the inputs' tangents, and returns the outputs' tangents.
Forward = Callable[[Sequence[Tensor], Tensors], Tensors]


def transposed(
    backward: Backward,
    saved: Sequence[Tensor],
    tangents: Tensors,
    outputs: Sequence[Tensor],
    keep_graph: bool,
) -> Tensors:
    """Returns the outputs' tangents, as the derivative of the backward in its cotangents."""
    wanted = [t is not None for t in tangents]
    with torch.enable_grad():
        seeds = [torch.zeros_like(y) for y in outputs]
        for seed in seeds:
            seed.requires_grad = True
        pairs = zip(backward(saved, seeds, wanted), tangents, strict=True)
    linear, cut_off, of_seeds = [], [], set(map(id, seeds))
    for i, (gradient, tangent) in enumerate(pairs):
        if gradient is None or tangent is None:
            continue
        if of_seeds.isdisjoint(map(id, nested_passes.leaves_of([gradient]))):
            cut_off.append(i)
        else:
            linear.append((gradient, tangent))
    if cut_off:
        # Such a gradient is either zero, or computed from the cotangent behind autograd's back.
        probe: Any = backward(saved, [torch.ones_like(y) for y in outputs], wanted)
        if any(internals.is_any_true(probe[i].ne(0)) for i in cut_off):
            raise RuntimeError("its backward hides the incoming gradient from autograd")
    if not linear:
        return [None] * len(outputs)
    gradients, weights = zip(*linear, strict=True)
    return torch.autograd.grad(
        gradients, seeds, weights, retain_graph=True, create_graph=keep_graph, allow_unused=True
    )


def by_rows(backward: Backward, outputs: Sequence[Tensor]) -> Forward:
    """Returns a slow forward mode, which runs the backward once for each row of the Jacobian."""
    shapes = [(y.shape, y.dtype, y.device) for y in outputs]

    def forward(saved: Sequence[Tensor], tangents: Tensors) -> Tensors:
        def slope(output: int, element: int, unit: complex) -> Tensor:
            shape, dtype, device = shapes[output]
            seed = torch.zeros(shape.numel(), dtype=dtype, device=device)
            seed[element].fill_(unit)
            seeds = [seed.view(shape) if i == output else None for i in range(len(shapes))]
            row = backward(saved, seeds, [t is not None for t in tangents])
            pairs = zip(row, tangents, strict=True)
            terms = [(g.conj() * t).sum().real for g, t in pairs if g is not None and t is not None]
            return unit * sum(terms, seed.new_zeros(()))

        results = []
        for i, (shape, dtype, _) in enumerate(shapes):
            units = (1, 1j) if dtype.is_complex else (1,)
            slopes: Any = [sum(slope(i, k, u) for u in units) for k in range(shape.numel())]
            results.append(torch.stack(slopes).view(shape).to(dtype) if slopes else None)
        return results

    return forward
