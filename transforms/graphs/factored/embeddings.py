"""Recognises the nodes by which vmap computes an embedding's per-sample gradients.

The batch rule stacks the samples' tables into one tall table, and adds to each id the row at which
its sample's table starts:

    starts = arange(0, samples * rows, rows).view(samples, 1, ...)
    tall = embedding_dense_backward(cotangent, ids + starts, samples * rows)
    tables = tall.view(samples, rows, -1)
    tables.select(1, padding_idx).fill_(0)    # only with a padding_idx
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from ..nodes import arguments_of, aten_name, shape_of
from ..sizes import Size, same

aten = torch.ops.aten

#: The operators whose result has the elements of their argument, in the same order.
RESHAPES = {"_unsafe_view", "alias", "clone", "reshape", "squeeze", "unsqueeze", "view"}


class StackedTables(NamedTuple):
    cotangent: fx.Node
    ids: fx.Node
    #: The node that adds the starts to the ids.
    shifted_ids: fx.Node
    #: The length of one sample's table.
    rows: Size


def _before_reshapes(node: fx.Node) -> fx.Node:
    while aten_name(node) in RESHAPES:
        node = node.all_input_nodes[0]
    return node


def stacked_tables(node: fx.Node) -> StackedTables | None:
    """Returns the parts of the pattern, if `node` is its call of embedding_dense_backward."""
    match node.target, node.args:
        case aten.embedding_dense_backward.default, (
            fx.Node() as cotangent,
            fx.Node(target=aten.add.Tensor, args=(fx.Node() as ids, fx.Node() as starts)) as add,
            _,
            -1,
            False,
        ) if not add.kwargs and len(add.users) == 1:
            arange = _before_reshapes(starts)
        case _:
            return None
    if arange.target != aten.arange.start_step:
        return None
    given = fx.node.map_arg(arguments_of(arange), lambda x: x.meta["val"])
    first, rows = given["start"], given["step"]
    samples, shape = shape_of(ids)[0], shape_of(starts)
    has_a_start_per_sample = (
        len(shape) == len(shape_of(ids))
        and same(shape[0], samples)
        and same(math.prod(shape), samples)
    )
    fits = has_a_start_per_sample and same(first, 0) and same(samples * rows, shape_of(node)[0])
    return StackedTables(cotangent, ids, add, rows) if fits else None


def mask_padding_rows(graph: fx.Graph) -> None:
    """Replaces the `fill_`, which needs the tables written out, by a mask on the cotangent."""

    def call(op: Callable[..., object], *args: Any) -> fx.Node:
        node = graph.call_function(op, args)
        node.meta["val"] = op(*fx.node.map_arg(args, lambda x: x.meta["val"]))
        return node

    for fill in graph.find_nodes(op="call_function", target=aten.fill_.Scalar):
        match fill.args:
            case fx.Node(target=aten.select.int, args=(fx.Node() as tables, 1, int(padding))), 0:
                row, backward = fill.args[0], _before_reshapes(tables)
            case _:
                continue
        # Nothing else may read the tables before the row is cleared, nor the row itself.
        is_contiguous = (tables.prev, row.prev, fill.prev) == (backward, tables, row)
        if not is_contiguous or fill.users or len(row.users) > 1 or padding < 0:
            continue
        if not (found := stacked_tables(backward)) or not same(shape_of(tables)[1], found.rows):
            continue
        with graph.inserting_before(backward):
            is_padding = call(aten.unsqueeze.default, call(aten.eq.Scalar, found.ids, padding), -1)
            backward.update_arg(0, call(aten.masked_fill.Scalar, found.cotangent, is_padding, 0))
        graph.erase_node(fill)
        graph.erase_node(row)
