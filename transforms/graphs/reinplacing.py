"""Keeps Inductor from turning an out-of-place scatter into a write that changes its result.

Inductor's reinplacing pass lets `index_put` and the view scatters write into their first argument
if nothing reads it later. It does not ask whether that tensor's elements share memory. Under vmap
they often do, since a rule expands the unmapped zeros that a gather's gradient is added into, and
then all samples are added into one element. Nor does it ask whether the values or the indices lie
in the memory that is being overwritten.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true


def _has_distinct_elements(x: Tensor) -> bool:
    """Whether the strides prove that no two elements share memory."""
    steps = [
        (stride, size)
        for size, stride in zip(x.shape, x.stride(), strict=True)
        if not statically_known_true(size == 1)
    ]
    if free_unbacked_symbols(x):
        return not any(statically_known_true(stride == 0) for stride, _ in steps) and all(
            statically_known_true(a >= b * n) or statically_known_true(b >= a * m)
            for (a, m), (b, n) in itertools.combinations(steps, 2)
        )
    # Each stride must step past all that the smaller ones reach. With symbolic sizes the comparison
    # adds a guard where it is not always true, so the answer holds for every call of the graph.
    reach = 0
    for stride, size in sorted(steps, key=lambda step: _in_this_call(step[0])):
        if not stride > reach:
            return False
        reach = reach + stride * (size - 1)
    return True


def _in_this_call(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def _copy_what_is_unsafe(graph: fx.Graph, scatter: fx.Node, base: fx.Node) -> None:
    """Copies the tensor that is written into if it overlaps itself, else the operands within it."""
    from torch._inductor.fx_passes.reinplace import graph_call_function
    from torch._inductor.fx_utils import get_node_storage

    def copied(x: fx.Node) -> Any:
        with graph.inserting_before(scatter):
            return graph_call_function(graph, torch.ops.aten.clone.default, x)

    def apart_from_base(x: fx.Node) -> Any:
        return copied(x) if get_node_storage(x) == get_node_storage(base) else x

    if not _has_distinct_elements(base.meta["val"]):
        scatter.update_arg(0, copied(base))
        return
    # The operands are often a small part of it, as in `grid[0] = grid[-1]`.
    scatter.args = (base, *fx.node.map_arg(scatter.args[1:], apart_from_base))


def writing_into_copies(reinplace: Callable[[fx.Graph], None]) -> Callable[[fx.Graph], None]:
    """Decorates reinplace_inplaceable_ops_core, so that each scatter is safe to make in place."""

    @functools.wraps(reinplace)
    def run(graph: fx.Graph) -> None:
        from torch._inductor.fx_passes.reinplace import inplaceable_ops

        for node in list(graph.nodes):
            base: Any = node.args[0] if node.target in inplaceable_ops else None
            value = base.meta.get("val") if isinstance(base, fx.Node) else None
            if isinstance(value, Tensor) and value.layout == torch.strided:
                _copy_what_is_unsafe(graph, node, base)
        reinplace(graph)

    return run
