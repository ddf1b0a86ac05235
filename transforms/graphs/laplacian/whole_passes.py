"""The Laplacian from two backward passes through the whole graph, as plain autograd would take it.

It costs a Hessian for each element of the result. It serves where a gradient is changed on its way
back, by a hook or by a backward that is not linear, since no Jacobian describes that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core import levels
from .steps import Edge, edge_of, pull_back, untracked


def _flat_gradient(y: Tensor, seed: Tensor, inputs: Sequence[Tensor], edges: list[Edge]) -> Tensor:
    found = pull_back([y], [seed], edges) if y.requires_grad else [None] * len(edges)
    pairs = zip(found, inputs, strict=True)
    return torch.cat([(torch.zeros_like(x) if g is None else g).flatten() for g, x in pairs])


def derivatives(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """Returns each output's Laplacian, and its gradient in all inputs as [inputs, ...]."""
    edges = list(map(edge_of, inputs))

    def of_number(y: Tensor) -> Tensor:
        """Returns the Laplacian, followed by the gradient."""
        if y.is_complex():
            return torch.complex(of_number(y.real), of_number(y.imag))
        gradient = _flat_gradient(y, torch.ones_like(y), inputs, edges)
        basis = torch.eye(len(gradient), dtype=gradient.dtype, device=gradient.device)
        rows = torch.func.vmap(lambda seed: _flat_gradient(gradient, seed, inputs, edges))
        laplacian = levels.over_directions(rows, basis).diagonal().sum(0, keepdim=True)
        return untracked(torch.cat([laplacian, gradient])).to(y)

    found = [
        torch.stack(list(map(of_number, y.flatten())), -1).reshape(-1, *y.shape) for y in outputs
    ]
    return [rows[0] for rows in found], [rows[1:] for rows in found]
