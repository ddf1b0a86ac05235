"""Tells the logger `torch.func.factors` what became of each weight's per-sample gradients."""

import logging
from collections.abc import Iterator, Mapping

from torch import fx

from ...core import logs
from ..nodes import GRADIENT_OF, aten_name, dense_value, shape_of, users_line
from ..sizes import numel_hint
from .analysis import Analysis

_log = logs.about("factors")

CHEAPER = "that is cheaper, as for a long sequence"
_NO_PRODUCT = "they are not a product of much smaller tensors"
_CONTRACTIONS = {"addmm", "baddbmm", "bmm", "mm", "sum"}


def is_wanted() -> bool:
    return _log.isEnabledFor(logging.INFO)


def why_needed(product: fx.Node, analysis: Analysis, live: set[fx.Node]) -> str:
    """Names the first node that reads the elements of a product, or of what is made from it."""
    followed = analysis.factored.keys() | analysis.tests.keys()
    reached, readers = {product}, []
    for node in product.graph.nodes:
        is_needed = (node in live or node.is_impure()) and node not in analysis.reductions
        if is_needed and not reached.isdisjoint(node.all_input_nodes):
            if node in followed:
                reached.add(node)
            else:
                readers.append(node)
    if not readers:
        return CHEAPER
    reader = readers[0]
    if reader.op == "output":
        return "they leave the compiled graph, as its result or at a graph break"
    if analysis.aliasing.is_written(reader, since=reader):
        reader = min(writer for writer in analysis.aliasing.writers(reader) if not writer < reader)
    return f"{aten_name(reader) or reader.name} at {users_line(reader)} needs their elements"


def _parts_of(gradient: fx.Node) -> Iterator[fx.Node]:
    """Yields the gradient, and the nodes that lead to it without being smaller.

    The search ends at a product or a sum, whose operands are activations and cotangents.
    """
    size, pending, seen = numel_hint(shape_of(gradient)), [gradient], {gradient}
    while pending:
        yield (node := pending.pop())
        if aten_name(node) in _CONTRACTIONS:
            continue
        for x in node.all_input_nodes:
            if x not in seen and dense_value(x) is not None and numel_hint(shape_of(x)) >= size:
                seen.add(x)
                pending.append(x)


def log_weights(graph: fx.Graph, analysis: Analysis, reasons: Mapping[fx.Node, str]) -> None:
    """`reasons` says why each product that might have stayed in factors is written out."""
    live, lines = analysis.live_nodes(), {}
    reduced = {
        x for node in analysis.reductions.keys() & live for x in analysis.reductions[node].deferred
    }
    for node in graph.nodes:
        if GRADIENT_OF not in node.meta:
            continue
        place, name = node.meta[GRADIENT_OF]
        value = analysis.factored.get(node)
        if value and node not in live and value.deferred & reduced:
            lines[f"{name}: the per-sample gradients stay in factors"] = place
        elif node in live:
            # A product with only a row for each sample is an activation or a cotangent.
            products = (x for x in _parts_of(node) if x in reasons and len(shape_of(x)) > 2)
            reason = next((reasons[x] for x in products), _NO_PRODUCT)
            lines[f"{name}: the per-sample gradients are written out, because {reason}"] = place
    for line in sorted(lines, key=lines.__getitem__):
        _log.info(line)
