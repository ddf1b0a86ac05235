"""Computes a sum of products in the cheapest order, as nodes of a graph."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .factors import Factor, Index, Indices, Joined, Size, Sum, Term, Unsupported, extent, leaves

aten = torch.ops.aten

#: Writing an element or reading it back takes about as long as this many multiplications.
MEMORY_COST = 16


def usual(size: Size) -> int:
    """What it is in the call that is being compiled."""
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def count(indices: Iterable[Index]) -> int:
    return math.prod(usual(index.size) for index in indices)


class _Value(NamedTuple):
    #: A function of a Writer, so that a plan can be priced without being carried out.
    make: Any
    indices: Indices
    cost: float = 0


def _union(*runs: Indices) -> Indices:
    return tuple(dict.fromkeys(itertools.chain(*runs)))


class Writer:
    """Adds nodes at the graph's point of insertion."""

    def __init__(self, graph: fx.Graph, dtype: torch.dtype) -> None:
        self.tracer, self.dtype = fx.proxy.GraphAppendingTracer(graph), dtype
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

    def shaped(self, x: Any, groups: Iterable[Indices]) -> Any:
        return aten.reshape.default(x, [self.size(extent(group)) for group in groups])

    def read(self, factor: Factor) -> Any:
        x = fx.Proxy(factor.node, self.tracer)
        for op, *args in factor.steps:
            x = getattr(aten, op).default(x, *map(self.size, args))
        return x if factor.hot else aten.to.dtype(x, self.dtype)

    def grouped(self, value: _Value, groups: Sequence[Indices]) -> Any:
        """Its indices in these groups. One that it lacks must be a group of its own."""
        x = self.shaped(value.make(self), zip(value.indices))
        groups = [tuple(i for i in group if i in value.indices) for group in groups]
        order = [value.indices.index(i) for group in groups for i in group]
        return self.shaped(aten.permute.default(x, order), groups)


def _elementwise(op: Any, a: _Value, b: _Value) -> _Value:
    indices = _union(*sorted((a.indices, b.indices), key=count, reverse=True))
    groups = [(index,) for index in indices]
    cost = a.cost + b.cost + MEMORY_COST * count(indices)
    return _Value(lambda w: op(w.grouped(a, groups), w.grouped(b, groups)), indices, cost)


def _summed(value: _Value, kept: Indices) -> _Value:
    if not (gone := [d for d, index in enumerate(value.indices) if index not in kept]):
        return value
    return _Value(
        lambda w: aten.sum.dim_IntList(w.grouped(value, [*zip(value.indices)]), gone),
        tuple(index for index in value.indices if index in kept),
        value.cost + count(value.indices),
    )


def _product(a: _Value, b: _Value, kept: Indices) -> _Value:
    """`kept` has the indices that are needed later, those of the result first."""
    a, b = _summed(a, kept + b.indices), _summed(b, kept + a.indices)
    inner = tuple(i for i in a.indices if i not in kept)
    batch = tuple(i for i in a.indices if i in b.indices and i in kept)
    rows, columns = (tuple(i for i in x.indices if i not in batch + inner) for x in (a, b))
    if not inner or not (rows or columns):
        return _summed(_elementwise(aten.mul.Tensor, a, b), kept)
    if rows and columns and kept.index(columns[0]) < kept.index(rows[0]):
        a, b, rows, columns = b, a, columns, rows
    indices = batch + rows + columns
    cost = a.cost + b.cost + count(indices + inner) + MEMORY_COST * count(indices)
    multiply, first = (aten.bmm.default, [batch]) if batch else (aten.mm.default, [])

    def make(w: Writer) -> Any:
        return multiply(w.grouped(a, [*first, rows, inner]), w.grouped(b, [*first, inner, columns]))

    return _Value(make, indices, cost)


def _cheapest(values: Sequence[_Value], result: Indices) -> _Value:
    @functools.cache
    def best(chosen: frozenset[int]) -> _Value:
        kept = _union(result, *(v.indices for i, v in enumerate(values) if i not in chosen))
        first, *others = sorted(chosen)
        if not others:
            return _summed(values[first], kept)
        halves = (
            frozenset(c) for n in range(len(others)) for c in itertools.combinations(others, n + 1)
        )
        return min(
            (_product(best(chosen - h), best(h), kept) for h in halves), key=lambda v: v.cost
        )

    return best(frozenset(range(len(values))))


def _gathered(value: _Value, hot: Index, positions: _Value) -> _Value:
    indices = _union(positions.indices, tuple(i for i in value.indices if i is not hot))
    groups = [(index,) for index in indices]

    def make(w: Writer) -> Any:
        sizes = [w.size(index.size) for index in indices]
        source = aten.expand.default(w.grouped(value, [*groups, (hot,)]), [*sizes, -1])
        where = aten.expand.default(w.grouped(positions, [*groups, ()]), [*sizes, 1])
        return aten.gather.default(source, -1, aten.to.dtype(where, torch.long))

    return _Value(make, indices, value.cost + MEMORY_COST * count(indices))


def _scattered(values: list[_Value], hot: Index, positions: _Value, result: Indices) -> _Value:
    if set(positions.indices) & set(result):
        raise Unsupported
    rest = tuple(index for index in result if index is not hot)
    rows = _cheapest(values, positions.indices + rest)

    def make(w: Writer) -> Any:
        source = w.grouped(rows, [positions.indices, rest])
        zeros = aten.new_zeros.default(source, [w.size(hot.size), w.size(extent(rest))])
        return aten.index_add.default(zeros, 0, w.grouped(positions, [positions.indices]), source)

    return _Value(make, (hot, *rest), rows.cost + MEMORY_COST * count(result))


def plan(term: Term, result: Indices) -> _Value:
    def value(factor: Factor) -> _Value:
        return _Value(lambda w: w.read(factor), leaves(factor.indices))

    values = [value(factor) for factor in term.factors if not factor.hot]
    hots: dict[Index, _Value] = {}
    for factor in term.factors:
        if factor.hot in hots:
            alike = _elementwise(aten.eq.Tensor, hots[factor.hot], value(factor))
            values.append(alike._replace(make=lambda w, f=alike.make: aten.to.dtype(f(w), w.dtype)))
        elif factor.hot:
            hots[factor.hot] = value(factor)
    for hot, positions in hots.items():
        values = [_gathered(v, hot, positions) if hot in v.indices else v for v in values]
    match [hot for hot in hots if hot in result]:
        case []:
            return _cheapest(values, result)
        case [hot]:
            return _scattered(values, hot, hots[hot], result)
    raise Unsupported


def _write_sum(piece: Sum, w: Writer) -> Any:
    parts = []
    for term in piece.terms:
        x = w.grouped(plan(term, piece.indices), list(map(leaves, piece.dims)))
        parts.append(
            x
            if (term.scale, str(term.divisor)) == (1, "1")
            else x * term.scale / w.size(term.divisor)
        )
    total = functools.reduce(operator.add, parts)
    return aten.clamp_min.default(total, 0) if piece.is_square else total


def write(value: Joined, w: Writer) -> Any:
    parts = [_write_sum(piece, w) for piece in value.pieces]
    if value.dim is None:
        return functools.reduce(operator.add, parts)
    return aten.cat.default(parts, value.dim)
