"""Computes an expression of factors: in the cheapest order, or in the program's own."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .factors import (
    Expression,
    Factor,
    Index,
    Indices,
    Number,
    Plus,
    Product,
    Seed,
    Size,
    Square,
    Term,
    Total,
    Unsupported,
    extent,
    free_indices,
    leaves,
    same,
    union,
)

aten = torch.ops.aten

#: Writing an element or reading it back takes about as long as this many multiplications.
MEMORY_COST = 16


def usual(size: Size) -> int:
    """Returns the value that a size has in the call that is being compiled."""
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def count(indices: Iterable[Index]) -> int:
    return math.prod(usual(index.size) for index in indices)


class Value(NamedTuple):
    """A plan for making a tensor with these indices, and an estimate of the work in it."""

    #: Makes the tensor when it is given an Evaluator, so that a plan can be priced without that.
    make: Callable[["Evaluator"], Any]
    indices: Indices
    cost: float = 0

    def then(self, f: Callable[[Any], Any]) -> "Value":
        """Applies an elementwise function."""
        return self._replace(make=lambda w: f(self.make(w)))


class Evaluator:
    """Carries out a plan at once, in the given type. The nodes of its factors are tensors."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def size(self, size: Any) -> Any:
        return size

    def tensor(self, node: Any) -> Any:
        return node

    def shaped(self, x: Any, groups: Iterable[Indices]) -> Any:
        return aten.reshape.default(x, [self.size(extent(group)) for group in groups])

    def read(self, factor: Factor) -> Any:
        """Returns a factor after its steps, in its own type if they are only views."""
        x = self.tensor(factor.node)
        for op, *args in factor.steps:
            x = x if op in ("narrow", "reshape") else aten.to.dtype(x, self.dtype)
            x = getattr(aten, op).default(x, *map(self.size, args))
        return x

    def grouped(self, value: Value, groups: Sequence[Indices]) -> Any:
        """Makes a tensor with a dimension for each group. A missing index must be a whole group."""
        x = self.shaped(value.make(self), zip(value.indices))
        groups = [tuple(i for i in group if i in value.indices) for group in groups]
        order = [value.indices.index(i) for group in groups for i in group]
        return self.shaped(aten.permute.default(x, order), groups)


class _SharingTracer(fx.proxy.GraphAppendingTracer):
    """Adds each distinct call only once, so that a result and its check share their work."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.made: dict[tuple[Any, str], fx.Node] = {}

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if (key := (target, repr(args))) not in self.made:
            self.made[key] = super().create_node(kind, target, *args, **kwargs)
        return self.made[key]


class Writer(Evaluator):
    """Carries out a plan by adding nodes at the graph's point of insertion."""

    def __init__(self, graph: fx.Graph, dtype: torch.dtype, may_be_differentiated: bool) -> None:
        super().__init__(dtype)
        self.may_be_differentiated = may_be_differentiated
        self.tracer = _SharingTracer(graph)
        self.symbols = {
            value.node.expr: fx.Proxy(node, self.tracer)
            for node in graph.find_nodes(op="placeholder")
            if isinstance(value := node.meta.get("val"), torch.SymInt)
        }

    def size(self, size: Any) -> Any:
        if isinstance(size, list):
            return list(map(self.size, size))
        if not isinstance(size, torch.SymInt):
            return size
        expr = size.node.expr
        return (
            int(expr)
            if expr.is_number
            else sympy_interp(PythonReferenceAnalysis, self.symbols, expr)
        )

    def tensor(self, node: Any) -> Any:
        return fx.Proxy(node, self.tracer)


def value_of(factor: Factor) -> Value:
    def make(w: Evaluator) -> Any:
        return w.read(factor) if factor.hot else aten.to.dtype(w.read(factor), w.dtype)

    return Value(make, leaves(factor.indices))


def _scaled(value: Value, scale: float, divisor: Size) -> Value:
    if scale == 1 and same(divisor, 1):
        return value
    return value._replace(make=lambda w: value.make(w) * scale / w.size(divisor))


def elementwise(op: Any, a: Value, b: Value) -> Value:
    indices = union(*sorted((a.indices, b.indices), key=count, reverse=True))
    groups = [(index,) for index in indices]
    cost = a.cost + b.cost + MEMORY_COST * count(indices)
    return Value(lambda w: op(w.grouped(a, groups), w.grouped(b, groups)), indices, cost)


def summed(value: Value, kept: Indices) -> Value:
    if not (gone := [d for d, index in enumerate(value.indices) if index not in kept]):
        return value
    return Value(
        lambda w: aten.sum.dim_IntList(w.grouped(value, [*zip(value.indices)]), gone),
        tuple(index for index in value.indices if index in kept),
        value.cost + count(value.indices),
    )


def _product(a: Value, b: Value, kept: Indices) -> Value:
    """Multiplies two values, and sums over each index that is not in `kept`.

    `kept` begins with the indices of the final result, whose order spares a transposition.
    """
    a, b = summed(a, kept + b.indices), summed(b, kept + a.indices)
    inner = tuple(i for i in a.indices if i not in kept)
    batch = tuple(i for i in a.indices if i in b.indices and i in kept)
    rows, columns = (tuple(i for i in x.indices if i not in batch + inner) for x in (a, b))
    if not inner or not (rows or columns):
        return summed(elementwise(aten.mul.Tensor, a, b), kept)
    if rows and columns and kept.index(columns[0]) < kept.index(rows[0]):
        a, b, rows, columns = b, a, columns, rows
    indices = batch + rows + columns
    cost = a.cost + b.cost + count(indices + inner) + MEMORY_COST * count(indices)
    multiply, first = (aten.bmm.default, [batch]) if batch else (aten.mm.default, [])

    def make(w: Evaluator) -> Any:
        return multiply(w.grouped(a, [*first, rows, inner]), w.grouped(b, [*first, inner, columns]))

    return Value(make, indices, cost)


def _cheapest(values: Sequence[Value], result: Indices) -> Value:
    @functools.cache
    def best(chosen: frozenset[int]) -> Value:
        kept = union(result, *(v.indices for i, v in enumerate(values) if i not in chosen))
        first, *others = sorted(chosen)
        if not others:
            return summed(values[first], kept)
        halves = (
            frozenset(c) for n in range(len(others)) for c in itertools.combinations(others, n + 1)
        )
        return min(
            (_product(best(chosen - h), best(h), kept) for h in halves), key=lambda v: v.cost
        )

    return best(frozenset(range(len(values))))


def _gathered(value: Value, hot: Index, positions: Value) -> Value:
    indices = union(positions.indices, tuple(i for i in value.indices if i is not hot))
    groups = [(index,) for index in indices]

    def make(w: Evaluator) -> Any:
        sizes = [w.size(index.size) for index in indices]
        source = aten.expand.default(w.grouped(value, [*groups, (hot,)]), [*sizes, -1])
        where = aten.expand.default(w.grouped(positions, [*groups, ()]), [*sizes, 1])
        return aten.gather.default(source, -1, aten.to.dtype(where, torch.long))

    return Value(make, indices, value.cost + MEMORY_COST * count(indices))


def _scattered(values: list[Value], hot: Index, positions: Value, result: Indices) -> Value:
    if set(positions.indices) & set(result):
        raise Unsupported
    rest = tuple(index for index in result if index is not hot)
    rows = _cheapest(values, positions.indices + rest)

    def make(w: Evaluator) -> Any:
        source = w.grouped(rows, [positions.indices, rest])
        zeros = aten.new_zeros.default(source, [w.size(hot.size), w.size(extent(rest))])
        return aten.index_add.default(zeros, 0, w.grouped(positions, [positions.indices]), source)

    return Value(make, (hot, *rest), rows.cost + MEMORY_COST * count(result))


def _as_numbers(mask: Value) -> Value:
    return mask._replace(make=lambda w: aten.to.dtype(mask.make(w), w.dtype))


def plan(term: Term, result: Indices) -> Value:
    """Finds the cheapest order for the product of a term's factors, without its constant."""
    values = [value_of(factor) for factor in term.factors if not factor.hot]
    hots: dict[Index, Value] = {}
    for factor in term.factors:
        if factor.hot in hots:
            alike = elementwise(aten.eq.Tensor, hots[factor.hot], value_of(factor))
            values.append(_as_numbers(alike))
        elif factor.hot:
            hots[factor.hot] = value_of(factor)
    for hot, positions in hots.items():
        values = [_gathered(v, hot, positions) if hot in v.indices else v for v in values]
    match [hot for hot in hots if hot in result]:
        case []:
            return _cheapest(values, result)
        case [hot]:
            return _scattered(values, hot, hots[hot], result)
    raise Unsupported


def in_cheapest_order(terms: Iterable[Term], result: Indices) -> Value:
    values = (_scaled(plan(term, result), term.scale, term.divisor) for term in terms)
    return functools.reduce(functools.partial(elementwise, operator.add), values)


def _tables(ids: Factor, hot: Index, rows: Value, kept: Indices) -> Value:
    """Adds each row into its sample's table, as the gradient of an embedding does."""
    samples = tuple(i for i in leaves(ids.indices) if i in kept)
    places = tuple(i for i in leaves(ids.indices) if i not in kept)
    columns = tuple(i for i in rows.indices if i not in samples + places)

    def make(w: Evaluator) -> Any:
        source = w.grouped(rows, [samples, places, columns])
        where = w.grouped(value_of(ids), [samples, places, ()]).long().expand_as(source)
        zeros = source.new_zeros([w.size(extent(run)) for run in (samples, (hot,), columns)])
        return zeros.scatter_add(1, where, source)

    return Value(make, (*samples, hot, *columns))


def in_program_order(x: Expression) -> Value:
    """Writes out every intermediate tensor that eager code would."""
    match x:
        case Factor():
            return value_of(x)
        case Seed(part):
            return in_program_order(part)
        case Square(part):
            return in_program_order(part).then(aten.square.default)
        case Plus(left, right):
            return elementwise(aten.add.Tensor, in_program_order(left), in_program_order(right))
        case Product(left, Number(scale, divisor)):
            return _scaled(in_program_order(left), scale, divisor)
        case Total(Product(Factor(hot=Index() as hot) as ids, rows)):
            return _tables(ids, hot, in_program_order(rows), free_indices(x))
        case Total(Product(left, right)) if not isinstance(right, Number):
            return _product(in_program_order(left), in_program_order(right), free_indices(x))
        case Total(part):
            return summed(in_program_order(part), free_indices(x))
        case Product(left, right):
            return elementwise(aten.mul.Tensor, in_program_order(left), in_program_order(right))
    raise AssertionError(f"{x} is not a tensor")
