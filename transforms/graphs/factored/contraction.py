"""Plans how to compute a factored tensor: in the cheapest order, or in the program's own.

A `Plan` has an estimated cost, so that orders can be compared without computing anything. The one
that is chosen is then given an `Evaluator`, which computes tensors, or a `GraphWriter`, which adds
nodes to a graph. See NOTE [ Factored tensors ].
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from ...core import internals
from .. import compiler_internals
from ..sizes import Size, numel_hint, same
from . import exact_products
from .algebra import (
    Deferred,
    Expression,
    Factor,
    Index,
    Indices,
    Masked,
    NanToNum,
    Number,
    Plus,
    Product,
    Square,
    SumOver,
    Term,
    Unsupported,
    Where,
    extent,
    finest,
    free_indices,
    union,
)

#: Costs are in multiplications. Writing an element, or reading it back, costs about this many.
MEMORY_COST = 16
#: The search for the best order is exponential, so it is made among at most this many operands.
_MOST_SEARCHED = 6
#: The steps of a factor that round, and so are made in the working dtype.
_ARITHMETIC = {"abs", "mul", "reciprocal", "square"}


def count(indices: Iterable[Index]) -> int:
    """Returns the number of elements of a tensor with these indices, in the call being compiled."""
    return numel_hint(index.size for index in indices)


class Plan(NamedTuple):
    """A way to make a tensor, whose elements are in the order of `indices`, in any shape."""

    make: Callable[["Evaluator"], Tensor]
    indices: Indices
    cost: float = 0

    def then(self, f: Callable[[Tensor], Tensor]) -> "Plan":
        """Applies an elementwise function to the result."""
        return self._replace(make=lambda ev: f(self.make(ev)))


class Evaluator:
    """Carries out a plan on real tensors, computing in `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def size(self, size: Size) -> Size:
        return size

    def source_of(self, factor: Factor) -> Tensor:
        assert isinstance(factor.source, Tensor)
        return factor.source

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def shape(self, dims: Iterable[Indices]) -> list[Size]:
        return [self.size(extent(dim)) for dim in dims]

    def read(self, factor: Factor) -> Tensor:
        """Returns a factor after its steps. It keeps its own dtype if they do no arithmetic."""
        x = self.source_of(factor)
        for step in factor.steps:
            if isinstance(step, Where):
                dims = one_dim_each(finest(step.indices))
                x = torch.where(
                    self.run(_mask(step.mask), dims), x.reshape(self.shape(dims)), False
                )
            else:
                x = x.to(self.dtype) if step.method in _ARITHMETIC else x
                x = getattr(x, step.method)(*internals.tree_map(self.size, step.args))
        return x

    def run(self, plan: Plan, dims: Sequence[Indices]) -> Tensor:
        """Makes the plan's tensor, arranged as `dims`. A dim that it lacks has size one."""
        x = plan.make(self).reshape(self.shape(one_dim_each(plan.indices)))
        dims = [tuple(i for i in dim if i in plan.indices) for dim in dims]
        order = [plan.indices.index(i) for dim in dims for i in dim]
        return x.permute(order).reshape(self.shape(dims))


def one_dim_each(indices: Indices) -> list[Indices]:
    return [(index,) for index in indices]


class _SharingTracer(fx.proxy.GraphAppendingTracer):
    """Adds each distinct call only once, so that a result and its check share their work."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.made: dict[tuple[fx.node.Target, str], fx.Node] = {}

    def create_node(self, kind: str, target: fx.node.Target, *args: Any, **kwargs: Any) -> fx.Node:
        # A copy is made so that it can be changed, and so is never shared.
        if (key := (target, repr(args))) not in self.made or target == "clone":
            self.made[key] = super().create_node(kind, target, *args, **kwargs)
        return self.made[key]


class GraphWriter(Evaluator):
    """Carries out a plan by adding nodes to a graph, with an fx.Proxy for each tensor and size."""

    def __init__(
        self, graph: fx.Graph, dtype: torch.dtype, may_be_differentiated: bool, may_round: bool
    ) -> None:
        super().__init__(dtype)
        self.may_be_differentiated = may_be_differentiated
        #: Whether TF32 will do, as it does where the program itself has a matmul.
        self.may_round = may_round
        self.tracer = _SharingTracer(graph)
        self._copies: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self.symbols = {
            value.node.expr: fx.Proxy(node, self.tracer)
            for node in graph.find_nodes(op="placeholder")
            if isinstance(value := node.meta.get("val"), torch.SymInt)
        }

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if self.may_round or self.dtype != torch.float32 or not exact_products.are_needed():
            return a @ b
        return cast(Tensor, torch.ops._vmap.exact_matmul.default(a, b))

    def size(self, size: Size) -> Size:
        """Computes a symbolic size from the sizes that are inputs of the graph."""
        if isinstance(size, fx.Node):
            return cast(Size, fx.Proxy(size, self.tracer))
        if not isinstance(size, torch.SymInt):
            return size
        if size.node.expr.is_number:
            return int(size.node.expr)
        return cast(Size, compiler_internals.evaluate_size(size, self.symbols))

    def source_of(self, factor: Factor) -> Tensor:
        assert isinstance(factor.source, fx.Node)
        source = cast(Tensor, fx.Proxy(factor.source, self.tracer))
        if not factor.copied_before:
            return source
        if (key := (factor.source, factor.copied_before)) not in self._copies:
            with self.tracer.graph.inserting_before(factor.copied_before):
                self._copies[key] = self.tracer.graph.call_method("clone", (factor.source,))
        return cast(Tensor, fx.Proxy(self._copies[key], self.tracer))


def _mask(factor: Factor) -> Plan:
    return Plan(lambda ev: ev.read(factor), finest(factor.indices))


def reading(factor: Factor) -> Plan:
    """Plans to read a factor. For a one-hot factor that gives its ids, and not their encoding."""

    def make(ev: Evaluator) -> Tensor:
        return ev.read(factor) if factor.one_hot else ev.read(factor).to(ev.dtype)

    return Plan(make, finest(factor.indices))


def _scaled(plan: Plan, scale: float, divisor: Size) -> Plan:
    if scale == 1 and same(divisor, 1):
        return plan
    return plan._replace(make=lambda ev: plan.make(ev) * scale / ev.size(divisor))


def _elementwise(op: Callable[[Tensor, Tensor], Tensor], a: Plan, b: Plan) -> Plan:
    # The result takes the larger operand's order, so only the smaller one is transposed.
    indices = union(*sorted((a.indices, b.indices), key=count, reverse=True))
    dims = one_dim_each(indices)
    cost = a.cost + b.cost + MEMORY_COST * count(indices)
    return Plan(lambda ev: op(ev.run(a, dims), ev.run(b, dims)), indices, cost)


def summed(plan: Plan, kept: Indices) -> Plan:
    """Sums over each index that is not in `kept`."""
    if not (gone := [d for d, index in enumerate(plan.indices) if index not in kept]):
        return plan
    return Plan(
        lambda ev: ev.run(plan, one_dim_each(plan.indices)).sum(gone),
        tuple(index for index in plan.indices if index in kept),
        plan.cost + count(plan.indices),
    )


def _contracted(a: Plan, b: Plan, kept: Indices) -> Plan:
    """Multiplies two tensors, and sums over each index that is not in `kept`, by mm or bmm.

    `kept` begins with the indices of the final result, whose order spares a transposition.
    """
    a, b = summed(a, kept + b.indices), summed(b, kept + a.indices)
    inner = tuple(i for i in a.indices if i not in kept)
    batch = tuple(i for i in a.indices if i in b.indices and i in kept)
    rows, columns = (tuple(i for i in x.indices if i not in batch + inner) for x in (a, b))
    if not inner or not (rows or columns):
        return summed(_elementwise(operator.mul, a, b), kept)
    if rows and columns and kept.index(columns[0]) < kept.index(rows[0]):
        a, b, rows, columns = b, a, columns, rows
    indices = batch + rows + columns
    cost = a.cost + b.cost + count(indices + inner) + MEMORY_COST * count(indices)

    def make(ev: Evaluator) -> Tensor:
        first = [batch] if batch else []
        return ev.matmul(ev.run(a, [*first, rows, inner]), ev.run(b, [*first, inner, columns]))

    return Plan(make, indices, cost)


def _with_smallest_pair_joined(operands: Sequence[Plan], result: Indices) -> list[Plan]:
    def size(pair: tuple[int, int]) -> int:
        return count(union(*(operands[i].indices for i in pair)))

    first, second = min(itertools.combinations(range(len(operands)), 2), key=size)
    others = [x for i, x in enumerate(operands) if i not in (first, second)]
    kept = union(result, *(x.indices for x in others))
    return [*others, _contracted(operands[first], operands[second], kept)]


def _cheapest_einsum(operands: Sequence[Plan], result: Indices) -> Plan:
    """Tries every order of pairwise contractions, by dynamic programming over the subsets."""
    while len(operands) > _MOST_SEARCHED:
        operands = _with_smallest_pair_joined(operands, result)

    @functools.cache
    def best(chosen: frozenset[int]) -> Plan:
        kept = union(result, *(x.indices for i, x in enumerate(operands) if i not in chosen))
        first, *others = sorted(chosen)
        if not others:
            return summed(operands[first], kept)
        subsets = (itertools.combinations(others, n + 1) for n in range(len(others)))
        halves = map(frozenset, itertools.chain.from_iterable(subsets))
        plans = (_contracted(best(chosen - half), best(half), kept) for half in halves)
        return min(plans, key=lambda plan: plan.cost)

    return best(frozenset(range(len(operands))))


def _gathered(table: Plan, one_hot: Index, ids: Plan) -> Plan:
    """Contracts a tensor with one-hot ids, which is a gather along that index."""
    indices = union(ids.indices, tuple(i for i in table.indices if i is not one_hot))
    dims = one_dim_each(indices)

    def make(ev: Evaluator) -> Tensor:
        source = ev.run(table, [*dims, (one_hot,)]).expand([*ev.shape(dims), -1])
        return source.gather(-1, ev.run(ids, [*dims, ()]).expand([*ev.shape(dims), 1]).long())

    return Plan(make, indices, table.cost + MEMORY_COST * count(indices))


def _scattered(rows: Plan, one_hot: Index, ids: Plan, onto: Plan | None) -> Plan:
    """Multiplies by one-hot ids and sums over their tokens, which is an index_add."""
    rest = tuple(index for index in rows.indices if index not in ids.indices)

    def make(ev: Evaluator) -> Tensor:
        source, dims = ev.run(rows, [ids.indices, rest]), [(one_hot,), rest]
        table = ev.run(onto, dims) if onto else source.new_zeros(ev.shape(dims))
        return table.index_add(0, ev.run(ids, [ids.indices]), source)

    indices = one_hot, *rest
    return Plan(make, indices, rows.cost + (onto.cost if onto else MEMORY_COST * count(indices)))


def _as_numbers(mask: Plan) -> Plan:
    return mask._replace(make=lambda ev: mask.make(ev).to(ev.dtype))


def plan_einsum(term: Term, result: Indices, onto: Plan | None = None) -> Plan:
    """Finds the cheapest order for a term, which is added to `onto` if that is given."""
    operands = [reading(factor) for factor in term.factors if not factor.one_hot]
    ids: dict[Index, Plan] = {}
    for factor in term.factors:
        if factor.one_hot in ids:
            # The product of two encodings is the first one, wherever their ids are equal.
            are_equal = _elementwise(torch.eq, ids[factor.one_hot], reading(factor))
            operands.append(_as_numbers(are_equal))
        elif factor.one_hot:
            ids[factor.one_hot] = reading(factor)
    for index in ids:
        operands = [_gathered(x, index, ids[index]) if index in x.indices else x for x in operands]
    match [index for index in ids if index in result]:
        case []:
            plan = _scaled(_cheapest_einsum(operands, result), term.scale, term.divisor)
            return _elementwise(operator.add, onto, plan) if onto else plan
        case [index] if not set(ids[index].indices) & set(result):
            kept = ids[index].indices + tuple(i for i in result if i is not index)
            rows = _scaled(_cheapest_einsum(operands, kept), term.scale, term.divisor)
            return _scattered(rows, index, ids[index], onto)
    raise Unsupported


def in_cheapest_order(terms: Iterable[Term], result: Indices) -> Plan:
    """Plans the sum of the terms, as a tensor with the indices `result`."""
    # A tied embedding's rows come last, so that they need no table of their own.
    first, *others = sorted(terms, key=lambda term: any(f.one_hot for f in term.factors))
    plan = plan_einsum(first, result)
    for term in others:
        plan = plan_einsum(term, result, onto=plan)
    return plan


def _embedding_gradients(ids: Factor, one_hot: Index, rows: Plan, kept: Indices) -> Plan:
    """Adds each row into its sample's table, as the backward of an embedding does."""
    samples = tuple(i for i in finest(ids.indices) if i in kept)
    tokens = tuple(i for i in finest(ids.indices) if i not in kept)
    columns = tuple(i for i in rows.indices if i not in samples + tokens)

    def make(ev: Evaluator) -> Tensor:
        source = ev.run(rows, [samples, tokens, columns])
        where = ev.run(reading(ids), [samples, tokens, ()]).long().expand_as(source)
        zeros = source.new_zeros(ev.shape([samples, (one_hot,), columns]))
        return zeros.scatter_add(1, where, source)

    return Plan(make, (*samples, one_hot, *columns))


def _nan_to_num(x: NanToNum, values: Tensor) -> Tensor:
    """The values may be wider than the program's, in which all above the limit are infinite."""
    result = torch.zeros_like(values) if x.is_count else values
    places = values.isnan(), values > x.limit, values < -x.limit
    for is_there, number in zip(places, x.numbers, strict=True):
        result = result.masked_fill(is_there, number)
    return result


def _selected(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask != 0, values, 0)


def in_program_order(x: Expression) -> Plan:
    """Plans to write out every intermediate tensor that eager code would."""
    match x:
        case Factor():
            return reading(x)
        case Deferred(part):
            return in_program_order(part)
        case Square(part):
            return in_program_order(part).then(torch.square)
        case NanToNum(part):
            return in_program_order(part).then(functools.partial(_nan_to_num, x))
        case Masked(left, right):
            return _elementwise(_selected, in_program_order(left), in_program_order(right))
        case Plus(left, right):
            return _elementwise(operator.add, in_program_order(left), in_program_order(right))
        case Product(left, Number(scale, divisor)):
            return _scaled(in_program_order(left), scale, divisor)
        case SumOver(Product(Factor(one_hot=Index() as one_hot) as ids, rows)):
            return _embedding_gradients(ids, one_hot, in_program_order(rows), free_indices(x))
        case SumOver(Product(left, right)) if not isinstance(right, Number):
            return _contracted(in_program_order(left), in_program_order(right), free_indices(x))
        case SumOver(part):
            return summed(in_program_order(part), free_indices(x))
        case Product(left, right):
            return _elementwise(operator.mul, in_program_order(left), in_program_order(right))
    raise AssertionError(f"{x} is not a tensor")
