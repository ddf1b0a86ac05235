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

from torch import Tensor, fx

from .. import compiler_internals
from ..aliasing import Aliasing
from ..nodes import dense_value


def _has_distinct_elements(x: Tensor) -> bool:
    """Returns whether the strides prove that no two elements share memory."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

    from ..sizes import hint, same

    dims = [(stride, n) for stride, n in zip(x.stride(), x.shape, strict=True) if not same(n, 1)]
    if free_unbacked_symbols(x):
        # A size that depends on data has no hint to sort by, and allows no guard.
        return not any(same(stride, 0) for stride, _ in dims) and all(
            statically_known_true(a >= b * n) or statically_known_true(b >= a * m)
            for (a, m), (b, n) in itertools.combinations(dims, 2)
        )
    # Each stride must step past all that the smaller ones reach. With symbolic sizes the comparison
    # adds a guard where it is not always true, so the answer holds for every call of the graph.
    reach = 0
    for stride, size in sorted(dims, key=lambda dim: hint(dim[0])):
        if not stride > reach:
            return False
        reach = reach + stride * (size - 1)
    return True


def _clone_what_is_unsafe(scatter: fx.Node, aliasing: Aliasing) -> None:
    """Clones the scatter's base if that overlaps itself, or else the operands that lie in it."""
    base = scatter.args[0]
    if not isinstance(base, fx.Node) or (value := dense_value(base)) is None:
        return
    clone = functools.partial(compiler_internals.add_clone, scatter.graph)

    def apart_from_base(x: fx.Node) -> fx.Node:
        return clone(x) if aliasing.may_share_memory(x, base) else x

    with scatter.graph.inserting_before(scatter):
        if _has_distinct_elements(value):
            # The operands are often much smaller than the base, as in `grid[0] = grid[-1]`.
            scatter.args = (base, *fx.node.map_arg(scatter.args[1:], apart_from_base))
        else:
            scatter.update_arg(0, clone(base))


def writing_into_copies(reinplace: Callable[..., None]) -> Callable[..., None]:
    """Decorates reinplace_inplaceable_ops_core, so that each scatter is safe to make in place.

    `post_grad_custom_post_pass` would run too early: Inductor merges nested view scatters after it,
    and only the merged ones are made in place. Nor may a user's own pass turn this fix off.
    """

    @functools.wraps(reinplace)
    def run(graph: fx.Graph, **options: object) -> None:
        operators = compiler_internals.reinplaced_operators()
        if scatters := [node for node in graph.nodes if node.target in operators]:
            aliasing = Aliasing(graph)
            for scatter in scatters:
                _clone_what_is_unsafe(scatter, aliasing)
        reinplace(graph, **options)

    return run
