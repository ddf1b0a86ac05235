"""The pass that computes reductions of per-sample gradients from their factors.

A product is written out as before if anything else needs it, or if that is cheaper. See
NOTE [ Factored tensors ].
"""

import functools
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, fx

from ..aliasing import Aliasing
from ..nodes import GRADIENT_OF, aten_name, dense_value
from ..sizes import same
from . import cancellation, embeddings, pinning, report
from .algebra import Factored, Piece
from .analysis import MATMULS, ROOTS, VIEWS, Analysis
from .contraction import GraphWriter

aten = torch.ops.aten

#: The in-place operators whose other form the analysis follows.
_OUT_OF_PLACE = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.div_.Tensor: aten.div.Tensor,
    aten.index_put_.default: aten.index_put.default,
    aten.masked_fill_.Scalar: aten.masked_fill.Scalar,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.nan_to_num_.default: aten.nan_to_num.default,
    aten.neg_.default: aten.neg.default,
    aten.pow_.Scalar: aten.pow.Tensor_Scalar,
    aten.sub_.Tensor: aten.sub.Tensor,
}


def _write_out_of_place(graph: fx.Graph) -> None:
    """Replaces each in-place operator whose out-of-place form does just the same."""
    aliasing = Aliasing(graph)
    for node in graph.nodes:
        target = dense_value(node)
        if node.target == aten.squeeze_.dim:
            # matmul calls this on its own result.
            if aten_name(product := node.args[0]) in ("bmm", "mm") and len(product.users) == 1:
                node.target = aten.squeeze.dim
        elif (
            node.target in _OUT_OF_PLACE
            and target is not None
            and aliasing.is_seen_only_as_result(node)
        ):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            result = _OUT_OF_PLACE[node.target](*args, **kwargs)
            if result.dtype == target.dtype and all(map(same, result.stride(), target.stride())):
                node.target = _OUT_OF_PLACE[node.target]


def _merge_equal_views(graph: fx.Graph) -> None:
    """Lets layers with one input, such as attention's three, have one factor and share its work."""
    aliasing, first = Aliasing(graph), dict[object, fx.Node]()
    for node in graph.nodes:
        if aten_name(node) in VIEWS and not aliasing.is_written(node, since=node):
            same_view = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if same_view is not node and GRADIENT_OF not in node.meta:
                node.replace_all_uses_with(same_view)


def _choose_reductions(graph: fx.Graph) -> dict[fx.Node, Factored]:
    """Returns the reductions to compute from factors.

    A node that must be written out becomes an ordinary tensor, and so a possible factor, for its
    users. That changes what they can do, so the analysis is repeated until no such node is left.
    """
    aliasing = Aliasing(graph, inputs_may_overlap=True)
    written_out: set[fx.Node] = set()
    reasons: dict[fx.Node, str] = {}
    while True:
        analysis = Analysis(graph, aliasing, written_out)
        live = analysis.live_nodes()
        reductions = {node: value for node, value in analysis.reductions.items() if node in live}
        reduced = {product for value in reductions.values() for product in value.deferred}
        needed_products = live & analysis.deferred
        # Products that nothing reduces are ordinary activations. They go first, since treating them
        # as factored may be all that keeps a gradient from being followed to its reduction.
        more = (
            needed_products - reduced
            or needed_products
            or reductions.keys() & analysis.factored.keys()
            or analysis.cheaper_written_out(reductions)
        )
        if report.is_wanted():
            reasons |= {node: report.why_needed(node, analysis, live) for node in more}
            if not more:
                report.log_weights(graph, analysis, reasons)
        if not more:
            return reductions
        written_out |= more


def _working_dtype(node: fx.Node, value: Factored) -> torch.dtype:
    """Returns the type in which to multiply the factors: the result's, and at least float32."""
    dtype = node.meta["val"].dtype
    sources = (cast(fx.Node, factor.source) for term in value.terms for factor in term.factors)
    of_factors = [source.meta["val"].dtype for source in sources]
    is_checked = all(any(term.deferred for term in piece.terms) for piece in value.pieces)
    is_rounded = (
        is_checked
        and aten_name(node) in ROOTS
        and all(
            aten_name(user) == "_to_copy" and user.meta["val"].dtype == torch.float32
            for user in node.users
        )
    )
    # A float64 norm that is at once cast to float32 needs the range of float64, but not its digits.
    # The check of a piece with a deferred product provides that range. A count has no digits.
    given = of_factors if is_rounded or not dtype.is_floating_point else [dtype]
    return functools.reduce(torch.promote_types, given, torch.float32)


def _write_reduction(node: fx.Node, value: Factored, writer: GraphWriter) -> fx.Node:
    """Adds nodes that compute `node` from its factors. Returns the last."""
    dtype = node.meta["val"].dtype
    # Eager code takes the root of a variance before it rounds that.
    kept = torch.float64 if aten_name(node) == "std" else torch.promote_types(dtype, writer.dtype)

    def joined(x: Piece | Factored) -> Tensor:
        if isinstance(x, Piece):
            return cancellation.plan_with_checks(x)(writer, kept)
        parts = list(map(joined, x.parts))
        return functools.reduce(torch.add, parts) if x.dim is None else torch.cat(parts, x.dim)

    with node.graph.inserting_before(node):
        result = joined(value)
        if aten_name(node) == "all":
            result = result == 0
        elif aten_name(node) in ROOTS:
            # A norm's derivative at zero is zero, where that of sqrt would be infinite.
            is_zero = result == 0
            result = result.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
        # Two equal reductions must not become one tensor. Inductor removes a needless copy.
        return cast(fx.Proxy, result.to(dtype).clone(memory_format=torch.contiguous_format)).node


def _measured(graph: fx.Graph, reductions: dict[fx.Node, Factored]) -> Iterator[fx.Node]:
    """Yields the factors, and the per-sample gradients that the graph does not just return."""
    for value in reductions.values():
        yield from (cast(fx.Node, f.source) for term in value.terms for f in term.factors)
    for node in graph.nodes:
        if GRADIENT_OF in node.meta and any(user.op != "output" for user in node.users):
            yield node


def keep_factors(module: fx.GraphModule, may_be_differentiated: bool = True) -> bool:
    """Runs the pass on an ATen graph with fake values. Returns whether it replaced a reduction."""
    graph = module.graph
    graph.eliminate_dead_code()
    embeddings.mask_padding_rows(graph)
    _write_out_of_place(graph)
    _merge_equal_views(graph)

    @functools.cache
    def writer(operator: str, dtype: torch.dtype) -> GraphWriter:
        """Reductions of one kind share nodes. Those of a norm would live too long for a sum."""
        return GraphWriter(graph, dtype, may_be_differentiated, may_round=operator in MATMULS)

    reductions = _choose_reductions(graph)
    pinned = [] if may_be_differentiated else pinning.to_pin(graph, _measured(graph, reductions))
    replacements = {
        node: _write_reduction(node, value, writer(aten_name(node), _working_dtype(node, value)))
        for node, value in reductions.items()
    }
    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)
    graph.eliminate_dead_code()
    for node in pinned:
        if node.users:
            pinning.pin(node)
    module.recompile()
    return bool(replacements)
