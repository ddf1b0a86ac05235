"""The pass that computes reductions of per-sample gradients from their factors.

A product is written out as before if anything else needs it, or if that is cheaper. See
NOTE [ Factored tensors ].
"""

import functools
from typing import cast

import torch
from torch import fx

from ..aliasing import Aliasing
from ..nodes import aten_name
from . import cancellation, embeddings
from .algebra import Factored
from .analysis import NORMS, Analysis
from .contraction import GraphWriter


def _squeeze_out_of_place(graph: fx.Graph) -> None:
    """Replaces the `squeeze_` that matmul calls on its own result, which would count as a write."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.squeeze_.dim):
        if aten_name(product := node.args[0]) in ("bmm", "mm") and len(product.users) == 1:
            node.target = torch.ops.aten.squeeze.dim


def _choose_reductions(graph: fx.Graph) -> dict[fx.Node, Factored]:
    """Returns the reductions to compute from factors.

    A node that must be written out becomes an ordinary tensor, and so a possible factor, for its
    users. That changes what they can do, so the analysis is repeated until no such node is left.
    """
    aliasing = Aliasing(graph, inputs_may_overlap=True)
    written_out: set[fx.Node] = set()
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
        if not more:
            return reductions
        written_out |= more


def _write_reduction(node: fx.Node, value: Factored, may_be_differentiated: bool) -> fx.Node:
    """Adds nodes that compute `node` from its factors, in at least float32. Returns the last."""
    dtype = node.meta["val"].dtype
    working = torch.promote_types(dtype, torch.float32)
    writer = GraphWriter(node.graph, working, may_be_differentiated)
    with node.graph.inserting_before(node):
        parts = [cancellation.plan_with_checks(piece)(writer) for piece in value.pieces]
        if value.dim is None:
            result = functools.reduce(torch.add, parts)
        else:
            result = torch.cat(parts, value.dim)
        if aten_name(node) in NORMS:
            # A norm's derivative at zero is zero, where that of sqrt would be infinite.
            is_zero = result == 0
            result = result.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
        return cast(fx.Proxy, result.to(dtype).contiguous()).node


def keep_factors(module: fx.GraphModule, may_be_differentiated: bool = True) -> bool:
    """Runs the pass on an ATen graph with fake values. Returns whether it replaced a reduction."""
    graph = module.graph
    graph.eliminate_dead_code()
    embeddings.mask_padding_rows(graph)
    _squeeze_out_of_place(graph)
    replacements = {
        node: _write_reduction(node, value, may_be_differentiated)
        for node, value in _choose_reductions(graph).items()
    }
    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)
    graph.eliminate_dead_code()
    module.recompile()
    return bool(replacements)
