"""Reads the nodes of an ATen graph that have their fake values."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..core import internals
from ..core.internals import tree_leaves
from .contraction import usual
from .factors import Size, same

aten = torch.ops.aten

VIEWS = {"_unsafe_view", "alias", "clone", "reshape", "squeeze", "unsqueeze", "view"}


def name_of(node: Any) -> str:
    is_operator = isinstance(node, fx.Node) and isinstance(node.target, internals.OpOverload)
    return (
        node.target.overloadpacket.__name__
        if is_operator and node.target.namespace == "aten"
        else ""
    )


def shape_of(node: fx.Node) -> list[Any]:
    return list(node.meta["val"].shape)


def numel_of(node: fx.Node) -> int:
    return math.prod(map(usual, shape_of(node)))


def is_real(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and value.is_floating_point() and numel_of(node) > 0  # type: ignore[union-attr]


def arguments_of(node: Any) -> dict[str, Any]:
    schema = internals.schema(node.target).arguments
    given = dict(zip((a.name for a in schema), node.args, strict=False))
    return {a.name: a.default_value for a in schema} | given | dict(node.kwargs)


def storages_of(node: Any) -> Iterator[int]:
    for value in tree_leaves(node.meta.get("val")) if isinstance(node, fx.Node) else ():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            yield internals.address(value.untyped_storage())


def unviewed(node: Any) -> Any:
    while name_of(node) in VIEWS:
        node = node.args[0]
    return node


class StackedTables(NamedTuple):
    gradient: fx.Node
    ids: fx.Node
    shifted: fx.Node
    rows: Size


def stacked_tables(node: Any) -> StackedTables | None:
    """vmap's rule for an embedding's gradient adds to each id the start of its sample's table."""
    if node.target != aten.embedding_dense_backward.default:
        return None
    gradient, shifted, _, padding, by_frequency = node.args
    if (
        padding != -1
        or by_frequency
        or shifted.target != aten.add.Tensor
        or shifted.kwargs
        or len(shifted.users) > 1
    ):
        return None
    ids, starts = shifted.args
    if getattr(steps := unviewed(starts), "target", None) != aten.arange.start_step:
        return None
    first, _, rows = (x.meta["val"] if isinstance(x, fx.Node) else x for x in steps.args)
    samples, shape = shape_of(ids)[0], shape_of(starts)
    is_lined_up = (
        len(shape) == len(shape_of(ids))
        and same(shape[0], samples)
        and same(math.prod(shape), samples)
    )
    fits = is_lined_up and same(first, 0) and same(samples * rows, shape_of(node)[0])
    return StackedTables(gradient, ids, shifted, rows) if fits else None


def mask_padding_rows(graph: fx.Graph) -> None:
    """That rule then clears the padding row in place. Leaving out its gradients does the same."""
    for fill in graph.find_nodes(op="call_function", target=aten.fill_.Scalar):
        row: Any = fill.args[0]
        if fill.args[1] != 0 or fill.users or row.target != aten.select.int or len(row.users) > 1:
            continue
        tables, dim, padding = row.args
        seed = unviewed(tables)
        if (
            not (found := stacked_tables(seed))
            or tables.prev is not seed
            or row.prev is not tables
            or fill.prev is not row
        ):
            continue
        if (
            dim != 1
            or not same(shape_of(tables)[1], found.rows)
            or not isinstance(padding, int)
            or padding < 0
        ):
            continue

        def call(op: Any, *args: Any) -> fx.Node:
            made = graph.call_function(op, args)
            made.meta["val"] = op(*fx.node.map_arg(args, lambda x: x.meta["val"]))
            return made

        with graph.inserting_before(seed):
            is_padding = call(aten.unsqueeze.default, call(aten.eq.Scalar, found.ids, padding), -1)
            seed.update_arg(0, call(aten.masked_fill.Scalar, found.gradient, is_padding, 0))
        graph.erase_node(fill)
        graph.erase_node(row)


def squeeze_out_of_place(graph: fx.Graph) -> None:
    """matmul squeezes its own result in place, which would count as a write."""
    for node in graph.find_nodes(op="call_function", target=aten.squeeze_.dim):
        product: Any = node.args[0]
        if name_of(product) in ("bmm", "mm") and len(product.users) == 1:
            node.target = aten.squeeze.dim
