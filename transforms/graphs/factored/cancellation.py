"""Checks, each time that a result is computed from factors, that it is accurate.

NOTE [ Cancellation among factors ]
Let a sample's gradient be g = Σₜ aₜ bₜᵀ, and its magnitude D = Σₜ |aₜ|² |bₜ|². Multiplied out, |g|²
is a sum over two Gram matrices, whose rounding error is about ε D. Where the products cancel, as
when two inputs share one large feature, that error exceeds |g|², and clipping by this norm would
break its bound. Likewise a weighted sum of gradients has an error of about ε √D.

So the graph also computes D, from the factors' own norms, and accepts a sum of squares only if it
is not much smaller. Any other result is computed again by `recomputation`, which writes gradients
out as eager code does. The check is made on the data, and so holds in float64 as in the half types.

The square of one factor may also overflow or underflow where g does not. No partial product exceeds
H, the product of those squared norms of the factors that are above 1, and one that has underflowed
is later multiplied by at most H. So H must be finite, and the result above H times the smallest
normal number, unless that is about where the squares of g's own elements underflow.

H also bounds the square of every element of g. So `nan_to_num(g)` is g, and `g.isnan()` is false,
wherever H is finite, and only the other samples are written out.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from . import recomputation
from .algebra import (
    Deferred,
    Expression,
    Factor,
    Indices,
    Masked,
    NanToNum,
    Number,
    Piece,
    Plus,
    Product,
    Square,
    Step,
    SumOver,
    Term,
    Unsupported,
    children,
    finest,
    free_indices,
    rebuilt,
    terms_of,
    union,
    walk,
    without_outer_sums,
)
from .contraction import (
    Evaluator,
    GraphWriter,
    Plan,
    count,
    in_cheapest_order,
    in_program_order,
    one_dim_each,
    reading,
    summed,
)

#: How many times D may exceed the square of a result. At these limits the relative error of a
#: norm, and that of a weighted sum, is about 8 ε.
_LOSS_IN_SQUARES, _LOSS_IN_SUMS = 16, 64
#: How many times larger a result may be when our squares underflow than when eager's do. Without
#: this margin, every gradient that is exactly zero would be computed again.
_LOSS_IN_RANGE = 1024


def _degree(x: Expression) -> int:
    """Counts the gradients or sums that are multiplied: 0 for a weight, 1 for g, and 2 for g²."""
    degrees = [_degree(child) for child in children(x)]
    if isinstance(x, Plus | SumOver | Deferred):
        return max(1, *degrees)
    return sum(degrees) * (2 if isinstance(x, Square) else 1)


def _can_cancel(x: Expression) -> bool:
    return any(isinstance(part, Plus | SumOver) for part in walk(x))


def _absolute_leaf(x: Expression) -> Expression:
    if isinstance(x, Factor):
        return x.then(Step("abs"))
    return replace(x, scale=abs(x.scale)) if isinstance(x, Number) else x


def _squared_leaf(x: Expression) -> Expression:
    """Squares a factor or a number. Doing that to all leaves of g, and summing, gives D."""
    if isinstance(x, Factor) and not x.one_hot:
        return x.then(Step("square"))
    return Number(x.scale * x.scale, x.divisor * x.divisor) if isinstance(x, Number) else x


def _without_weights(x: Expression) -> tuple[Expression, list[Expression]]:
    """Separates an expression from its weights: the plain tensors and numbers that multiply it."""
    if isinstance(x, Product | Masked):
        for core, weight in (x.left, x.right), (x.right, x.left):
            if not _degree(weight):
                core, weights = _without_weights(core)
                return core, [*weights, weight]
    return x, []


def _multiplied_gradients(
    x: Expression, weights: list[Expression]
) -> Iterator[tuple[Expression, list[Expression]]]:
    """Yields both gradients of each inner product in `x`, with all the weights on that product.

    By Cauchy and Schwarz, the product is accurate if the weighted norms of both gradients are.
    """
    x, more = _without_weights(x)
    if _degree(x) != 2:
        raise Unsupported
    if isinstance(x, Product | Square):
        left, right = (x.left, x.right) if isinstance(x, Product) else (x.part, x.part)
        (left, on_left), (right, on_right) = _without_weights(left), _without_weights(right)
        for gradient in [left] if right is left else [left, right]:
            yield gradient, [*weights, *more, *on_left, *on_right]
    else:
        for child in children(x):
            yield from _multiplied_gradients(child, [*weights, *more])


def _ceiling(terms: list[Term], kept: Indices, along: Indices, ev: Evaluator) -> Tensor:
    """Returns H, for each position along that index, with a dimension for each of `kept`."""

    def of_term(term: Term) -> Tensor:
        squared_norms = []
        for place, factor in enumerate(term.factors):
            others = term.factors[:place] + term.factors[place + 1 :]
            if not factor.one_hot:
                # `rows` is also a node of D, so the factor is read only once.
                rows = summed(reading(factor), union(kept, *map(free_indices, others)))
                total = summed(rows, tuple(i for i in along if i in kept))
                squared_norms.append(ev.run(total, one_dim_each(kept)).clamp_min(1))
        return functools.reduce(torch.mul, squared_norms) * max(1, term.scale)

    return functools.reduce(torch.add, map(of_term, terms))


class _IsFinite(NamedTuple):
    """The check that a gradient has no element that `nan_to_num` or a mask would have to mend."""

    gradient: Expression
    limit: float = math.inf

    def fails(self, ev: Evaluator, along: Indices) -> Tensor:
        terms = terms_of(rebuilt(self.gradient, _squared_leaf))
        ceiling = _ceiling(terms, along, along, ev) * len(terms)
        highest = min(self.limit * self.limit, torch.finfo(ev.dtype).max)
        return ~(ceiling <= highest).reshape(-1).expand(ev.shape([along]))


class _Check(NamedTuple):
    #: The sum of squares whose accuracy is in question.
    squares: Plan
    #: The terms of its D, and D itself if they can cancel.
    terms: list[Term]
    magnitude: Plan | None
    allowed_loss: int
    #: How many squares eager code would add up for each element of `squares`.
    length: int
    #: Whether a NaN in a factor is sure to be in the true result, as it is in the one from factors.
    passes_nan_on: bool = False

    def fails(self, ev: Evaluator, along: Indices) -> Tensor:
        """Returns a mask with the indices `along`, true where the result is inaccurate or NaN."""
        kept, tiny = self.squares.indices, torch.finfo(ev.dtype).tiny
        squares = ev.run(self.squares, one_dim_each(kept))
        ceiling = _ceiling(self.terms, kept, along, ev)
        needed = (ceiling - float(_LOSS_IN_RANGE * self.length)) * tiny
        if self.magnitude:
            needed = needed + ev.run(self.magnitude, one_dim_each(kept)) / self.allowed_loss
        failed = ~((squares >= needed) & (squares >= 0) & (ceiling < torch.inf))
        if self.passes_nan_on and kept == along:
            failed = failed & ~ceiling.isnan()
        return ev.run(summed(Plan(lambda _: failed, kept), along), [along]) > 0


def _check_of_norm(gradient: Expression, weights: list[Expression], result: Indices) -> _Check:
    weights = [rebuilt(weight, _absolute_leaf) for weight in weights]

    def weighted(x: Expression) -> Expression:
        return functools.reduce(Product, weights, x)

    square, terms = weighted(Square(gradient)), terms_of(weighted(rebuilt(gradient, _squared_leaf)))
    kept = tuple(i for i in result if i in free_indices(square))
    magnitude = in_cheapest_order(terms, kept) if _can_cancel(gradient) else None
    length = count(i for i in free_indices(square) if i not in kept)
    squares = in_cheapest_order(terms_of(square), kept)
    return _Check(squares, terms, magnitude, _LOSS_IN_SQUARES, length, kept == result)


def _checks(piece: Piece, from_factors: Plan) -> list[_Check]:
    x = piece.expression
    if _degree(x) > 1:
        return [_check_of_norm(*found, piece.indices) for found in _multiplied_gradients(x, [])]
    if not _can_cancel(without_outer_sums(x)):
        # Each element of each gradient is a single product, which eager code rounds just as much.
        return []
    terms = terms_of(rebuilt(x, _squared_leaf))
    squares, magnitude = summed(from_factors.then(torch.square), ()), in_cheapest_order(terms, ())
    return [_Check(squares, terms, magnitude, _LOSS_IN_SUMS, count(piece.indices))]


def _checks_of_finiteness(x: Expression) -> Iterator[_IsFinite]:
    for part in walk(x):
        if isinstance(part, Masked):
            yield _IsFinite(part.left)
        elif isinstance(part, NanToNum):
            yield _IsFinite(part.part, part.limit)


def _zeros(piece: Piece) -> Plan:
    def make(ev: Evaluator) -> Tensor:
        like = ev.source_of(piece.terms[0].factors[0])
        return like.new_zeros(ev.shape(one_dim_each(piece.indices)), dtype=ev.dtype)

    return Plan(make, piece.indices)


def plan_with_checks(piece: Piece) -> Callable[[GraphWriter, torch.dtype], Tensor]:
    """Returns a function that adds the nodes for a piece and its checks, or raises Unsupported.

    That function also takes the result's dtype. If it is wider than the writer's, it holds a result
    that overflows in the writer's and is computed again.
    """
    x = piece.expression
    checks: list[_Check | _IsFinite] = [*_checks_of_finiteness(x)]
    if not any(term.deferred for term in piece.terms):
        plan, checks = in_program_order(x), []
    elif any(isinstance(part, NanToNum) and part.is_count for part in walk(x)):
        plan = _zeros(piece)
    else:
        plan = in_cheapest_order(piece.terms, piece.indices)
        checks += _checks(piece, plan)

    def write(writer: GraphWriter, dtype: torch.dtype) -> Tensor:
        result = writer.run(plan, one_dim_each(piece.indices)).to(dtype)
        if checks:
            along = tuple(i for i in recomputation.slicing_index(piece) if i in piece.indices)
            failed = functools.reduce(operator.or_, (c.fails(writer, along) for c in checks))
            result = recomputation.where_failed(failed, piece, result, writer)
        return result.reshape(writer.shape(map(finest, piece.dims)))

    return write
