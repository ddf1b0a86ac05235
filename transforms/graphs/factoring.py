"""A pass over an ATen graph, so that per-sample gradients are not written out to be reduced.

Such a gradient is a product with a short inner dimension, a seed. It is followed as its factors
through views, scaling, sums and cat, up to a cut: a reduction whose result is needed, and is
computed from the factors. A seed is left alone if something else needs it, or if that is cheaper.
The result of a cut is checked each time it is computed; see NOTE [ Cancellation among factors ].
"""

import functools
import itertools
import math
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx

from ..core import internals
from ..core.internals import tree_leaves
from . import cancellation, contraction
from .aten_nodes import (
    VIEWS,
    arguments_of,
    is_real,
    mask_padding_rows,
    name_of,
    numel_of,
    shape_of,
    squeeze_out_of_place,
    stacked_tables,
    storages_of,
)
from .contraction import MEMORY_COST, count, usual
from .factors import Factor, Index, Joined, Product, Seed, Sum, Total, Unsupported, leaves, same

aten = torch.ops.aten

_PRODUCTS = {"bmm", "dot", "mm", "mv"}
_NORMS = {"linalg_vector_norm", "norm"}
_REDUCTIONS = {"mean", "sum", *_NORMS, *_PRODUCTS}


def _is_large(value: Joined) -> bool:
    """Whether the tensor, if written out, would have many more elements than its factors have."""
    factors = sum(count(leaves(f.indices)) for term in value.terms for f in term.factors)
    return math.prod(map(usual, value.shape)) * len(value.terms) > 2 * factors * len(value.pieces)


class _Analysis:
    """Follows the seeds of a graph up to their cuts, without changing the graph."""

    def __init__(self, graph: fx.Graph, banned: set[fx.Node]) -> None:
        #: The seeds and cuts that are written out, and so are ordinary tensors to their users.
        self.banned = banned
        self.values: dict[fx.Node, Joined] = {}
        self.seeds: set[fx.Node] = set()
        self.cuts: dict[fx.Node, Joined] = {}
        #: The position in the graph of each node, and of the last write into each storage. A write
        #: into one input counts for all of them, since a later call may pass inputs that overlap.
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.writes: dict[int, int] = {}
        inputs = {
            m for n in graph.nodes if n.op in ("placeholder", "get_attr") for m in storages_of(n)
        }
        for node, place in self.places.items():
            if isinstance(node.target, internals.OpOverload):
                given = arguments_of(node)
                for a in internals.schema(node.target).arguments:
                    for written in (
                        tree_leaves(given[a.name]) if a.alias_info and a.alias_info.is_write else ()
                    ):
                        for memory in storages_of(written):
                            self.writes |= dict.fromkeys(
                                inputs if memory in inputs else [memory], place
                            )
        for node in graph.nodes:
            is_known = name_of(node) or node.target is operator.getitem
            if is_known and is_real(node) and not self._changes(node, node):
                try:
                    self._visit(node)
                except Unsupported:
                    continue

    def _changes(self, node: fx.Node, after: fx.Node) -> bool:
        """Whether the memory of `node` is written by the node `after`, or by a later one."""
        return any(
            self.writes.get(memory, -1) >= self.places[after] for memory in storages_of(node)
        )

    def _visit(self, node: fx.Node) -> None:
        name, self.node = name_of(node), node
        if not name:
            self.values[node] = self._section(*node.args)
        elif any(x in self.values for x in node.all_input_nodes):
            value = self._follow(name, arguments_of(node))
            is_reduced = name in _REDUCTIONS and numel_of(node) < max(
                numel_of(x) for x in node.all_input_nodes if x in self.values
            )
            is_whole = value.dim is not None or len(value.pieces) == 1
            goes_on = not is_reduced or (_is_large(value) and node not in self.banned)
            if is_whole and name not in _NORMS and goes_on:
                self.values[node] = value
            if is_reduced:
                for piece in value.pieces:
                    # This raises Unsupported if the piece cannot be computed or checked.
                    cancellation.checked(piece)
                self.cuts[node] = value
        elif node not in self.banned and _is_large(value := self._seed(name, arguments_of(node))):
            (piece,) = value.pieces
            self.seeds.add(node)
            self.values[node] = Joined((Sum(piece.dims, Seed(piece.expression, node)),))

    def _section(self, split: Any, position: Any) -> Joined:
        """Follows one part of a split, by which jacrev divides its rows among the results."""
        if name_of(split) != "split_with_sizes" or split.args[0] not in self.values:
            raise Unsupported
        dim = arguments_of(split)["dim"]
        lengths = [part.shape[dim] for part in split.meta["val"]]
        return Joined(
            (
                _sliced(self.values[split.args[0]], dim % len(shape_of(self.node)), lengths)[
                    position
                ],
            )
        )

    def _seed(self, name: str, a: dict[str, Any]) -> Joined:
        if name == "_rnn_weight_grad":
            g, x = (self._operand(t) for t in a.values())
            groups, width = g.shape[0], math.prod(g.shape[1:-1])
            g, x = (
                g.view([groups, width, g.shape[-1], 1]),
                x.view([x.shape[0], width, 1, x.shape[-1]]),
            )
            return self._combine(Sum.times, g, x).sum([1]).view(shape_of(self.node))
        if name == "embedding_dense_backward":
            return self._tables(self.node)
        if name in ("bmm", "mm") or (name == "mul" and all(map(is_real, a.values()))):
            return self._follow(name, a)
        raise Unsupported

    def _tables(self, seed: fx.Node) -> Joined:
        """Expresses an embedding's gradients as one-hot ids times the gradients of their rows."""
        if not (found := stacked_tables(seed)):
            raise Unsupported
        gradient, ids, shifted, rows = found
        if same(rows, 1) or self._changes(gradient, seed) or self._changes(ids, shifted):
            raise Unsupported
        samples, *others = shape_of(ids)
        b, t, v, d = (
            Index(samples),
            Index(math.prod(others)),
            Index(rows, False),
            Index(shape_of(seed)[1]),
        )
        table = Total(Product(Factor(ids, (b, t), hot=v), Factor(gradient, (b, t, d))), (t,))
        return Joined((Sum(((b, v), (d,)), table),))

    def _operand(self, node: Any, rank: int = 0, *steps: tuple[Any, ...]) -> Joined:
        """Returns a node's value as factors, with leading dimensions of size one up to `rank`."""
        if not isinstance(node, fx.Node) or not isinstance(value := node.meta.get("val"), Tensor):
            raise Unsupported
        if value.is_complex() or value.layout != torch.strided or not numel_of(node):
            raise Unsupported
        if self._changes(node, self.node):
            raise Unsupported
        if node in self.values and not steps:
            found = self.values[node]
        else:
            found = Joined((Sum.of(node, shape_of(node), steps),))
        return found.view([1] * (rank - value.dim()) + found.shape) if rank > value.dim() else found

    def _combine(self, f: Any, x: Joined, y: Joined) -> Joined:
        """Applies the elementwise `f` to two values of equal rank, piece by piece."""
        if x.dim is None and y.dim is not None:
            x, y = y, x
        if x.dim is None:
            return Joined((f(x.pieces[0], y.pieces[0]),))
        if y.dim is None and same(y.shape[x.dim], 1) and f is Sum.times:
            return x.each(lambda piece: f(piece, y.pieces[0]))
        lengths = [piece.shape[x.dim] for piece in x.pieces]
        theirs = y.pieces if y.dim == x.dim else _sliced(y, x.dim, lengths)
        if len(theirs) != len(lengths):
            raise Unsupported
        if not all(same(piece.shape[x.dim], n) for piece, n in zip(theirs, lengths, strict=True)):
            raise Unsupported
        return Joined(tuple(map(f, x.pieces, theirs)), x.dim)

    def _follow(self, name: str, a: dict[str, Any]) -> Joined:
        given: list[Any] = [*a.values(), None]
        shape, first, second = shape_of(self.node), given[0], given[1]
        if name == "cat":
            dim = a["dim"] % len(shape)
            parts = [self._operand(x) for x in first if numel_of(x)]
            if any(part.dim not in (None, dim) for part in parts):
                raise Unsupported
            return Joined(tuple(piece for part in parts for piece in part.pieces), dim)
        x = self._operand(first, len(shape) if name in ("add", "div", "mul", "sub") else 0)
        rank = len(x.shape)
        match name:
            case _ if name in VIEWS and "dtype" not in a:
                return x.view(shape)
            case "expand" if same(math.prod(shape), math.prod(x.shape)):
                return x.view(shape)
            case "_to_copy" if _can_skip_cast(self.node):
                return x
            case "permute":
                return x.permute([d % rank for d in second])
            case "t" | "transpose" if rank > 1:
                swapped = [a.get("dim0", 0) % rank, a.get("dim1", 1) % rank]
                return x.permute([sum(swapped) - d if d in swapped else d for d in range(rank)])
            case "neg":
                return x.each(lambda piece: piece.scaled(-1))
            case "abs" if all(name_of(y) == "pow" and y.args[1] == 2 for y in self.node.users):
                return x
            case "pow" if second == 2:
                return self._combine(Sum.times, x, x)
            case "mul" | "div" if (
                isinstance(second, int | float) and second and not a.get("rounding_mode")
            ):
                return x.each(lambda piece: piece.scaled(second if name == "mul" else 1 / second))
            case "mul":
                return self._combine(
                    Sum.times, x, x if second is first else self._operand(second, rank)
                )
            case "div" if (
                not a.get("rounding_mode") and second not in self.values and is_real(second)
            ):
                return self._combine(Sum.times, x, self._operand(second, rank, ("reciprocal",)))
            case "add" | "sub" if isinstance(alpha := a["alpha"], int | float):
                scale = alpha if name == "add" else -alpha
                return self._combine(
                    Sum.plus, x, self._operand(second, rank).each(lambda p: p.scaled(scale))
                )
            case _ if name in _PRODUCTS:
                return self._matmul(x, self._operand(second)).view(shape)
            case _ if name in _REDUCTIONS and rank:
                if name in _NORMS and second not in (2, None):
                    raise Unsupported
                dims = sorted({d % rank for d in a.get("dim") or range(rank)})
                total = (self._combine(Sum.times, x, x) if name in _NORMS else x).sum(dims)
                size = math.prod(x.shape[d] for d in dims) if name == "mean" else 1
                return total.each(lambda piece: piece.scaled(1, size)).view(shape)
        raise Unsupported

    def _matmul(self, x: Joined, y: Joined) -> Joined:
        x = x.view([1, *x.shape]) if len(x.shape) == 1 else x
        y = y.view([*y.shape, 1]) if len(y.shape) == 1 else y
        rows, columns = x.view([*x.shape, 1]), y.view([*y.shape[:-2], 1, *y.shape[-2:]])
        return self._combine(Sum.times, rows, columns).sum([len(x.shape) - 1])

    def needed_in_full(self, graph: fx.Graph) -> set[fx.Node]:
        """Returns the seeds, and the cuts that are followed further, that must be written out."""
        live: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if node in live or node.is_impure():
                cut = self.cuts.get(node)
                live.update(
                    [f.node for t in cut.terms for f in t.factors] if cut else node.all_input_nodes
                )
        self.cuts = {node: cut for node, cut in self.cuts.items() if node in live}
        return live & (self.seeds | (self.cuts.keys() & self.values.keys()))

    def costly_seeds(self) -> set[fx.Node]:
        """Returns the seeds whose cuts cost more from factors than from the written product."""
        excess: Counter[fx.Node] = Counter()
        for node, cut in self.cuts.items():
            width = min(map(usual, shape_of(node))) if name_of(node) == "mm" else 0
            for seed in {seed for term in cut.terms for seed in term.seeds}:
                excess[seed] -= (MEMORY_COST + width) * numel_of(seed)
            for piece in cut.pieces:
                for term in piece.terms:
                    for seed in term.seeds:
                        excess[seed] += contraction.plan(term, piece.indices).cost // len(
                            term.seeds
                        )  # type: ignore[assignment]
        return {seed for seed, cost in excess.items() if cost > self._cost_of_writing(seed)}

    def _cost_of_writing(self, seed: fx.Node) -> float:
        (piece,) = self.values[seed].pieces
        if any(factor.hot for factor in piece.terms[0].factors):
            return MEMORY_COST * numel_of(seed)
        return contraction.plan(piece.terms[0], piece.indices).cost


def _only_feeds_products(node: fx.Node) -> bool:
    views = VIEWS | {"expand", "permute", "t", "transpose"}
    return all(
        name_of(user) in _PRODUCTS or (name_of(user) in views and _only_feeds_products(user))
        for user in node.users
    )


def _can_skip_cast(node: fx.Node) -> bool:
    """Whether a cast loses nothing, or is autocast's before a product that rounds just as much."""
    before, after = (x.meta["val"] for x in (node.all_input_nodes[0], node))
    halves = torch.bfloat16, torch.float16
    if before.device != after.device:
        return False
    if before.dtype in (*halves, torch.float32) and after.dtype in (torch.float32, torch.float64):
        return True
    is_autocast = before.dtype == torch.float32 and after.dtype in halves
    return before.dtype == after.dtype or (is_autocast and _only_feeds_products(node))


def _sliced(value: Joined, dim: int, lengths: list[Any]) -> list[Sum]:
    if len(value.pieces) > 1:
        raise Unsupported
    starts = itertools.accumulate(lengths, initial=0)
    return [value.pieces[0].narrow(dim, *part) for part in zip(starts, lengths, strict=False)]


def keep_factors(module: fx.GraphModule, may_be_differentiated: bool = True) -> bool:
    """Computes each cut of the graph from factors, and returns whether there was any.

    The nodes must have their fake values.
    """
    graph, banned = module.graph, set[fx.Node]()
    graph.eliminate_dead_code()
    mask_padding_rows(graph)
    squeeze_out_of_place(graph)
    while True:
        analysis = _Analysis(graph, banned)
        needed = analysis.needed_in_full(graph)
        live = needed & analysis.seeds
        reduced = {seed for cut in analysis.cuts.values() for t in cut.terms for seed in t.seeds}
        # Seeds that no cut reduces are ordinary activations. They are banned first, since treating
        # them as factors may be all that keeps a gradient from being followed to its cut.
        if not (more := live - reduced or live or needed or analysis.costly_seeds()):
            break
        banned |= more
    replaced: dict[fx.Node, fx.Node] = {}
    for node, cut in analysis.cuts.items():
        dtype = node.meta["val"].dtype
        with graph.inserting_before(node):
            working = torch.promote_types(dtype, torch.float32)
            writer = contraction.Writer(graph, working, may_be_differentiated)
            parts = [cancellation.checked(piece)(writer) for piece in cut.pieces]
            if cut.dim is None:
                result = functools.reduce(operator.add, parts)
            else:
                result = aten.cat.default(parts, cut.dim)
            if name_of(node) in _NORMS:
                # A norm's derivative at zero is zero, where that of sqrt would be infinite.
                result = aten.sqrt.default(result.masked_fill(result == 0, 1)).masked_fill(
                    result == 0, 0
                )
            replaced[node] = aten.to.dtype(result, dtype).contiguous().node
    for node, new in replaced.items():
        node.replace_all_uses_with(new)
    graph.eliminate_dead_code()
    module.recompile()
    return bool(replaced)
