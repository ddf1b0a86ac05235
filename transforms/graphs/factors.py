"""A tensor kept as a sum of products of smaller ones, and the algebra that keeps it so.

An expression records the operations in the order in which the program makes them. Multiplying it
out gives terms, which can be computed in a cheaper order. As in einsum, a term multiplies its
factors, and sums over the indices that no dimension has. A dimension is a run of indices, so that a
reshape only regroups them. Nothing here touches a graph.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

#: An int or a SymInt.
Size = Any

_MOST_TERMS, _MOST_FACTORS = 64, 7
#: A term's constant and its inverse must stay well inside the range of float32.
_LARGEST_SCALE = 2.0**100


class Unsupported(Exception):
    """The result cannot be kept as factors."""


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for all the input shapes that the graph accepts."""
    return bool(statically_known_true(a == b))


def _divides(a: Size, b: Size) -> bool:
    return same(b % a, 0)


class Index:
    """A subscript, like a letter of einsum. Two tensors share one by holding the same object."""

    def __init__(self, size: Size, can_split: bool = True) -> None:
        self.size, self.can_split = size, can_split
        #: The two indices that stand for this one, once a reshape has split it.
        self.parts: tuple[Index, ...] = ()


Indices = tuple[Index, ...]


def leaves(indices: Iterable[Index]) -> Indices:
    """Replaces each index that has been split by its parts, and leaves out those of size one."""
    found: Indices = ()
    for index in indices:
        found += leaves(index.parts) if index.parts else () if same(index.size, 1) else (index,)
    return found


def union(*runs: Indices) -> Indices:
    return tuple(dict.fromkeys(index for run in runs for index in run))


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
class Number:
    scale: float
    divisor: Size = 1


@dataclass(frozen=True)
class Product:
    left: "Expression"
    right: "Expression"


@dataclass(frozen=True)
class Plus:
    left: "Expression"
    right: "Expression"


@dataclass(frozen=True)
class Square:
    part: "Expression"


@dataclass(frozen=True)
class Total:
    """The sum of an expression over some of its indices."""

    part: "Expression"
    indices: Indices


@dataclass(frozen=True)
class Seed:
    """Marks the product that a node of the graph would write out."""

    part: "Expression"
    node: Any


Expression = Factor | Number | Product | Plus | Square | Total | Seed


def children(x: Expression) -> tuple[Expression, ...]:
    if isinstance(x, Product | Plus):
        return x.left, x.right
    return (x.part,) if isinstance(x, Square | Total | Seed) else ()


def walk(x: Expression) -> Iterator[Expression]:
    yield x
    for child in children(x):
        yield from walk(child)


def rebuilt(x: Expression, edit: Callable[[Expression], Expression]) -> Expression:
    """Applies `edit` to every part of an expression, from the leaves up."""
    if isinstance(x, Product | Plus):
        x = replace(x, left=rebuilt(x.left, edit), right=rebuilt(x.right, edit))
    elif isinstance(x, Square | Total | Seed):
        x = replace(x, part=rebuilt(x.part, edit))
    return edit(x)


def free_indices(x: Expression) -> Indices:
    """Returns the indices that the expression has not summed over."""
    if isinstance(x, Factor):
        return leaves(x.indices) + ((x.hot,) if x.hot else ())
    summed = leaves(x.indices) if isinstance(x, Total) else ()
    return tuple(i for i in union(*map(free_indices, children(x))) if i not in summed)


def without_outer_sums(x: Expression) -> Expression:
    """Takes off the last steps of an expression, as far as they only add up or scale."""
    if isinstance(x, Product) and isinstance(x.right, Number):
        return without_outer_sums(x.left)
    return without_outer_sums(x.part) if isinstance(x, Total) else x


def renamed(x: Expression, names: dict[Index, Index]) -> Expression:
    """Replaces each index as `names` says, and any other by a new one."""
    names = dict(names)

    def rename(index: Index) -> Index:
        return names.setdefault(index, Index(index.size, index.can_split))

    def edit(part: Expression) -> Expression:
        if isinstance(part, Factor | Total):
            part = replace(part, indices=tuple(map(rename, leaves(part.indices))))
        return (
            replace(part, hot=rename(part.hot)) if isinstance(part, Factor) and part.hot else part
        )

    return rebuilt(x, edit)


def narrowed(x: Expression, index: Index, start: Size, part: Index) -> Expression:
    """Keeps only a stretch of `index`, over which `part` runs in its place."""

    def edit(y: Expression) -> Expression:
        if not isinstance(y, Factor | Total) or index not in (indices := leaves(y.indices)):
            return y
        if isinstance(y, Factor):
            narrow = "narrow", indices.index(index), start, part.size
            y = replace(y, steps=(*y.steps, ("reshape", [i.size for i in indices]), narrow))
        return replace(y, indices=tuple(part if i is index else i for i in indices))

    return rebuilt(x, edit)


@dataclass(frozen=True)
class Term:
    factors: tuple[Factor, ...]
    #: The nodes whose products it stands for.
    seeds: frozenset[Any] = frozenset()
    scale: float = 1
    divisor: Size = 1

    def times(self, other: "Term") -> "Term":
        factors, scale = self.factors + other.factors, self.scale * other.scale
        if len(factors) > _MOST_FACTORS or not 1 / _LARGEST_SCALE < abs(scale) < _LARGEST_SCALE:
            raise Unsupported
        return Term(factors, self.seeds | other.seeds, scale, self.divisor * other.divisor)


def terms_of(x: Expression) -> list[Term]:
    """Multiplies an expression out."""
    match x:
        case Factor():
            return [Term((x,))]
        case Number(scale, divisor):
            return [Term((), scale=scale, divisor=divisor)]
        case Seed(part, node):
            return [replace(term, seeds=frozenset([node])) for term in terms_of(part)]
        case Total(part):
            return terms_of(part)
        case Square(part):
            # The two copies must not share the indices that each sums over.
            return terms_of(Product(part, renamed(part, {i: i for i in free_indices(part)})))
    left, right = terms_of(x.left), terms_of(x.right)
    terms = left + right if isinstance(x, Plus) else [a.times(b) for a in left for b in right]
    if len(terms) > _MOST_TERMS:
        raise Unsupported
    return terms


@dataclass(frozen=True)
class Sum:
    """A tensor: an expression, and the indices that make up each dimension."""

    dims: tuple[Indices, ...]
    expression: Expression
    terms: list[Term] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", terms_of(self.expression))

    @classmethod
    def of(cls, node: Any, shape: Sequence[Size], steps: tuple[tuple[Any, ...], ...]) -> "Sum":
        indices = tuple(map(Index, shape))
        return cls(tuple((index,) for index in indices), Factor(node, indices, steps))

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

    def sum(self, dims: Sequence[int]) -> "Sum":
        """Sums over those dimensions, and keeps them with size one."""
        summed = leaves(index for d in dims for index in self.dims[d])
        kept = tuple(() if d in dims else x for d, x in enumerate(self.dims))
        return Sum(kept, Total(self.expression, summed) if summed else self.expression)

    def narrow(self, dim: int, start: Size, length: Size) -> "Sum":
        along = leaves(self.dims[dim])
        if same(length, extent(along)):
            return self
        if len(along) != 1 or not along[0].can_split:
            raise Unsupported
        part = Index(length)
        dims = (*self.dims[:dim], (part,), *self.dims[dim + 1 :])
        return Sum(dims, narrowed(self.expression, along[0], start, part))

    def scaled(self, scale: float, divisor: Size = 1) -> "Sum":
        if scale == 1 and same(divisor, 1):
            return self
        return Sum(self.dims, Product(self.expression, Number(scale, divisor)))

    def _aligned(self, other: "Sum") -> tuple[tuple[Indices, ...], Expression]:
        """Broadcasts equal ranks. Returns the dimensions, and the other's expression in them."""
        other = other._copy()
        names, dims = dict[Index, Index](), []
        for ours, theirs in zip(map(leaves, self.dims), map(leaves, other.dims), strict=True):
            if ours and theirs and not same(extent(ours), extent(theirs)):
                raise Unsupported
            names |= _match(ours, theirs) if ours and theirs else {i: i for i in theirs}
            dims.append(ours or theirs)
        for old, new in names.items():
            new.can_split &= old.can_split
        return tuple(dims), renamed(other.expression, names)

    def _copy(self) -> "Sum":
        names = {index: Index(index.size, index.can_split) for index in self.indices}
        dims = tuple(tuple(names[index] for index in leaves(dim)) for dim in self.dims)
        return Sum(dims, renamed(self.expression, names))

    def times(self, other: "Sum") -> "Sum":
        if other is self:
            return Sum(self.dims, Square(self.expression))
        dims, theirs = self._aligned(other)
        return Sum(dims, Product(self.expression, theirs))

    def plus(self, other: "Sum") -> "Sum":
        if not all(map(same, self.shape, other.shape)):
            raise Unsupported
        dims, theirs = self._aligned(other)
        return Sum(dims, Plus(self.expression, theirs))


@dataclass(frozen=True)
class Joined:
    """A tensor whose pieces are concatenated along `dim`, or are added up if that is None."""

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
