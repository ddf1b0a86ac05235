"""Follows the deferred products of an ATen graph up to the reductions that use them.

This interprets the graph on factored tensors, and changes nothing. It knows only the operators that
`_apply` lists. Any other reads its operands as ordinary tensors, which must then be written out.
See NOTE [ Factored tensors ].
"""

import contextlib
import math
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from ..aliasing import Aliasing
from ..nodes import arguments_of, aten_name, dense_value, shape_of
from ..sizes import hint, numel_hint, same
from . import algebra, cancellation
from .algebra import Deferred, Factor, Factored, Index, Piece, Product, Step, SumOver, Unsupported
from .contraction import MEMORY_COST, count, plan_einsum
from .embeddings import RESHAPES, stacked_tables

NORMS = {"linalg_vector_norm", "norm"}
_MATMULS = {"bmm", "dot", "mm", "mv"}
_REDUCTIONS = {"mean", "sum", *NORMS, *_MATMULS}


def _numel(node: fx.Node) -> int:
    return numel_hint(shape_of(node))


def _is_real(node: object) -> bool:
    """Returns whether it is a node whose value is a real floating-point tensor with elements."""
    value = dense_value(node)
    return value is not None and value.is_floating_point() and numel_hint(value.shape) > 0


def _is_large(value: Factored) -> bool:
    """Returns whether the tensor, if written out, would be much larger than its factors."""
    in_factors = sum(count(algebra.finest(f.indices)) for term in value.terms for f in term.factors)
    return numel_hint(value.shape) * len(value.terms) > 2 * in_factors * len(value.pieces)


def _only_feeds_matmuls(node: fx.Node) -> bool:
    views = RESHAPES | {"expand", "permute", "t", "transpose"}
    return all(
        aten_name(user) in _MATMULS or (aten_name(user) in views and _only_feeds_matmuls(user))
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


class Analysis:
    """What can stay factored in a graph, given the nodes that are to be `written_out`."""

    def __init__(self, graph: fx.Graph, aliasing: Aliasing, written_out: set[fx.Node]) -> None:
        self._graph, self._aliasing, self._written_out = graph, aliasing, written_out
        #: The nodes whose users get a factored tensor.
        self.factored: dict[fx.Node, Factored] = {}
        #: Those among them that are deferred products.
        self.deferred: set[fx.Node] = set()
        #: The reductions that can be computed from factors. One whose result is still large is
        #: also in `factored`.
        self.reductions: dict[fx.Node, Factored] = {}
        for node in graph.nodes:
            if _is_real(node) and not aliasing.is_written(node, since=node):
                with contextlib.suppress(Unsupported):
                    self._visit(node)

    def _visit(self, node: fx.Node) -> None:
        name = aten_name(node)
        operands = [x for x in node.all_input_nodes if x in self.factored]
        if node.target is operator.getitem:
            self.factored[node] = self._part_of_split(node)
        elif name and operands:
            value = self._apply(node)
            is_reduced = name in _REDUCTIONS and _numel(node) < max(map(_numel, operands))
            # The algebra can do nothing more with pieces that are to be added, or with a root.
            can_go_on = (value.dim is not None or len(value.pieces) == 1) and name not in NORMS
            should_go_on = not is_reduced or (_is_large(value) and node not in self._written_out)
            if can_go_on and should_go_on:
                self.factored[node] = value
            if is_reduced:
                for piece in value.pieces:
                    # This raises Unsupported if the piece cannot be computed or checked.
                    cancellation.plan_with_checks(piece)
                self.reductions[node] = value
        elif node not in self._written_out and _is_large(value := self._as_product(node)):
            (piece,) = value.pieces
            self.deferred.add(node)
            self.factored[node] = Factored((Piece(piece.dims, Deferred(piece.expression, node)),))

    def _part_of_split(self, getitem: fx.Node) -> Factored:
        """Follows one result of the split by which jacrev divides its rows among the outputs."""
        split, position = getitem.all_input_nodes[0], getitem.args[1]
        if aten_name(split) != "split_with_sizes" or not isinstance(position, int):
            raise Unsupported
        if not (whole := self.factored.get(split.all_input_nodes[0])):
            raise Unsupported
        dim = arguments_of(split)["dim"] % len(whole.shape)
        lengths = [part.shape[dim] for part in split.meta["val"]]
        return Factored((whole.split(dim, lengths)[position],))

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
        is_written = self._aliasing.is_written
        if is_written(found.cotangent, node) or is_written(found.ids, found.shifted_ids):
            raise Unsupported
        samples, *tokens = shape_of(found.ids)
        sample, token = Index(samples), Index(math.prod(tokens))
        row, column = Index(found.rows, can_split=False), Index(shape_of(node)[1])
        ids = Factor(found.ids, (sample, token), one_hot=row)
        cotangents = Factor(found.cotangent, (sample, token, column))
        tables = SumOver(Product(ids, cotangents), (token,))
        return Factored((Piece(((sample, row), (column,)), tables),))

    def _operand(self, user: fx.Node, node: object, rank: int = 0, *steps: Step) -> Factored:
        """Returns an argument of `user` as a factored tensor, unsqueezed to at least `rank`."""
        if not isinstance(node, fx.Node) or (value := dense_value(node)) is None:
            raise Unsupported
        # A factor is read only at the reduction, so it must not change after this use.
        if value.is_complex() or not _numel(node) or self._aliasing.is_written(node, since=user):
            raise Unsupported
        if node in self.factored and not steps:
            found = self.factored[node]
        else:
            found = Factored((Piece.of(node, shape_of(node), steps),))
        return found.view([1] * (rank - value.dim()) + found.shape) if rank > value.dim() else found

    def _apply(self, node: fx.Node) -> Factored:
        """Applies a node's operator to factored tensors. For a norm it returns the square."""
        name, shape, named = aten_name(node), shape_of(node), arguments_of(node)
        given: list[Any] = [*named.values(), None]
        first, second = given[:2]
        if name == "cat":
            dim = named["dim"] % len(shape)
            parts = [self._operand(node, x) for x in first if _numel(x)]
            if any(part.dim not in (None, dim) for part in parts):
                raise Unsupported
            return Factored(tuple(piece for part in parts for piece in part.pieces), dim)
        x = self._operand(node, first, len(shape) if name in ("add", "div", "mul", "sub") else 0)
        rank = len(x.shape)
        match name:
            case "div" if named.get("rounding_mode"):
                raise Unsupported
            case _ if name in RESHAPES and "dtype" not in named:
                return x.view(shape)
            case "expand" if same(math.prod(shape), math.prod(x.shape)):
                return x.view(shape)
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
            case "mul":
                return x.times(x if second is first else self._operand(node, second, rank))
            case "div" if second not in self.factored and _is_real(second):
                return x.times(self._operand(node, second, rank, Step("reciprocal")))
            case "add" | "sub" if isinstance(alpha := named["alpha"], int | float):
                y = self._operand(node, second, rank)
                return x.plus(y.scaled(alpha if name == "add" else -alpha))
            case _ if name in _MATMULS:
                return x.matmul(self._operand(node, second)).view(shape)
            case _ if name in _REDUCTIONS and rank:
                if name in NORMS and second not in (2, None):
                    raise Unsupported
                dims = sorted({d % rank for d in named.get("dim") or range(rank)})
                total = (x.times(x) if name in NORMS else x).sum(dims)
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
                sources = (factor.source for term in value.terms for factor in term.factors)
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
