"""Makes a norm and a sum see the very same gradients, in a graph with half-precision tensors.

Inductor may compute a tensor anew in each kernel that reads it, and then skips its rounding to a
half type in some of them. A gradient would be clipped by the norm of a slightly different one. An
operator that claims to write into the tensor forces it into memory, once for all readers.
"""

from collections.abc import Iterable

import torch
from torch import fx

from ..aliasing import Aliasing, base_of
from ..nodes import dense_value, tensors_of

_library = torch.library.Library("_vmap", "FRAGMENT")
_library.define("pin(Tensor(a!) tensor) -> ()", tags=[torch.Tag.flexible_layout])
_library.impl("pin", lambda _: None, "CompositeExplicitAutograd")
torch.library.register_fake("_vmap::pin", lambda _: None, lib=_library)


def to_pin(graph: fx.Graph, read_twice: Iterable[fx.Node]) -> list[fx.Node]:
    """Returns the nodes whose memory those tensors are in, if they may be rounded unevenly."""
    values = (x for node in graph.nodes for x in tensors_of(node))
    if not any(x.dtype in (torch.bfloat16, torch.float16) for x in values):
        return []
    aliasing, found = Aliasing(graph), []
    for node in dict.fromkeys(map(base_of, read_twice)):
        value = dense_value(node)
        is_computed = node.op == "call_function" and value is not None and value.is_floating_point()
        if is_computed and not aliasing.is_written(node, since=node):
            found.append(node)
    return found


def pin(node: fx.Node) -> None:
    """The operator gets a copy, since it may not write into every tensor. Inductor removes that."""
    graph = node.graph
    with graph.inserting_before(node.next):
        copy = graph.call_method("clone", (node,))
        graph.call_function(torch.ops._vmap.pin.default, (copy,))
    node.replace_all_uses_with(copy, lambda user: user is not copy)
