"""Factored tensors, and the views and arithmetic that keep them factored.

See NOTE [ Factored tensors ]. The notation is einsum's, with an `Index` object for each letter. For
example, `torch.bmm(a.mT, b).flatten(1)` is the `Piece`

    dims       = (n,), (i, j)
    expression = SumOver(Product(Factor(a, (n, t, i)), Factor(b, (n, t, j))), (t,))

A dimension is a sequence of indices, so a reshape or a permutation changes only `dims`. The
expression is a tree in the program's own order of operations. Multiplying it out gives a list of
`Term`s, each a single einsum that may be computed in any order. Nothing here changes a graph.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, fx

from ..sizes import Size, divides, same

#: These bound the compile time: the search for a term's best order is exponential in its factors.
_MOST_TERMS, _MOST_FACTORS = 64, 7
#: A term's constant and its inverse must stay well inside the range of float32.
_LARGEST_SCALE = 2.0**100


class Unsupported(Exception):
    """The result cannot be kept factored, so the pass leaves the operation as it is."""


class Index:
    """A subscript, like a letter of einsum. Two factors share one by holding the same object."""

    def __init__(self, size: Size, can_split: bool = True) -> None:
        self.size, self.can_split = size, can_split
        #: The two indices that replace this one everywhere, once a reshape has split it.
        self.parts: tuple[Index, ...] = ()


Indices = tuple[Index, ...]


def finest(indices: Iterable[Index]) -> Indices:
    """Replaces each index that has been split by its parts, and leaves out those of size one."""
    found: Indices = ()
    for index in indices:
        if index.parts:
            found += finest(index.parts)
        elif not same(index.size, 1):
            found += (index,)
    return found


def union(*groups: Indices) -> Indices:
    return tuple(dict.fromkeys(index for group in groups for index in group))


def extent(indices: Iterable[Index]) -> Size:
    """Returns the size of a dimension that is made of these indices."""
    return math.prod(index.size for index in indices)


def _split(index: Index, first: Size) -> Indices:
    if not index.can_split or not divides(first, index.size):
        raise Unsupported
    index.parts = Index(first), Index(index.size // first)
    return index.parts


def _regroup(indices: Indices, shape: Sequence[Size]) -> tuple[Indices, ...]:
    """Divides the indices among the dimensions of a new shape, splitting any that straddle two."""
    pending, dims = list(indices), []
    for size in shape:
        dim: Indices = ()
        while not same(missing := size // extent(dim), 1):
            if not pending:
                raise Unsupported
            if not divides(pending[0].size, missing):
                pending[:1] = _split(pending[0], missing)
            dim += (pending.pop(0),)
        dims.append(dim)
    if pending:
        raise Unsupported
    return tuple(dims)


def _match(a: Indices, b: Indices) -> dict[Index, Index]:
    """Splits the indices of two equal dimensions until they pair up, and maps b's to a's."""
    while True:
        a, b = finest(a), finest(b)
        unequal = [(x, y) for x, y in zip(a, b, strict=False) if not same(x.size, y.size)]
        if not unequal:
            return dict(zip(b, a, strict=True))
        x, y = unequal[0]
        smaller, larger = (x, y) if divides(x.size, y.size) else (y, x)
        _split(larger, smaller.size)


class Step(NamedTuple):
    """A call of a Tensor method, which is made on a factor before it is multiplied."""

    method: str
    args: tuple[Size | list[Size], ...] = ()


@dataclass(frozen=True)
class Factor:
    """An ordinary tensor, with an index for each dimension that it has after its steps."""

    #: A node while a graph is compiled, and a tensor when `recomputation` runs.
    source: fx.Node | Tensor
    indices: Indices
    steps: tuple[Step, ...] = ()
    #: If given, the source holds ids, and the factor is their one-hot encoding along this index.
    one_hot: Index | None = None


@dataclass(frozen=True)
class Number:
    """The constant `scale / divisor`. The divisor is kept apart because it may be symbolic."""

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
class SumOver:
    part: "Expression"
    indices: Indices


@dataclass(frozen=True)
class Deferred:
    """Marks a deferred product, with the node of the graph that would write it out."""

    part: "Expression"
    node: fx.Node | None = None


Expression = Factor | Number | Product | Plus | Square | SumOver | Deferred


def children(x: Expression) -> tuple[Expression, ...]:
    if isinstance(x, Product | Plus):
        return x.left, x.right
    return (x.part,) if isinstance(x, Square | SumOver | Deferred) else ()


def walk(x: Expression) -> Iterator[Expression]:
    yield x
    for child in children(x):
        yield from walk(child)


def rebuilt(x: Expression, edit: Callable[[Expression], Expression]) -> Expression:
    """Applies `edit` to every part of an expression, from the leaves up."""
    if isinstance(x, Product | Plus):
        x = replace(x, left=rebuilt(x.left, edit), right=rebuilt(x.right, edit))
    elif isinstance(x, Square | SumOver | Deferred):
        x = replace(x, part=rebuilt(x.part, edit))
    return edit(x)


def free_indices(x: Expression) -> Indices:
    """Returns the indices that the expression has not summed over."""
    if isinstance(x, Factor):
        return finest(x.indices) + ((x.one_hot,) if x.one_hot else ())
    summed = finest(x.indices) if isinstance(x, SumOver) else ()
    return tuple(i for i in union(*map(free_indices, children(x))) if i not in summed)


def without_outer_sums(x: Expression) -> Expression:
    """Strips the sums and constant scalings that come last in an expression."""
    if isinstance(x, Product) and isinstance(x.right, Number):
        return without_outer_sums(x.left)
    return without_outer_sums(x.part) if isinstance(x, SumOver) else x


def _renamed(x: Expression, names: dict[Index, Index]) -> Expression:
    """Replaces each index as `names` says, and any other index by a new one."""
    names = dict(names)

    def rename(index: Index) -> Index:
        return names.setdefault(index, Index(index.size, index.can_split))

    def edit(part: Expression) -> Expression:
        if isinstance(part, Factor | SumOver):
            part = replace(part, indices=tuple(map(rename, finest(part.indices))))
        if isinstance(part, Factor) and part.one_hot:
            part = replace(part, one_hot=rename(part.one_hot))
        return part

    return rebuilt(x, edit)


def narrowed(x: Expression, index: Index, start: Size, shorter: Index) -> Expression:
    """Replaces `index` by `shorter`, which runs over the slice of it that begins at `start`."""

    def edit(y: Expression) -> Expression:
        if not isinstance(y, Factor | SumOver) or index not in (indices := finest(y.indices)):
            return y
        if isinstance(y, Factor):
            reshape = Step("reshape", ([i.size for i in indices],))
            narrow = Step("narrow", (indices.index(index), start, shorter.size))
            y = replace(y, steps=(*y.steps, reshape, narrow))
        return replace(y, indices=tuple(shorter if i is index else i for i in indices))

    return rebuilt(x, edit)


@dataclass(frozen=True)
class Term:
    """A constant times one einsum, which sums over each index that the result does not have."""

    factors: tuple[Factor, ...]
    #: The nodes of the deferred products that its factors come from.
    deferred: frozenset[fx.Node] = frozenset()
    scale: float = 1
    divisor: Size = 1

    def times(self, other: "Term") -> "Term":
        factors, scale = self.factors + other.factors, self.scale * other.scale
        if len(factors) > _MOST_FACTORS or not 1 / _LARGEST_SCALE < abs(scale) < _LARGEST_SCALE:
            raise Unsupported
        return Term(factors, self.deferred | other.deferred, scale, self.divisor * other.divisor)


def terms_of(x: Expression) -> list[Term]:
    """Multiplies an expression out."""
    match x:
        case Factor():
            return [Term((x,))]
        case Number(scale, divisor):
            return [Term((), scale=scale, divisor=divisor)]
        case Deferred(part, fx.Node() as node):
            return [replace(term, deferred=frozenset([node])) for term in terms_of(part)]
        case SumOver(part) | Deferred(part):
            return terms_of(part)
        case Square(part):
            # The two copies must not share the indices that each sums over.
            return terms_of(Product(part, _renamed(part, {i: i for i in free_indices(part)})))
    left, right = terms_of(x.left), terms_of(x.right)
    terms = left + right if isinstance(x, Plus) else [a.times(b) for a in left for b in right]
    if len(terms) > _MOST_TERMS:
        raise Unsupported
    return terms


@dataclass(frozen=True)
class Piece:
    """A tensor that is one expression, with the indices that make up each of its dimensions."""

    dims: tuple[Indices, ...]
    expression: Expression
    terms: list[Term] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", terms_of(self.expression))

    @classmethod
    def of(cls, node: fx.Node, shape: Sequence[Size], steps: tuple[Step, ...]) -> "Piece":
        """Makes an ordinary tensor into a piece with one factor."""
        indices = tuple(map(Index, shape))
        return cls(tuple((index,) for index in indices), Factor(node, indices, steps))

    @property
    def shape(self) -> list[Size]:
        return list(map(extent, self.dims))

    @property
    def indices(self) -> Indices:
        return finest(index for dim in self.dims for index in dim)

    def view(self, shape: Sequence[Size]) -> "Piece":
        return replace(self, dims=_regroup(self.indices, shape))

    def permute(self, order: Sequence[int]) -> "Piece":
        return replace(self, dims=tuple(self.dims[d] for d in order))

    def sum(self, dims: Sequence[int]) -> "Piece":
        """Sums over those dimensions, as with keepdim=True."""
        summed = finest(index for d in dims for index in self.dims[d])
        kept = tuple(() if d in dims else x for d, x in enumerate(self.dims))
        return Piece(kept, SumOver(self.expression, summed) if summed else self.expression)

    def narrow(self, dim: int, start: Size, length: Size) -> "Piece":
        along = finest(self.dims[dim])
        if same(length, extent(along)):
            return self
        if len(along) != 1 or not along[0].can_split:
            raise Unsupported
        shorter = Index(length)
        dims = (*self.dims[:dim], (shorter,), *self.dims[dim + 1 :])
        return Piece(dims, narrowed(self.expression, along[0], start, shorter))

    def scaled(self, scale: float, divisor: Size = 1) -> "Piece":
        if scale == 1 and same(divisor, 1):
            return self
        return Piece(self.dims, Product(self.expression, Number(scale, divisor)))

    def times(self, other: "Piece") -> "Piece":
        if other is self:
            return Piece(self.dims, Square(self.expression))
        dims, theirs = self._broadcast(other)
        return Piece(dims, Product(self.expression, theirs))

    def plus(self, other: "Piece") -> "Piece":
        if not all(map(same, self.shape, other.shape)):
            raise Unsupported
        dims, theirs = self._broadcast(other)
        return Piece(dims, Plus(self.expression, theirs))

    def _broadcast(self, other: "Piece") -> tuple[tuple[Indices, ...], Expression]:
        """Returns the joint dims of two pieces of equal rank, and other's expression in those."""
        # Both may come from one tensor, as in `g * g.mT`, and then hold the same indices.
        other = other._with_new_indices()
        names, dims = dict[Index, Index](), []
        for ours, theirs in zip(map(finest, self.dims), map(finest, other.dims), strict=True):
            if ours and theirs and not same(extent(ours), extent(theirs)):
                raise Unsupported
            names |= _match(ours, theirs) if ours and theirs else {i: i for i in theirs}
            dims.append(ours or theirs)
        for old, new in names.items():
            new.can_split &= old.can_split
        return tuple(dims), _renamed(other.expression, names)

    def _with_new_indices(self) -> "Piece":
        names = {index: Index(index.size, index.can_split) for index in self.indices}
        dims = tuple(tuple(names[index] for index in finest(dim)) for dim in self.dims)
        return Piece(dims, _renamed(self.expression, names))


@dataclass(frozen=True)
class Factored:
    """A factored tensor: pieces that are concatenated along `dim`, or added up if that is None.

    Several pieces come from `cat`, as when the gradients of all layers are joined into one vector.
    A sum over `dim` leaves them to be added.
    """

    pieces: tuple[Piece, ...]
    dim: int | None = None

    @property
    def terms(self) -> list[Term]:
        return [term for piece in self.pieces for term in piece.terms]

    @property
    def deferred(self) -> set[fx.Node]:
        return {node for term in self.terms for node in term.deferred}

    @property
    def shape(self) -> list[Size]:
        shape = self.pieces[0].shape
        if self.dim is not None:
            shape[self.dim] = sum(piece.shape[self.dim] for piece in self.pieces)
        return shape

    def scaled(self, scale: float, divisor: Size = 1) -> "Factored":
        return Factored(tuple(piece.scaled(scale, divisor) for piece in self.pieces), self.dim)

    def permute(self, order: Sequence[int]) -> "Factored":
        dim = None if self.dim is None else order.index(self.dim)
        return Factored(tuple(piece.permute(order) for piece in self.pieces), dim)

    def view(self, shape: Sequence[Size]) -> "Factored":
        if self.dim is None:
            return Factored(tuple(piece.view(shape) for piece in self.pieces))
        # The pieces stay whole only if some new dimension starts where the concatenated one did.
        before, length = math.prod(self.shape[: self.dim]), self.shape[self.dim]
        for dim, size in enumerate(shape):
            if same(math.prod(shape[:dim]), before) and divides(length, size):
                lengths = (piece.shape[self.dim] * (size // length) for piece in self.pieces)
                shapes = ([*shape[:dim], n, *shape[dim + 1 :]] for n in lengths)
                return Factored(tuple(map(Piece.view, self.pieces, shapes)), dim)
        raise Unsupported

    def sum(self, dims: Sequence[int]) -> "Factored":
        pieces = tuple(piece.sum(dims) for piece in self.pieces)
        return Factored(pieces, None if self.dim in dims else self.dim)

    def split(self, dim: int, lengths: Sequence[Size]) -> list[Piece]:
        if len(self.pieces) > 1:
            raise Unsupported
        starts = itertools.accumulate(lengths, initial=0)
        return [self.pieces[0].narrow(dim, *part) for part in zip(starts, lengths, strict=False)]

    def times(self, other: "Factored") -> "Factored":
        return _piecewise(Piece.times, self, other)

    def plus(self, other: "Factored") -> "Factored":
        return _piecewise(Piece.plus, self, other)

    def matmul(self, other: "Factored") -> "Factored":
        """Multiplies vectors, matrices or batches. The result has extra dimensions of size one."""
        x = self.view([1, *self.shape]) if len(self.shape) == 1 else self
        y = other.view([*other.shape, 1]) if len(other.shape) == 1 else other
        rows, columns = x.view([*x.shape, 1]), y.view([*y.shape[:-2], 1, *y.shape[-2:]])
        return rows.times(columns).sum([len(x.shape) - 1])


def _piecewise(f: Callable[[Piece, Piece], Piece], x: Factored, y: Factored) -> Factored:
    """Applies the commutative `f` to two tensors of equal rank, with y cut into pieces like x's."""
    if x.dim is None and y.dim is not None:
        x, y = y, x
    if x.dim is None:
        return Factored((f(x.pieces[0], y.pieces[0]),))
    if y.dim is None and same(y.shape[x.dim], 1) and f is Piece.times:
        return Factored(tuple(f(piece, y.pieces[0]) for piece in x.pieces), x.dim)
    lengths = [piece.shape[x.dim] for piece in x.pieces]
    theirs = y.pieces if y.dim == x.dim else y.split(x.dim, lengths)
    their_lengths = [piece.shape[x.dim] for piece in theirs]
    if len(theirs) != len(lengths) or not all(map(same, lengths, their_lengths)):
        raise Unsupported
    return Factored(tuple(map(f, x.pieces, theirs)), x.dim)
