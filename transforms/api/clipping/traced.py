"""clipped_grad as plain vmap(grad), for a compiler or an outer transform.

It writes out each sample's gradient, in a form that the compiler's pass turns back into factors;
see NOTE [ Factored tensors ]. The form has no matmul, which autocast or TF32 would round.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...core import internals
from .problem import Clipped, Problem, changed, chunks_of, scale_for, wide


def _rows(gradient: Tensor) -> Tensor:
    rows = gradient.flatten(1) if gradient.dim() > 1 else gradient[:, None]
    return rows.to(wide(rows.dtype))


def _squares(rows: Tensor) -> Tensor:
    """Returns each row's squared norm in float64, where that of a large one does not overflow."""
    widest = torch.promote_types(rows.dtype, torch.float64)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=widest)
    # With this cast the pass may multiply the factors in float32; see `rewrite._working_dtype`.
    return (norms if rows.dtype == widest else norms.float().double()).square()


def _clip_at_once(problem: Problem) -> Clipped:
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
    roots = [
        torch.where(counts, scale_for(torch.where(counts, square, 0), bound).sqrt(), 0)
        for square, bound in zip(squares, bounds.values)  # noqa: B905
    ]
    totals = []
    for gradient, row, group in zip(gradients, rows, bounds.groups):  # noqa: B905
        # Zero times an infinity is NaN, so a scale of zero does not drop a sample.
        kept = torch.where(counts.to(row.device)[:, None], row, 0)
        # The root of the scale is a normal number of float32, even if the scale is not.
        root = roots[group].to(row)[:, None]
        totals.append((root * (root * kept)).sum(0).view(gradient.shape[1:]))
    return Clipped(totals, losses, aux, [square.sqrt() for square in squares])


def joined(chunks: Iterable[Clipped]) -> Clipped:
    """Adds up the chunks' totals as they come, and concatenates what is for each sample."""
    totals: list[Tensor] = []
    others = []
    for chunk in chunks:
        totals = [a + b for a, b in zip(totals, chunk.totals)] if totals else chunk.totals  # noqa: B905
        others.append((chunk.losses, chunk.aux, chunk.norms))
        del chunk
    if len(others) == 1:
        return Clipped(totals, *others[0])
    return Clipped(totals, *internals.tree_map(lambda *parts: torch.cat(parts), *others))


def clip(problem: Problem) -> Clipped:
    if problem.chunk_size is None:
        return _clip_at_once(problem)
    if problem.randomness == "same":
        # Only vmap's own chunks can share their random numbers, and Dynamo cannot trace those.
        is_traced = torch.compiler.is_dynamo_compiling()
        return _clip_at_once(changed(problem, chunk_size=None) if is_traced else problem)
    chunks = [changed(chunk, chunk_size=None) for chunk, _ in chunks_of(problem)]
    return joined([_clip_at_once(chunk) for chunk in chunks])
