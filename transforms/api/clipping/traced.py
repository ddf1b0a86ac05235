"""clipped_grad as plain vmap(grad), for a compiler or an outer transform.

It writes out each sample's gradient, in a form that the compiler's pass turns back into factors;
see NOTE [ Factored tensors ].
"""

import torch
from torch import Tensor

from ...core import internals
from .problem import Clipped, Problem, scale_for, wide


def _rows(gradient: Tensor) -> Tensor:
    rows = gradient.flatten(1) if gradient.dim() > 1 else gradient[:, None]
    return rows.to(wide(rows.dtype))


def _squares(rows: Tensor) -> Tensor:
    return (rows.abs() if rows.is_complex() else rows).square().sum(1)


def clip(problem: Problem) -> Clipped:
    per_sample = torch.func.vmap(
        torch.func.grad_and_value(problem.loss, has_aux=True),
        (None, *problem.in_dims),
        randomness=problem.randomness,
        chunk_size=problem.chunk_size,
    )
    tree, (losses, aux) = per_sample(problem.weights, *problem.batch)
    gradients, bounds = internals.tree_leaves(tree), problem.bounds
    rows = [_rows(gradient) for gradient in gradients]
    parts: list[list[Tensor]] = [[] for _ in bounds.values]
    for row, group in zip(rows, bounds.groups):  # noqa: B905
        parts[group].append(_squares(row).to(losses.device))
    squares = [sum(part[1:], part[0]) for part in parts]
    counts = sum(squares[1:], squares[0]).isfinite()
    if problem.mask is not None:
        counts = counts & problem.mask.to(counts.device)
    scales = [
        torch.where(counts, scale_for(square, bound), 0)
        for square, bound in zip(squares, bounds.values)  # noqa: B905
    ]
    totals = []
    for gradient, row, group in zip(gradients, rows, bounds.groups):  # noqa: B905
        # Zero times an infinity is NaN, so a scale of zero does not drop a sample.
        kept = torch.where(counts.to(row.device)[:, None], row, 0)
        with torch.autocast(row.device.type, enabled=False):
            totals.append((scales[group].to(row) @ kept).view(gradient.shape[1:]))
    return Clipped(totals, losses, aux, [square.sqrt() for square in squares])
