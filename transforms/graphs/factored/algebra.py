"""Factored tensors, and the views and arithmetic that keep them factored.

See NOTE [ Factored tensors ]. The notation is einsum's, with an `Index` object for each letter. For
example, `torch.bmm(a.mT, b).flatten(1)` is the `Piece`

    dims       = (n,), (i, j)
    expression = SumOver(Product(Factor(a, (n, t, i)), Factor(b, (n, t, j))), (t,))

A dimension is a sequence of indices, so a reshape or a permutation changes only `dims`. The
expression is a tree in the program's own order of operations. Multiplying it out gives a list of
`Term`s, each a single einsum that may be computed in any order. Nothing here changes a graph.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, fx

from ..sizes import Size, at_most, divides, same

#: These bound the compile time, which grows with each term and factor.
_MOST_TERMS, _MOST_FACTORS = 64, 16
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
    #: A node among them is a number that the graph computes.
    args: tuple[Size | list[Size] | fx.Node, ...] = ()


class Where(NamedTuple):
    """A step that selects the elements of a factor under a mask, and makes the others zero."""

    mask: "Factor"
    #: Those of the factor at this step. They include all of the mask's.
    indices: Indices


@dataclass(frozen=True)
class Factor:
    """An ordinary tensor, with an index for each dimension that it has after its steps."""

    #: A node while a graph is compiled, and a tensor when `recomputation` runs.
    source: fx.Node | Tensor
    indices: Indices
    steps: tuple[Step | Where, ...] = ()
    #: If given, the source holds ids, and the factor is their one-hot encoding along this index.
    one_hot: Index | None = None
    #: If given, the graph later overwrites the source, so it is copied just before this node.
    copied_before: fx.Node | None = None

    def then(self, *steps: Step | Where) -> "Factor":
        return replace(self, steps=(*self.steps, *steps))

    def sources(self) -> Iterator[fx.Node | Tensor]:
        """Yields the factor's own source, and those that its steps read."""
        yield self.source
        for step in self.steps:
            if isinstance(step, Where):
                yield from step.mask.sources()
            else:
                yield from (x for x in step.args if isinstance(x, fx.Node))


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


@dataclass(frozen=True)
class Masked:
    """`where(right, left, 0)`. It equals the product of the two only if `left` is finite."""

    left: "Expression"
    right: "Expression"


@dataclass(frozen=True)
class NanToNum:
    """Replaces the elements that are not finite. If there are none, it changes nothing."""

    part: "Expression"
    #: What NaN, +inf and -inf become.
    numbers: tuple[float, float, float]
    #: The largest finite number of the tensor's dtype.
    limit: float
    #: If true, finite elements become zero, so that a sum counts the others.
    is_count: bool = False


Expression = Factor | Number | Product | Plus | Square | SumOver | Deferred | Masked | NanToNum
_BINARY, _UNARY = (Product, Plus, Masked), (Square, SumOver, Deferred, NanToNum)


def children(x: Expression) -> tuple[Expression, ...]:
    if isinstance(x, _BINARY):
        return x.left, x.right
    return (x.part,) if isinstance(x, _UNARY) else ()


def walk(x: Expression) -> Iterator[Expression]:
    yield x
    for child in children(x):
        yield from walk(child)


def rebuilt(x: Expression, edit: Callable[[Expression], Expression]) -> Expression:
    """Applies `edit` to every part of an expression, from the leaves up."""
    if isinstance(x, _BINARY):
        x = replace(x, left=rebuilt(x.left, edit), right=rebuilt(x.right, edit))
    elif isinstance(x, _UNARY):
        x = replace(x, part=rebuilt(x.part, edit))
    return edit(x)


def with_factors(x: Expression, edit: Callable[[Factor], Factor]) -> Expression:
    """Applies `edit` to each factor, other than one-hot ids."""
    return rebuilt(x, lambda y: edit(y) if isinstance(y, Factor) and not y.one_hot else y)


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
            y = y.then(reshape, narrow)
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
    """Multiplies an expression out, as if all its factors were finite."""
    match x:
        case Factor():
            return [Term((x,))]
        case Number(scale, divisor):
            return [Term((), scale=scale, divisor=divisor)]
        case Deferred(part, fx.Node() as node):
            return [replace(term, deferred=frozenset([node])) for term in terms_of(part)]
        case SumOver(part) | Deferred(part) | NanToNum(part):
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
    def of(cls, factor: Factor) -> "Piece":
        """Makes an ordinary tensor into a piece."""
        return cls(tuple((index,) for index in factor.indices), factor)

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
        shape = [b if same(a, 1) else a for a, b in zip(self.shape, other.shape, strict=True)]
        ours = self.expand(shape)
        dims, theirs = ours._broadcast(other.expand(shape))
        return Piece(dims, Plus(ours.expression, theirs))

    def expand(self, shape: Sequence[Size]) -> "Piece":
        """Multiplies by a factor of ones, since each term must have every index of its piece."""
        pairs = list(zip(self.shape, shape, strict=True))
        if all(same(old, new) for old, new in pairs):
            return self
        if not all(same(old, new) or same(old, 1) for old, new in pairs):
            raise Unsupported
        sizes = [1 if same(old, new) else new for old, new in pairs]
        return self.times_ones(sizes)

    def times_ones(self, sizes: list[Size], *steps: Step) -> "Piece":
        """Multiplies by a new tensor of ones, after those steps have been made on it."""
        like = Factor(self.terms[0].factors[0].source, tuple(map(Index, sizes)))
        return self.times(Piece.of(like.then(Step("new_ones", (sizes,)), *steps)))

    def masked(self, mask: "Piece") -> "Piece":
        """Returns where(mask, self, 0), for a mask that is an ordinary tensor."""
        dims, theirs = self._broadcast(mask)
        assert isinstance(theirs, Factor)
        factors = (f for term in self.terms for f in term.factors if not f.one_hot)
        if not all(set(finest(theirs.indices)) <= set(finest(f.indices)) for f in factors):
            return Piece(dims, Masked(self.expression, theirs))
        # Every factor is masked, since a zero in one would not undo an infinity in another.
        return Piece(
            dims, with_factors(self.expression, lambda f: f.then(Where(theirs, f.indices)))
        )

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
    """A factored tensor: parts that are concatenated along `dim`, or added up if that is None.

    Several parts come from `cat`, as when the gradients of all layers are joined into one vector,
    and each of those may be joined from vmap's chunks. A sum over `dim` leaves them to be added.
    """

    parts: tuple["Piece | Factored", ...]
    dim: int | None = None

    @property
    def pieces(self) -> list[Piece]:
        return [p for x in self.parts for p in (x.pieces if isinstance(x, Factored) else [x])]

    @property
    def terms(self) -> list[Term]:
        return [term for piece in self.pieces for term in piece.terms]

    @property
    def deferred(self) -> set[fx.Node]:
        return {node for term in self.terms for node in term.deferred}

    @property
    def shape(self) -> list[Size]:
        shape = self.parts[0].shape
        if self.dim is not None:
            shape[self.dim] = sum(part.shape[self.dim] for part in self.parts)
        return shape

    @property
    def has_parts_to_add(self) -> bool:
        """Whether it is a sum of several parts, on which only views and sums are defined."""
        inner = (part for part in self.parts if isinstance(part, Factored))
        return (self.dim is None and len(self.parts) > 1) or any(x.has_parts_to_add for x in inner)

    def each(self, f: Callable[[Piece], Piece]) -> "Factored":
        """Applies an elementwise function to each piece."""
        parts = (x.each(f) if isinstance(x, Factored) else f(x) for x in self.parts)
        return Factored(tuple(parts), self.dim)

    def with_expressions(self, edit: Callable[[Expression], Expression]) -> "Factored":
        return self.each(lambda piece: Piece(piece.dims, edit(piece.expression)))

    def scaled(self, scale: float, divisor: Size = 1) -> "Factored":
        return self.each(lambda piece: piece.scaled(scale, divisor))

    def permute(self, order: Sequence[int]) -> "Factored":
        dim = None if self.dim is None else order.index(self.dim)
        return Factored(tuple(part.permute(order) for part in self.parts), dim)

    def view(self, shape: Sequence[Size]) -> "Factored":
        if self.dim is None:
            return Factored(tuple(part.view(shape) for part in self.parts))
        # The parts stay whole only if some new dimension starts where the concatenated one did.
        before, length = math.prod(self.shape[: self.dim]), self.shape[self.dim]
        for dim, size in enumerate(shape):
            if same(math.prod(shape[:dim]), before) and divides(length, size):
                lengths = (part.shape[self.dim] * (size // length) for part in self.parts)
                shapes = ([*shape[:dim], n, *shape[dim + 1 :]] for n in lengths)
                views = (part.view(x) for part, x in zip(self.parts, shapes, strict=True))
                return Factored(tuple(views), dim)
        raise Unsupported

    def expand(self, shape: Sequence[Size]) -> "Factored":
        def for_part(part: Piece | Factored) -> list[Size]:
            return [part.shape[d] if d == self.dim else size for d, size in enumerate(shape)]

        if self.dim is not None and not same(self.shape[self.dim], shape[self.dim]):
            raise Unsupported
        return Factored(tuple(part.expand(for_part(part)) for part in self.parts), self.dim)

    def sum(self, dims: Sequence[int]) -> "Factored":
        parts = tuple(part.sum(dims) for part in self.parts)
        return Factored(parts, None if self.dim in dims else self.dim)

    def narrow(self, dim: int, start: Size, length: Size) -> "Factored":
        if dim != self.dim:
            return Factored(tuple(x.narrow(dim, start, length) for x in self.parts), self.dim)
        found, end = [], start + length
        for part in self.parts:
            size = part.shape[dim]
            if not at_most(size, start) and not at_most(end, 0):
                first, last = _larger(start, 0), -_larger(-end, -size)
                found.append(part.narrow(dim, first, last - first))
            start, end = start - size, end - size
        return Factored(tuple(found), dim if len(found) > 1 else None)

    def times(self, other: "Factored") -> "Factored":
        if other is self:
            return self.each(lambda piece: piece.times(piece))
        return Factored((_piecewise(Piece.times, self, other),))

    def plus(self, other: "Factored") -> "Factored":
        return Factored((_piecewise(Piece.plus, self, other),))

    def masked(self, mask: "Factored") -> "Factored":
        return Factored((_piecewise(Piece.masked, self, mask),))

    def matmul(self, other: "Factored") -> "Factored":
        """Multiplies vectors, matrices or batches. The result has extra dimensions of size one."""
        x = self.view([1, *self.shape]) if len(self.shape) == 1 else self
        y = other.view([*other.shape, 1]) if len(other.shape) == 1 else other
        rows, columns = x.view([*x.shape, 1]), y.view([*y.shape[:-2], 1, *y.shape[-2:]])
        return rows.times(columns).sum([len(x.shape) - 1])


def _larger(a: Size, b: Size) -> Size:
    if not at_most(a, b) and not at_most(b, a):
        raise Unsupported
    return b if at_most(a, b) else a


def _piecewise(
    f: Callable[[Piece, Piece], Piece], x: Piece | Factored, y: Piece | Factored
) -> Piece | Factored:
    """Applies `f` to two tensors of equal rank, each cut wherever the other one is."""
    if isinstance(x, Piece):
        return f(x, y) if isinstance(y, Piece) else _piecewise(lambda b, a: f(a, b), y, x)
    if x.dim is None:
        if len(x.parts) > 1:
            raise Unsupported
        return _piecewise(f, x.parts[0], y)
    found, start, is_broadcast = [], 0, same(y.shape[x.dim], 1)
    for part in x.parts:
        length = part.shape[x.dim]
        found.append(_piecewise(f, part, y if is_broadcast else y.narrow(x.dim, start, length)))
        start += length
    return Factored(tuple(found), x.dim)
