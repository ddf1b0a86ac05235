"""A tensor kept as a sum of products of smaller ones, and the algebra that keeps it so.

As in einsum, a term multiplies its factors, and sums over the indices that no dimension has. A
dimension is a run of indices, so that a reshape only regroups them. Nothing here touches a graph.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

#: An int or a SymInt.
Size = Any

_MOST_TERMS, _MOST_FACTORS = 64, 7


class Unsupported(Exception):
    """The result cannot be kept as factors."""


def same(a: Size, b: Size) -> bool:
    """For every shape that the graph takes."""
    return bool(statically_known_true(a == b))


def _divides(a: Size, b: Size) -> bool:
    return same(b % a, 0)


class Index:
    def __init__(self, size: Size, can_split: bool = True) -> None:
        self.size, self.can_split = size, can_split
        #: Once a reshape has split it.
        self.parts: tuple[Index, ...] = ()


Indices = tuple[Index, ...]


def leaves(indices: Iterable[Index]) -> Indices:
    found: Indices = ()
    for index in indices:
        found += leaves(index.parts) if index.parts else () if same(index.size, 1) else (index,)
    return found


def extent(indices: Iterable[Index]) -> Size:
    return math.prod(index.size for index in indices)


def _split(index: Index, first: Size) -> Indices:
    if not index.can_split or not _divides(first, index.size):
        raise Unsupported
    index.parts = Index(first), Index(index.size // first)
    return index.parts


def regroup(indices: Iterable[Index], sizes: Sequence[Size]) -> tuple[Indices, ...]:
    pending, groups = list(leaves(indices)), []
    for size in sizes:
        group: Indices = ()
        while not same(missing := size // extent(group), 1):
            if not pending:
                raise Unsupported
            if not _divides(pending[0].size, missing):
                pending[:1] = _split(pending[0], missing)
            group += (pending.pop(0),)
        groups.append(group)
    if pending:
        raise Unsupported
    return tuple(groups)


def _match(a: Indices, b: Indices) -> dict[Index, Index]:
    """Splits two runs of the same extent until they are alike. Gives a's index for each of b's."""
    while True:
        a, b = leaves(a), leaves(b)
        pairs = [(x, y) for x, y in zip(a, b, strict=False) if not same(x.size, y.size)]
        if not pairs:
            return dict(zip(b, a, strict=True))
        x, y = pairs[0]
        _split(*((y, x.size) if _divides(x.size, y.size) else (x, y.size)))


@dataclass(frozen=True)
class Factor:
    """A node's value after some steps, each the name of an operator and its further arguments."""

    node: Any
    indices: Indices
    steps: tuple[tuple[Any, ...], ...] = ()
    #: If given, the values are positions along this index, and the factor is one there, else zero.
    hot: Index | None = None


@dataclass(frozen=True)
class Term:
    factors: tuple[Factor, ...]
    #: The nodes whose products it stands for.
    seeds: frozenset[Any] = frozenset()
    scale: float = 1
    divisor: Size = 1

    def renamed(self, names: dict[Index, Index]) -> "Term":
        """The indices that are not named become new ones."""
        names = dict(names)

        def rename(index: Index) -> Index:
            return names.setdefault(index, Index(index.size, index.can_split))

        factors = (
            replace(f, indices=tuple(map(rename, leaves(f.indices))), hot=f.hot and rename(f.hot))
            for f in self.factors
        )
        return replace(self, factors=tuple(factors))

    def times(self, other: "Term") -> "Term":
        if len(factors := self.factors + other.factors) > _MOST_FACTORS:
            raise Unsupported
        scale, divisor = self.scale * other.scale, self.divisor * other.divisor
        return Term(factors, self.seeds | other.seeds, scale, divisor)


@dataclass(frozen=True)
class Sum:
    dims: tuple[Indices, ...]
    terms: tuple[Term, ...]
    #: Whether it adds up squares, so that only rounding can make it negative.
    is_square: bool = False

    def __post_init__(self) -> None:
        if len(self.terms) > _MOST_TERMS:
            raise Unsupported

    @classmethod
    def of(cls, node: Any, shape: Sequence[Size]) -> "Sum":
        indices = tuple(map(Index, shape))
        return cls(tuple((index,) for index in indices), (Term((Factor(node, indices),)),))

    @property
    def shape(self) -> list[Size]:
        return list(map(extent, self.dims))

    @property
    def indices(self) -> Indices:
        return leaves(index for dim in self.dims for index in dim)

    def view(self, shape: Sequence[Size]) -> "Sum":
        return replace(self, dims=regroup(self.indices, shape))

    def permute(self, order: Sequence[int]) -> "Sum":
        return replace(self, dims=tuple(self.dims[d] for d in order))

    def sum(self, dims: Iterable[int]) -> "Sum":
        """It keeps them, with size one."""
        return replace(self, dims=tuple(() if d in dims else x for d, x in enumerate(self.dims)))

    def narrow(self, dim: int, start: Size, length: Size) -> "Sum":
        along = leaves(self.dims[dim])
        if same(length, extent(along)):
            return self
        if len(along) != 1 or not along[0].can_split:
            raise Unsupported
        part = Index(length)

        def narrowed(factor: Factor) -> Factor:
            if along[0] not in (indices := leaves(factor.indices)):
                return factor
            place, sizes = indices.index(along[0]), [index.size for index in indices]
            steps = (*factor.steps, ("reshape", sizes), ("narrow", place, start, length))
            return replace(
                factor, indices=(*indices[:place], part, *indices[place + 1 :]), steps=steps
            )

        terms = (replace(t, factors=tuple(map(narrowed, t.factors))) for t in self.terms)
        return Sum((*self.dims[:dim], (part,), *self.dims[dim + 1 :]), tuple(terms), self.is_square)

    def scaled(self, scale: float, divisor: Size = 1) -> "Sum":
        terms = (replace(t, scale=t.scale * scale, divisor=t.divisor * divisor) for t in self.terms)
        return Sum(self.dims, tuple(terms), self.is_square and scale >= 0)

    def _aligned(self, other: "Sum") -> tuple[tuple[Indices, ...], list[Term]]:
        """The broadcast dimensions, and the other's terms in their indices. The ranks are equal."""
        other = other._copy()
        names, dims = dict[Index, Index](), []
        for ours, theirs in zip(map(leaves, self.dims), map(leaves, other.dims), strict=True):
            if ours and theirs and not same(extent(ours), extent(theirs)):
                raise Unsupported
            names |= _match(ours, theirs) if ours and theirs else {i: i for i in theirs}
            dims.append(ours or theirs)
        for old, new in names.items():
            new.can_split &= old.can_split
        return tuple(dims), [term.renamed(names) for term in other.terms]

    def _copy(self) -> "Sum":
        names = {index: Index(index.size, index.can_split) for index in self.indices}
        dims = tuple(tuple(names[index] for index in leaves(dim)) for dim in self.dims)
        return Sum(dims, tuple(term.renamed(names) for term in self.terms))

    def times(self, other: "Sum") -> "Sum":
        dims, theirs = self._aligned(other)
        return Sum(dims, tuple(a.times(b) for a in self.terms for b in theirs), other is self)

    def plus(self, other: "Sum") -> "Sum":
        if not all(map(same, self.shape, other.shape)):
            raise Unsupported
        dims, theirs = self._aligned(other)
        return Sum(dims, (*self.terms, *theirs), self.is_square and other.is_square)


@dataclass(frozen=True)
class Joined:
    """Sums side by side along a dimension, or just one. With no `dim`, several are added up."""

    pieces: tuple[Sum, ...]
    dim: int | None = None

    @property
    def terms(self) -> list[Term]:
        return [term for piece in self.pieces for term in piece.terms]

    @property
    def shape(self) -> list[Size]:
        shape = self.pieces[0].shape
        if self.dim is not None:
            shape[self.dim] = sum(piece.shape[self.dim] for piece in self.pieces)
        return shape

    def each(self, f: Any) -> "Joined":
        return Joined(tuple(map(f, self.pieces)), self.dim)

    def permute(self, order: Sequence[int]) -> "Joined":
        dim = None if self.dim is None else list(order).index(self.dim)
        return Joined(tuple(piece.permute(order) for piece in self.pieces), dim)

    def view(self, shape: Sequence[Size]) -> "Joined":
        if self.dim is None:
            return self.each(lambda piece: piece.view(shape))
        before, length = math.prod(self.shape[: self.dim]), self.shape[self.dim]
        for dim, size in enumerate(shape):
            if same(math.prod(shape[:dim]), before) and _divides(length, size):
                lengths = (piece.shape[self.dim] * (size // length) for piece in self.pieces)
                shapes = ([*shape[:dim], n, *shape[dim + 1 :]] for n in lengths)
                return Joined(tuple(map(Sum.view, self.pieces, shapes)), dim)
        raise Unsupported

    def sum(self, dims: Sequence[int]) -> "Joined":
        return Joined(
            tuple(p.sum(dims) for p in self.pieces), None if self.dim in dims else self.dim
        )
