"""Follows the deferred products of an ATen graph up to the reductions that use them.

This interprets the graph on factored tensors, and changes nothing. It knows only the operators that
`_apply` lists. Any other reads its operands as ordinary tensors, which must then be written out.
See NOTE [ Factored tensors ].
"""

import contextlib
import math
import operator
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..aliasing import Aliasing
from ..nodes import arguments_of, aten_name, dense_value, shape_of
from ..sizes import at_most, hint, numel_hint, same
from . import algebra, cancellation, finiteness
from .algebra import (
    Deferred,
    Factor,
    Factored,
    Index,
    NanToNum,
    Piece,
    Product,
    Step,
    SumOver,
    Unsupported,
)
from .contraction import MEMORY_COST, count, plan_einsum
from .embeddings import RESHAPES, stacked_tables

_NORMS = {"linalg_vector_norm", "norm"}
#: For these the analysis gives the square of the result.
ROOTS = {"std", *_NORMS}
MATMULS = {"bmm", "dot", "mm", "mv"}
_REDUCTIONS = {"mean", "sum", "var", *ROOTS, *MATMULS}
#: The views that keep the elements in their order, and all that the analysis follows.
_FLAT_VIEWS = {"_unsafe_view", "squeeze", "unsqueeze", "view"}
VIEWS = {"expand", "permute", "t", "transpose", *_FLAT_VIEWS}
#: For these, on a test of finiteness, it gives the number of exceptions.
_COUNTS = {"all", "any", "sum"}
_ELEMENTWISE = {"add", "div", "mul", "sub"}


def _numel(node: fx.Node) -> int:
    return numel_hint(shape_of(node))


def _is_real(node: object) -> bool:
    """Returns whether it is a node whose value is a real floating-point tensor with elements."""
    value = dense_value(node)
    return value is not None and value.is_floating_point() and numel_hint(value.shape) > 0


def _is_symbolic_number(node: object) -> bool:
    """Returns whether it is a node that computes a size, or a float that Dynamo lets change."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(value, torch.SymInt | torch.SymFloat)


def _is_contiguous(value: torch.Tensor) -> bool:
    """Unlike Tensor.is_contiguous, this adds no guard on symbolic sizes."""
    sizes, strides = value.shape, value.stride()
    return all(
        same(n, 1) or same(strides[d], math.prod(sizes[d + 1 :])) for d, n in enumerate(sizes)
    )


def _is_large(value: Factored) -> bool:
    """Returns whether the tensor, if written out, would be much larger than its factors."""
    in_factors = sum(count(algebra.finest(f.indices)) for term in value.terms for f in term.factors)
    return numel_hint(value.shape) * len(value.terms) > 2 * in_factors * len(value.pieces)


def _only_feeds_matmuls(node: fx.Node) -> bool:
    views = RESHAPES | VIEWS
    return all(
        aten_name(user) in MATMULS or (aten_name(user) in views and _only_feeds_matmuls(user))
        for user in node.users
    )


def _can_skip_cast(node: fx.Node) -> bool:
    """Returns whether a cast is exact, or is autocast's before a matmul that rounds as much."""
    before, after = (x.meta["val"] for x in (node.all_input_nodes[0], node))
    halves = torch.bfloat16, torch.float16
    if before.device != after.device:
        return False
    if before.dtype in (*halves, torch.float32) and after.dtype in (torch.float32, torch.float64):
        return True
    is_autocast = before.dtype == torch.float32 and after.dtype in halves
    return before.dtype == after.dtype or (is_autocast and _only_feeds_matmuls(node))


def _dims(named: dict[str, Any], rank: int) -> list[int]:
    """Returns the dimensions that a reduction with these arguments runs over."""
    given = named.get("dim")
    return sorted({d % rank for d in ([given] if isinstance(given, int) else given or range(rank))})


def _constant(node: object) -> float | None:
    """Returns the number that an argument is, or that fills it, if the graph says so."""
    if not isinstance(node, fx.Node):
        return node if isinstance(node, int | float) else None
    name = aten_name(node)
    if name in ("new_zeros", "zeros", "zeros_like"):
        return 0
    if name in ("full", "full_like", "new_full", "scalar_tensor"):
        named = arguments_of(node)
        number = named.get("fill_value", named.get("s"))
        return number if isinstance(number, int | float) else None
    if name in ("lift_fresh", "lift_fresh_copy") and not shape_of(node):
        # Only a number of Python's becomes such a tensor, as in `g[mask] = 0`.
        (attribute,) = node.all_input_nodes
        if attribute.op == "get_attr":
            return float(getattr(node.graph.owning_module, str(attribute.target)).item())
    return None


class Analysis:
    """What can stay factored in a graph, given the nodes that are to be `written_out`."""

    def __init__(self, graph: fx.Graph, aliasing: Aliasing, written_out: set[fx.Node]) -> None:
        self._graph, self.aliasing, self._written_out = graph, aliasing, written_out
        #: The nodes whose users get a factored tensor.
        self.factored: dict[fx.Node, Factored] = {}
        #: Those among them that are deferred products.
        self.deferred: set[fx.Node] = set()
        #: The reductions that can be computed from factors. One whose result is still large is
        #: also in `factored`.
        self.reductions: dict[fx.Node, Factored] = {}
        #: The nodes that test the elements of a factored tensor for being finite.
        self.tests: dict[fx.Node, finiteness.Test] = {}
        for node in graph.nodes:
            value = dense_value(node)
            if value is None or not _numel(node):
                continue
            is_written = aliasing.is_written(node, since=node)
            if not is_written or (aten_name(node) in _REDUCTIONS and _is_contiguous(value)):
                with contextlib.suppress(Unsupported):
                    (self._visit if value.is_floating_point() else self._visit_test)(node)
            if is_written:
                # A reduction's result may be changed afterwards, but then it must be written out.
                self.factored.pop(node, None)
                self.deferred.discard(node)

    def _add_reduction(self, node: fx.Node, value: Factored) -> None:
        for piece in value.pieces:
            # This raises Unsupported if the piece cannot be computed or checked.
            cancellation.plan_with_checks(piece)
        self.reductions[node] = value

    def _visit_test(self, node: fx.Node) -> None:
        name = aten_name(node)
        if name in _COUNTS and (test := self.tests.get(node.all_input_nodes[0])):
            named = arguments_of(node)
            counted = (test.negated() if name == "all" else test).as_numbers()
            # Unlike sum, `all` and `any` take an empty list for no dimension.
            if _numel(node) == _numel(node.all_input_nodes[0]):
                raise Unsupported
            total = counted.sum(_dims(named, len(counted.shape)))
            self._add_reduction(node, total.view(shape_of(node)))
        elif node.meta["val"].dtype == torch.bool:
            self.tests[node] = finiteness.as_test(node, self.factored, self.tests)

    def _visit(self, node: fx.Node) -> None:
        name = aten_name(node)
        operands = [x for x in node.all_input_nodes if x in self.factored]
        if node.target is operator.getitem:
            self.factored[node] = self._part_of_split(node)
        elif name and operands:
            value = self._apply(node)
            is_reduced = name in _REDUCTIONS and _numel(node) < max(map(_numel, operands))
            can_go_on = not value.has_parts_to_add and name not in ROOTS
            should_go_on = not is_reduced or (_is_large(value) and node not in self._written_out)
            if can_go_on and should_go_on:
                self.factored[node] = value
            if is_reduced:
                self._add_reduction(node, value)
        elif node not in self._written_out and _is_large(value := self._as_product(node)):
            (piece,) = value.pieces
            self.deferred.add(node)
            self.factored[node] = Factored((Piece(piece.dims, Deferred(piece.expression, node)),))

    def _part_of_split(self, getitem: fx.Node) -> Factored:
        """Follows one result of a split, such as that by which jacrev divides its rows."""
        split, position = getitem.all_input_nodes[0], getitem.args[1]
        if aten_name(split) not in ("split", "split_with_sizes") or not isinstance(position, int):
            raise Unsupported
        if not (whole := self.factored.get(split.all_input_nodes[0])):
            raise Unsupported
        dim = arguments_of(split)["dim"] % len(whole.shape)
        lengths = [part.shape[dim] for part in split.meta["val"]]
        return whole.narrow(dim, sum(lengths[:position]), lengths[position])

    def _as_product(self, node: fx.Node) -> Factored:
        """Expresses a node as a product of its ordinary operands, if it is one."""
        name = aten_name(node)
        if name == "_rnn_weight_grad":
            g, x = (self._operand(node, t) for t in node.args)
            steps = math.prod(g.shape[1:-1])
            g = g.view([g.shape[0], steps, g.shape[-1], 1])
            x = x.view([x.shape[0], steps, 1, x.shape[-1]])
            return g.times(x).sum([1]).view(shape_of(node))
        if name == "embedding_dense_backward":
            return self._embedding_gradients(node)
        if name in ("bmm", "mm") or (name == "mul" and all(map(_is_real, node.args))):
            return self._apply(node)
        raise Unsupported

    def _embedding_gradients(self, node: fx.Node) -> Factored:
        """Expresses the samples' tables as one-hot ids times the cotangents of their rows."""
        if not (found := stacked_tables(node)) or same(found.rows, 1):
            raise Unsupported
        samples, *tokens = shape_of(found.ids)
        sample, token = Index(samples), Index(math.prod(tokens))
        row, column = Index(found.rows, can_split=False), Index(shape_of(node)[1])
        ids = replace(self._factor(found.shifted_ids, found.ids, (sample, token)), one_hot=row)
        cotangents = self._factor(node, found.cotangent, (sample, token, column))
        tables = SumOver(Product(ids, cotangents), (token,))
        return Factored((Piece(((sample, row), (column,)), tables),))

    def _factor(self, user: fx.Node, node: fx.Node, indices: algebra.Indices) -> Factor:
        """A factor is read only at the reduction, so one that may change by then is copied."""
        may_change = self.aliasing.is_written(node, since=user)
        # Its indices give it a shape, so several views of one tensor can be one source.
        while aten_name(node) in _FLAT_VIEWS and "dtype" not in arguments_of(node):
            if node.args[0] in self.factored:
                break
            node = node.all_input_nodes[0]
        return Factor(node, indices, copied_before=user if may_change else None)

    def _operand(self, user: fx.Node, node: object, rank: int = 0, *steps: Step) -> Factored:
        """Returns an argument of `user` as a factored tensor.

        With a `rank`, the caller broadcasts it. So it is unsqueezed to that, and not expanded.
        """
        if not isinstance(node, fx.Node) or (value := dense_value(node)) is None:
            raise Unsupported
        if value.is_complex() or not _numel(node) or node in self.tests:
            raise Unsupported
        if node in self.factored and not steps:
            found = self.factored[node]
        elif rank and aten_name(node) == "expand" and self._is_followed(user):
            return self._operand(user, node.args[0], rank, *steps)
        else:
            factor = self._factor(user, node, tuple(map(Index, value.shape)))
            found = Factored((Piece.of(factor.then(*steps)),))
        return found.view([1] * (rank - value.dim()) + found.shape) if rank > value.dim() else found

    def _is_followed(self, node: fx.Node) -> bool:
        return any(x in self.factored for x in node.all_input_nodes)

    def _number(self, node: object) -> float | None:
        is_changed = isinstance(node, fx.Node) and self.aliasing.is_written(node, since=node)
        return None if is_changed else _constant(node)

    def _where(self, node: fx.Node, mask: object, chosen: object, other: object) -> Factored:
        """Returns where(mask, chosen, other)."""
        rank = len(shape_of(node))
        if isinstance(mask, fx.Node) and (test := self.tests.get(mask)):
            for kept, filler, is_filled in (chosen, other, test.negated()), (other, chosen, test):
                is_tested = isinstance(kept, fx.Node) and self.factored.get(kept) is test.tested
                if is_tested and (number := self._number(filler)) is not None:
                    return is_filled.filled(number)
            raise Unsupported

        def side(value: object, *steps: Step) -> Factored:
            # The mask of index_put stands for the first dimensions, and any other for the last.
            is_taken = self._operand(
                node, mask, 0 if aten_name(node) == "index_put" else rank, *steps
            )
            is_taken = is_taken.view(is_taken.shape + [1] * (rank - len(is_taken.shape)))
            return self._operand(node, value, rank).masked(is_taken)

        if self._number(other) == 0:
            return side(chosen)
        if self._number(chosen) == 0:
            return side(other, Step("logical_not"))
        return side(chosen).plus(side(other, Step("logical_not")))

    def _apply(self, node: fx.Node) -> Factored:
        """Applies a node's operator to factored tensors. For a norm it returns the square."""
        return self._before_broadcasting(node).expand(shape_of(node))

    def _before_broadcasting(self, node: fx.Node) -> Factored:
        name, shape, named = aten_name(node), shape_of(node), arguments_of(node)
        given: list[Any] = [*named.values(), None]
        first, second = given[:2]
        match name, given:
            case "cat", _:
                parts = (self._operand(node, x) for x in first if _numel(x))
                return Factored(tuple(parts), named["dim"] % len(shape))
            case "where", [mask, chosen, other, _]:
                return self._where(node, mask, chosen, other)
            case "masked_fill", [kept, mask, filler, _]:
                return self._where(node, mask, filler, kept)
            case "index_put", [kept, [fx.Node() as mask], filler, False, _]:
                if mask.meta["val"].dtype != torch.bool or shape_of(filler):
                    raise Unsupported
                return self._where(node, mask, filler, kept)
        x = self._operand(node, first, len(shape) if name in ("expand", *_ELEMENTWISE) else 0)
        rank = len(x.shape)
        match name:
            case "div" if named.get("rounding_mode"):
                raise Unsupported
            case _ if name in RESHAPES and "dtype" not in named:
                return x.view(shape)
            case "expand":
                return x
            case "detach":
                return x.with_expressions(
                    lambda y: algebra.with_factors(y, lambda f: f.then(Step("detach")))
                )
            case "select" | "slice" if named.get("step", 1) == 1 and rank:
                dim, start = named["dim"] % rank, named.get("index", named.get("start")) or 0
                if not isinstance(start, int) or not at_most(-start, x.shape[dim]):
                    raise Unsupported
                length = shape[dim] if name == "slice" else 1
                return x.narrow(dim, start + x.shape[dim] if start < 0 else start, length).view(
                    shape
                )
            case "nan_to_num":
                limit = torch.finfo(node.meta["val"].dtype).max
                pairs = zip(given[1:4], (0.0, limit, -limit), strict=True)
                nan, above, below = (usual if n is None else n for n, usual in pairs)
                if not all(isinstance(n, int | float) for n in (nan, above, below)):
                    raise Unsupported
                return x.with_expressions(lambda y: NanToNum(y, (nan, above, below), limit))
            case "_to_copy" if _can_skip_cast(node):
                return x
            case "permute":
                return x.permute([d % rank for d in second])
            case "t" | "transpose" if rank > 1:
                a, b = named.get("dim0", 0) % rank, named.get("dim1", 1) % rank
                return x.permute([{a: b, b: a}.get(d, d) for d in range(rank)])
            case "neg":
                return x.scaled(-1)
            case "abs" if all(aten_name(y) == "pow" and y.args[1] == 2 for y in node.users):
                return x
            case "pow" if second == 2:
                return x.times(x)
            case "mul" | "div" if isinstance(second, int | float) and second:
                return x.scaled(second if name == "mul" else 1 / second)
            case "mul" | "div" if _is_symbolic_number(second):
                steps = [Step("mul", (second,)), *([Step("reciprocal")] if name == "div" else [])]
                return x.each(lambda piece: piece.times_ones([1] * rank, *steps))
            case "mul":
                return x.times(x if second is first else self._operand(node, second, rank))
            case "div" if second not in self.factored and _is_real(second):
                return x.times(self._operand(node, second, rank, Step("reciprocal")))
            case "add" | "sub" if isinstance(alpha := named["alpha"], int | float):
                y = self._operand(node, second, rank)
                return x.plus(y.scaled(alpha if name == "add" else -alpha))
            case _ if name in MATMULS:
                return x.matmul(self._operand(node, second)).view(shape)
            case "std" | "var" if rank and isinstance(named.get("correction", ""), int | None):
                dims, correction = _dims(named, rank), named["correction"]
                length = math.prod(x.shape[d] for d in dims)
                centred = x.plus(x.sum(dims).scaled(-1, length))
                freedom = length - (1 if correction is None else correction)
                if not at_most(1, freedom):
                    raise Unsupported
                return centred.times(centred).sum(dims).scaled(1, freedom).view(shape)
            case _ if name in ("mean", "sum", *_NORMS) and rank:
                if name in _NORMS and second not in (2, None):
                    raise Unsupported
                dims = _dims(named, rank)
                total = (x.times(x) if name in _NORMS else x).sum(dims)
                length = math.prod(x.shape[d] for d in dims) if name == "mean" else 1
                return total.scaled(1, length).view(shape)
        raise Unsupported

    def live_nodes(self) -> set[fx.Node]:
        """Returns the nodes that would remain, if each reduction read only its factors."""
        live: set[fx.Node] = set()
        for node in reversed(self._graph.nodes):
            if node not in live and not node.is_impure():
                continue
            if value := self.reductions.get(node):
                sources = (x for term in value.terms for f in term.factors for x in f.sources())
                live.update(source for source in sources if isinstance(source, fx.Node))
            else:
                live.update(node.all_input_nodes)
        return live

    def cheaper_written_out(self, reductions: dict[fx.Node, Factored]) -> set[fx.Node]:
        """Returns the deferred products that save less than these reductions of them cost."""
        extra_cost: dict[fx.Node, float] = defaultdict(float)
        for node, value in reductions.items():
            # The ordinary reduction reads each product, and a matmul also multiplies it.
            width = min(map(hint, shape_of(node))) if aten_name(node) == "mm" else 0
            for product in value.deferred:
                extra_cost[product] -= (MEMORY_COST + width) * _numel(product)
            for piece in value.pieces:
                for term in piece.terms:
                    for product in term.deferred:
                        cost = plan_einsum(term, piece.indices).cost
                        extra_cost[product] += cost // len(term.deferred)
        return {node for node, cost in extra_cost.items() if cost > self._cost_of_writing(node)}

    def _cost_of_writing(self, product: fx.Node) -> float:
        (piece,) = self.factored[product].pieces
        if any(factor.one_hot for factor in piece.terms[0].factors):
            return MEMORY_COST * _numel(product)
        return plan_einsum(piece.terms[0], piece.indices).cost
