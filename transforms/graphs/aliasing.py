"""Alias analysis of an ATen graph: which nodes may share memory, and which write into it.

It combines two sources, since each misses something. The operators' schemas mark views and in-place
arguments, but a Python function has no schema. The nodes' fake tensors share storages as the real
ones will, but only if the graph was traced with fake tensors.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from ..core import internals, memory
from .nodes import schema_of, tensors_of


def _aliased_arguments(node: fx.Node) -> list[tuple[fx.Node, bool]]:
    """Returns each node that an operator's call views or writes into, and whether it writes."""
    if not isinstance(node.target, internals.OpOverload):
        return []
    found = memory.aliased_arguments(node.target, node.args, node.kwargs)
    return [(x, is_written) for x, is_written in found if isinstance(x, fx.Node)]


def _bases(node: fx.Node) -> list[fx.Node]:
    """Returns the arguments that a node's result may be, or may be a view of."""
    if node.target is operator.getitem:
        return _bases(node.all_input_nodes[0])
    # An operator may write into one argument and return something else, as batch_norm does.
    returns_written = (schema := schema_of(node)) and any(r.alias_info for r in schema.returns)
    return [x for x, is_written in _aliased_arguments(node) if returns_written or not is_written]


def base_of(node: fx.Node) -> fx.Node:
    """Returns the node that has made the memory which this one views, by the schemas."""
    while bases := _bases(node):
        node = bases[0]
    return node


class Aliasing:
    """The analysis of one graph. It knows nothing of the nodes that are added later.

    Pass `inputs_may_overlap` if a later call of the graph may give it inputs that share memory.
    """

    def __init__(self, graph: fx.Graph, inputs_may_overlap: bool = False) -> None:
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        #: Two nodes may share memory if their sets have a key in common.
        self._memory: dict[fx.Node, set[Hashable]] = {}
        #: The nodes that write into each key's memory, in the graph's order.
        self._writers: dict[Hashable, list[fx.Node]] = defaultdict(list)
        #: The nodes that may hold each key's memory.
        self._holders: dict[Hashable, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            dense = (x for x in tensors_of(node) if x.layout == torch.strided)
            keys: set[Hashable] = {StorageWeakRef(x.untyped_storage()) for x in dense}
            if inputs_may_overlap and node.op in ("placeholder", "get_attr"):
                keys.add("inputs")
            viewed = [self._memory[base] for base in _bases(node)]
            self._memory[node] = keys.union(*viewed) if viewed else keys | {node}
            for key in self._memory[node]:
                self._holders[key].append(node)
            for argument, is_written in _aliased_arguments(node):
                if is_written:
                    for key in self._memory[argument]:
                        self._writers[key].append(node)

    def may_share_memory(self, a: fx.Node, b: fx.Node) -> bool:
        return not self._memory[a].isdisjoint(self._memory[b])

    def writers(self, node: fx.Node) -> set[fx.Node]:
        """Returns the nodes that may write into the memory of `node`, anywhere in the graph."""
        return {writer for key in self._memory[node] for writer in self._writers.get(key, ())}

    def is_seen_only_as_result(self, writer: fx.Node) -> bool:
        """Returns whether an in-place operator's write can be read only through its own result."""
        place = self._positions[writer]
        holders = (x for key in self._memory[writer] for x in self._holders[key])
        return all(
            x.op == "call_function" and all(self._positions[user] <= place for user in x.users)
            for x in holders
            if self._positions[x] < place
        )

    def is_written(self, node: fx.Node, since: fx.Node) -> bool:
        """Returns whether `since`, or a later node, may write into the memory of `node`."""
        last_writers = (self._writers[key][-1] for key in self._memory[node] & self._writers.keys())
        return any(self._positions[writer] >= self._positions[since] for writer in last_writers)
