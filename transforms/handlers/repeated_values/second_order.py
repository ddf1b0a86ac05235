"""Gives the results of a decomposition the derivatives of their Taylor polynomial of degree two.

`clusters` and `simple_values` have the polynomials. This module fits them to the two passes, as
NOTE [ Repeated values ] in decompositions.py describes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals, levels
from . import simple_values
from .clusters import Clusters, conditions
from .passes import Mode, Pass, at_level, watched, with_backward
from .refusals import NOT_HERMITIAN, NOT_SMOOTH, OF_VECTORS, THIRD, Refusal, change_of, if_ignored


def _along_a_tangent(
    change: Tensor, clusters: Clusters, inner: Pass, outer: Pass, refusal: Refusal
) -> Tensor:
    """Returns the change of the values, if one of the two derivatives is in forward mode."""

    def tangent_of(x: Tensor) -> Tensor:
        tangent: Any = internals.unpack_dual(x).tangent
        constant: Tensor = tangent.detach()
        return constant

    forward = inner if inner.mode is Mode.FORWARD else outer
    tangent = at_level(forward.level, tangent_of, change)
    is_split = clusters.are_split_by(tangent)
    result = clusters.diagonalizing(tangent).change_of_values(change)

    if inner.mode is Mode.REVERSE:

        def checking(gradient: Tensor) -> Tensor:
            refusal.if_not_smooth(clusters, gradient, is_split)
            return gradient

        return with_backward(result, checking, refusal.name)
    if outer.mode is Mode.FORWARD:
        # Here the function's gradient is never seen, so the values must be truly alike.
        reason = "they are too far apart for forward over forward mode. Use torch.func.hessian"
        refusal.where(clusters.may_be_told_apart() & is_split, reason)
        return result

    # The gradient that reaches the values' tangent is the function's gradient in the values.
    def check(gradient: Tensor, is_split: Tensor, *parts: Tensor) -> None:
        refusal.if_not_smooth(Clusters.from_tensors(parts), gradient, is_split)

    primal, slopes = internals.unpack_dual(result)
    constants = [is_split, *clusters.tensors()]
    slopes = watched(slopes, check, constants, refusal.name)
    dual: Tensor = internals.make_dual(primal, slopes)
    return dual


def _slope(y: Tensor, step: Tensor) -> Tensor:
    """Returns the derivative of each element of `y` in the number `step`.

    One backward pass gives the weighted sum of those derivatives, and a second, in the weights,
    takes that sum apart.
    """
    if not y.requires_grad:
        return torch.zeros_like(y)
    with torch.enable_grad():
        weights = torch.zeros_like(y).requires_grad_()
        (total,) = torch.autograd.grad(y, step, weights, create_graph=True, allow_unused=True)
        if total is None or not total.requires_grad:
            return torch.zeros_like(y)
        return torch.autograd.grad(total, weights, retain_graph=True, materialize_grads=True)[0]


def _by_curvatures(change: Tensor, clusters: Clusters, outer: Pass, refusal: Refusal) -> Tensor:
    """Returns the change of the values, if both derivatives are in reverse mode.

    The values get the term `step * probe`, where `step` is zero. The derivative in `step` of the
    function's gradient then shows the curvatures, which the inner backward pass hands to the terms
    within the clusters in place of that gradient.
    """
    with levels.down_to(outer.level):
        step = torch.zeros((), dtype=clusters.values.dtype, device=change.device).requires_grad_()
    # The backward pass reaches the values first, and leaves here what it finds for the matrix.
    unlike: list[Tensor] = []

    def to_curvatures(gradient: Tensor) -> Tensor:
        told_apart = clusters.are_told_apart_by(gradient.detach())
        try:
            response = at_level(outer.level, lambda y: _slope(y, step), gradient).detach()
        except RuntimeError:
            # The function has no second derivative, but its first must not fail for that.
            if outer.is_certain:
                raise
            response, told_apart = torch.zeros_like(gradient), torch.ones_like(told_apart)
        unlike.append(told_apart)
        return clusters.curvatures(response)

    def check(direction: Tensor, told_apart: Tensor, *parts: Tensor) -> None:
        refusal.where(told_apart & Clusters.from_tensors(parts).are_split_by(direction), NOT_SMOOTH)

    def watching(gradient: Tensor) -> Tensor:
        constants = [unlike.pop(), *clusters.tensors()]
        return watched(gradient, check, constants, refusal.name)

    change = with_backward(change, watching, refusal.name)
    within = with_backward(clusters.change_within_clusters(change), to_curvatures, refusal.name)
    return clusters.change_of_values(change) + within + step * clusters.probe()


def _singular_triples(
    matrix: Tensor, results: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the matrix, transposed if it is wide, and then its factors U, S and V."""
    count = (values := results[1]).shape[-1]
    left, right = results[0][..., :count], results[2].mH[..., :count]
    if matrix.shape[-2] < matrix.shape[-1]:
        return matrix.mH, right, values, left
    return matrix, left, values, right


def to_second_order(
    matrix: Tensor, results: Sequence[Tensor], passes: Sequence[Pass], refusal: Refusal
) -> Tensor:
    """Returns the values among the `results` of svd or eigh, with their first two derivatives."""
    inner, outer = passes[:2]

    def at_inner_level(matrix: Tensor, *results: Tensor) -> Tensor:
        change = change_of(matrix, passes, refusal.message(THIRD))
        if len(results) == 2:
            values, vectors = results
            clusters = Clusters.of(vectors, values, vectors, singular=False)
        else:
            change, left, values, right = _singular_triples(change, results)
            clusters = Clusters.of(left, values, right, singular=True)
        if inner.mode is outer.mode is Mode.REVERSE:
            return values + _by_curvatures(change, clusters, outer, refusal)
        return values + _along_a_tangent(change, clusters, inner, outer, refusal)

    return at_level(inner.level, at_inner_level, matrix, *(t.detach() for t in results))


def can_ignore_repeated(name: str, matrix: Tensor, results: Sequence[Tensor]) -> bool:
    """Whether simple_values.py can differentiate these results, with quotients that are finite."""
    results = [t.detach() for t in results]
    if "svd" in name:
        if matrix.is_complex():
            return False
        values = results[1]
        fails = simple_values.inverse_gaps(values * values).isinf().any(-1)
        if matrix.shape[-2] != matrix.shape[-1]:
            fails = fails | values.reciprocal().isinf()
        return not internals.is_any_true(fails)
    values, vectors = results
    fails = ~simple_values.inverse_gaps(values).isfinite().all(-1) & ("vals" not in name)
    if values.is_complex():
        fails = fails | (conditions(vectors) ** 3 > 1 / torch.finfo(values.dtype).eps)
    return not internals.is_any_true(fails)


def where_simple(
    place: int,
    matrix: Tensor,
    results: Sequence[Tensor],
    is_repeated: Tensor,
    passes: Sequence[Pass],
    refusal: Refusal,
) -> Tensor:
    """Returns `results[place]`, with a second derivative for the values that do not repeat."""

    def of_singular_vectors(change: Tensor, is_repeated: Tensor, *results: Tensor) -> Tensor:
        tall, left, values, right = _singular_triples(change, results)
        both = simple_values.change_of_singular_vectors(tall, left, values, right, is_repeated)
        moves = both[(place == 0) == (change.shape[-2] < change.shape[-1])]
        moves = if_ignored(moves, is_repeated.unsqueeze(-2), passes, refusal, OF_VECTORS)
        # The further vectors of full_matrices=True have no derivative.
        count = results[0].shape[-1] if place == 0 else results[2].shape[-2]
        moves = torch.nn.functional.pad(moves, (0, count - values.shape[-1]))
        return moves if place == 0 else moves.mT

    def of_eigenpairs(change: Tensor, is_repeated: Tensor, values: Tensor, basis: Tensor) -> Tensor:
        if values.is_complex():
            change, reason = basis.inverse() @ change.to(basis.dtype) @ basis, NOT_HERMITIAN
        else:
            change, reason = basis.mH @ ((change + change.mH) / 2) @ basis, OF_VECTORS
        if place == 0:
            moves = simple_values.change_of_eigenvalues(change, values, is_repeated)
            return if_ignored(moves, is_repeated, passes, refusal, reason)
        moves = simple_values.change_of_eigenvectors(change, values, basis, is_repeated)
        return if_ignored(moves, is_repeated.unsqueeze(-2), passes, refusal, reason)

    def at_inner_level(matrix: Tensor, is_repeated: Tensor, *results: Tensor) -> Tensor:
        change = change_of(matrix, passes, refusal.message(THIRD))
        change_of_result = of_singular_vectors if len(results) == 3 else of_eigenpairs
        return results[place] + change_of_result(change, is_repeated, *results)

    constants = [t.detach() for t in results]
    return at_level(passes[0].level, at_inner_level, matrix, is_repeated, *constants)
