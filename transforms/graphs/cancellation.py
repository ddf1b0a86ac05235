"""Checks, each time that a result is computed from factors, that it has kept its digits.

NOTE [ Cancellation among factors ]
Let a sample's gradient be g = Σₜ aₜ bₜᵀ, and D = Σₜ |aₜ|² |bₜ|². Multiplied out, |g|² is a sum over
two Gram matrices, whose rounding error is about ε D. Where the products cancel, as when two inputs
share one large feature, that error exceeds |g|², and clipping by this norm would break its bound.
Likewise a weighted sum of gradients has an error of about ε √D, which the norms do not cover.

So the graph also computes D, from the factors' own norms, and accepts a sum of squares only if it
is not much smaller. Any other result is computed again by `recomputation`, which writes gradients
out as eager code does. The check is made on the data, and so holds in float64 as in the half types.

The square of one factor may also overflow or underflow where g does not. No partial product exceeds
H, the product of those squared norms of the factors that are above 1, and one that has underflowed
is later multiplied by at most H. So H must be finite, and the result above H times the smallest
normal number, unless that is about where the squares of g's own elements underflow.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from . import recomputation
from .contraction import (
    Evaluator,
    Value,
    Writer,
    count,
    in_cheapest_order,
    in_program_order,
    summed,
    value_of,
)
from .factors import (
    Expression,
    Factor,
    Indices,
    Number,
    Plus,
    Product,
    Seed,
    Square,
    Sum,
    Term,
    Total,
    Unsupported,
    children,
    free_indices,
    leaves,
    rebuilt,
    terms_of,
    union,
    walk,
    without_outer_sums,
)

aten = torch.ops.aten

#: How many times D may exceed the square of a result. At these limits the relative error of a
#: norm, and that of a weighted sum, is about 8 ε.
_LOSS_IN_SQUARES, _LOSS_IN_SUMS = 16, 64
#: How many times larger a result may be when our squares underflow than when eager's do. Without
#: this margin, every gradient that is exactly zero would be computed again.
_LOSS_IN_RANGE = 1024


def _degree(x: Expression) -> int:
    """Counts how many sums or gradients are multiplied with each other."""
    degrees = [_degree(child) for child in children(x)]
    if isinstance(x, Plus | Total | Seed):
        return max(1, *degrees)
    return sum(degrees) * (2 if isinstance(x, Square) else 1)


def _can_cancel(x: Expression) -> bool:
    return any(isinstance(part, Plus | Total) for part in walk(x))


def _absolute(x: Expression) -> Expression:
    if isinstance(x, Factor):
        return replace(x, steps=(*x.steps, ("abs",)))
    return replace(x, scale=abs(x.scale)) if isinstance(x, Number) else x


def _squared(x: Expression) -> Expression:
    if isinstance(x, Factor) and not x.hot:
        return replace(x, steps=(*x.steps, ("square",)))
    return Number(x.scale * x.scale, x.divisor * x.divisor) if isinstance(x, Number) else x


def _without_weights(x: Expression) -> tuple[Expression, list[Expression]]:
    """Takes off the plain tensors and numbers that an expression is multiplied by."""
    if isinstance(x, Product):
        for core, weight in (x.left, x.right), (x.right, x.left):
            if not _degree(weight):
                core, weights = _without_weights(core)
                return core, [*weights, weight]
    return x, []


def _sides(
    x: Expression, weights: list[Expression]
) -> Iterator[tuple[Expression, list[Expression]]]:
    """Yields each of two gradients that are multiplied, with all the weights on their product.

    By Cauchy and Schwarz the product is accurate if the weighted norms of both its sides are.
    """
    x, more = _without_weights(x)
    if _degree(x) != 2:
        raise Unsupported
    if isinstance(x, Product | Square):
        left, right = (x.left, x.right) if isinstance(x, Product) else (x.part, x.part)
        (left, on_left), (right, on_right) = _without_weights(left), _without_weights(right)
        for side in [left] if right is left else [left, right]:
            yield side, [*weights, *more, *on_left, *on_right]
    else:
        for child in children(x):
            yield from _sides(child, [*weights, *more])


def _ceiling(term: Term, kept: Indices, w: Evaluator) -> Any:
    """Returns H for one term of D."""
    ceiling: Any = max(1, term.scale)
    for place, factor in enumerate(term.factors):
        others = term.factors[:place] + term.factors[place + 1 :]
        if not factor.hot:
            # D takes the first of these two sums too, so the factor is read only once.
            rows = summed(value_of(factor), union(kept, *map(free_indices, others)))
            ceiling = aten.clamp_min.default(summed(rows, ()).make(w), 1) * ceiling
    return ceiling


class _Check(NamedTuple):
    #: The sum of squares that is judged, the terms of its D, and D itself if they can cancel.
    squares: Value
    terms: list[Term]
    magnitude: Value | None
    allowed_loss: int
    #: How many squares eager code would add up for each element of `squares`.
    length: int

    def fails(self, w: Evaluator, along: Indices) -> Any:
        """Returns a mask with the indices `along`. Comparisons with NaN make it true."""
        kept, tiny = self.squares.indices, torch.finfo(w.dtype).tiny
        groups = [*zip(kept)]
        squares = w.grouped(self.squares, groups)
        ceiling = functools.reduce(operator.add, (_ceiling(t, kept, w) for t in self.terms))
        needed = (ceiling - float(_LOSS_IN_RANGE * self.length)) * tiny
        if self.magnitude:
            needed = needed + w.grouped(self.magnitude, groups) / self.allowed_loss
        failed = ~((squares >= needed) & (squares >= 0) & (ceiling < torch.inf))
        return w.grouped(summed(Value(lambda _: failed, kept), along), [along]) > 0


def _check_of_side(side: Expression, weights: list[Expression], result: Indices) -> _Check:
    weights = [rebuilt(weight, _absolute) for weight in weights]
    exact, apart = (
        functools.reduce(Product, weights, x) for x in (Square(side), rebuilt(side, _squared))
    )
    kept, terms = tuple(i for i in result if i in free_indices(exact)), terms_of(apart)
    magnitude = in_cheapest_order(terms, kept) if _can_cancel(side) else None
    length = count(i for i in free_indices(exact) if i not in kept)
    return _Check(
        in_cheapest_order(terms_of(exact), kept), terms, magnitude, _LOSS_IN_SQUARES, length
    )


def _checks(piece: Sum, fast: Value) -> list[_Check]:
    x = piece.expression
    if _degree(x) > 1:
        return [_check_of_side(*found, piece.indices) for found in _sides(x, [])]
    if not _can_cancel(without_outer_sums(x)):
        # Each element of each gradient is a single product, which eager code rounds just as much.
        return []
    terms = terms_of(rebuilt(x, _squared))
    squares, magnitude = summed(fast.then(aten.square.default), ()), in_cheapest_order(terms, ())
    return [_Check(squares, terms, magnitude, _LOSS_IN_SUMS, count(piece.indices))]


def checked(piece: Sum) -> Callable[[Writer], Any]:
    """Plans the computation of a piece with its checks, or raises Unsupported."""
    if not any(term.seeds for term in piece.terms):
        value, checks = in_program_order(piece.expression), []
    else:
        value = in_cheapest_order(piece.terms, piece.indices)
        checks = _checks(piece, value)

    def write(w: Writer) -> Any:
        result = w.grouped(value, [*zip(piece.indices)])
        if checks:
            along = tuple(i for i in recomputation.slicing_index(piece) if i in piece.indices)
            failed = functools.reduce(operator.or_, (check.fails(w, along) for check in checks))
            result = recomputation.where_failed(failed, piece, result, w)
        return w.shaped(result, map(leaves, piece.dims))

    return write
