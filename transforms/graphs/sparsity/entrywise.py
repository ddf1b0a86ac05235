"""A pass over an ATen graph, which computes a sparse Jacobian's entries without its products.

The products have an element for each colour and row, and the plan then gathers the entries from
them. This pass moves that gather towards the inputs, through views and pointwise operators. What
depends only on the directions, such as a linear stencil of them, is gathered once and kept as a
constant. A call is then left with the arithmetic of the entries themselves, in the same order.
"""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, fx

from ..aliasing import Aliasing
from ..nodes import aten_name, dense_value, schema_of, tensors_of
from . import planning

#: Tests turn the pass off, to compare results with and without it.
enabled = True

#: The pass computes the constants in full, so it gives up if they have more elements than this.
_MOST_CONSTANTS = 1 << 27
#: An element of a vectorised operator takes about this share of the time of a gathered one.
_VECTORISED = 1 / 8

_VIEWS = {
    "alias", "expand", "permute", "select", "slice", "split", "split_with_sizes", "squeeze", "t",
    "transpose", "unbind", "unsqueeze", "view", "_unsafe_view",
}  # fmt: skip
#: These fill the rest of their result with zeros.
_PADS = {"select_backward", "slice_backward"}
_MOVES = _VIEWS | _PADS | {"cat", "clone", "flip", "roll", "stack"}
#: A gather is cut into at most so many runs of rows.
_MOST_RUNS = 8

aten = torch.ops.aten


@dataclass(eq=False)
class _Demand:
    """Some elements of a node. The value that is made for them broadcasts to their `places`."""

    node: fx.Node
    #: Their positions in the flattened node.
    places: Tensor
    #: The demands on the node's operands, if it is computed from those and not gathered.
    parts: list[_Demand] = field(default_factory=list)
    value: fx.Node | None = None


#: For each gather, a demand for each run of its rows.
Roots = dict[fx.Node, list[_Demand]]


def _shape(node: fx.Node) -> torch.Size:
    shape: torch.Size = node.meta["val"].shape
    return shape


def _has_fixed_shape(node: fx.Node) -> bool:
    value = dense_value(node)
    return value is not None and all(type(size) is int for size in value.shape)


def _numbered(node: fx.Node, first: int = 0) -> Tensor:
    return torch.arange(first, first + _shape(node).numel()).view(_shape(node))


def _is_pointwise(node: fx.Node) -> bool:
    name = aten_name(node)
    if not name or name in _MOVES:
        return False
    if name == "_to_copy":
        return "memory_format" not in node.kwargs
    return name == "detach" or torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]


def _as_slice(places: Tensor) -> slice | None:
    """Returns the slice that has these places in order, if one has."""
    flat = places.flatten()
    start, step = int(flat[0]), int(flat[1] - flat[0]) if len(flat) > 1 else 1
    if step > 0 and torch.equal(flat, start + step * torch.arange(len(flat))):
        return slice(start, int(flat[-1]) + 1, step)
    return None


class _Pass:
    def __init__(self, module: fx.GraphModule, known: Mapping[fx.Node, Tensor]) -> None:
        self.module, self.graph = module, module.graph
        self.values: dict[fx.Node, Any] = dict(known)
        self.demands: dict[fx.Node, list[_Demand]] = defaultdict(list)
        #: The nodes that need not be computed in full any more.
        self.replaced: set[fx.Node] = set()
        aliasing = Aliasing(self.graph, inputs_may_overlap=True)
        self.pure = {x for x in self.graph.nodes if not aliasing.writers(x)}
        self.constants = set(known)
        for node in self.graph.nodes:
            if self._is_foldable(node):
                self.constants.add(node)

    def _is_foldable(self, node: fx.Node) -> bool:
        if node not in self.pure or not self.constants.issuperset(node.all_input_nodes):
            return False
        if node.target is operator.getitem:
            return True
        if not (name := aten_name(node)) or not tensors_of(node) or "empty" in name:
            return False
        tags, schema = node.target.tags, schema_of(node)  # type: ignore[union-attr]
        return not (torch.Tag.nondeterministic_seeded in tags or (schema and schema.is_mutable))

    def _ancestors(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """Returns the nodes with their ancestors, in the graph's order."""
        found = set(nodes)
        for node in reversed(self.graph.nodes):
            if node in found:
                found.update(node.all_input_nodes)
        return [x for x in self.graph.nodes if x in found]

    def _evaluate(self, nodes: list[fx.Node]) -> None:
        for node in self._ancestors(nodes):
            if node not in self.values:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
                self.values[node] = node.target(*args, **kwargs)  # type: ignore[operator]

    def _demand(self, node: fx.Node, places: Tensor) -> _Demand:
        # The entries of one row all read the same element of a value that has no colours.
        if places.dim() == 2 and bool((places == places[:, :1]).all()):
            places = places[:, :1]
        for old in self.demands[node]:
            if torch.equal(old.places, places):
                return old
        self.demands[node].append(_Demand(node, places))
        return self.demands[node][-1]

    def _sources(self, node: fx.Node, places: Tensor) -> list[tuple[fx.Node, Tensor]] | None:
        """Returns the operands' elements from which those of the node come, if that is known."""
        if _is_pointwise(node):
            operands = node.all_input_nodes
            if not all(_has_fixed_shape(x) and x in self.pure for x in operands):
                return None
            # An operand with no dims stays as it is, since type promotion treats it differently.
            broadcast = ((x, _numbered(x).expand(_shape(node))) for x in operands if _shape(x))
            return [(x, numbers.take(places)) for x, numbers in broadcast] or None

        move = node.all_input_nodes[0] if node.target is operator.getitem else node
        if aten_name(move) not in _MOVES or move.target is aten.view.dtype:
            return None
        operands, dtype = move.all_input_nodes, node.meta["val"].dtype
        if not all(_has_fixed_shape(x) and x in self.pure for x in operands):
            return None
        if any(x.meta["val"].dtype != dtype for x in operands):
            return None
        if aten_name(move) in _PADS:
            operands = [self._zero_before(move), *operands]
        firsts = torch.tensor([0, *(_shape(x).numel() for x in operands)]).cumsum(0)
        numbers = {
            x: _numbered(x, first) for x, first in zip(operands, firsts.tolist(), strict=False)
        }
        moved = move.target(*fx.node.map_arg(move.args, numbers.__getitem__), **move.kwargs)  # type: ignore[operator]
        origins = (moved if move is node else moved[node.args[1]]).take(places)
        # Several operands can be joined again if each gives one run of whole rows.
        owners = (torch.searchsorted(firsts, origins, right=True) - 1).reshape(len(origins), -1)
        runs, lengths = owners[:, 0].unique_consecutive(return_counts=True)
        if len(runs) > _MOST_RUNS or not (owners == owners[:, :1]).all():
            return None
        pieces = zip(runs.tolist(), origins.split(lengths.tolist()), strict=True)
        return [(operands[i], piece - firsts[i]) for i, piece in pieces]

    def _zero_before(self, node: fx.Node) -> fx.Node:
        like = node.meta["val"]
        with self.graph.inserting_before(node):
            zero = self._call(aten.zeros.default, [1], dtype=like.dtype, device=like.device)
        zero.meta["val"] = torch.zeros(1, dtype=like.dtype, device=like.device)
        self.constants.add(zero)
        return zero

    def _is_only_gathered(self, node: fx.Node) -> bool:
        return all(
            x in self.replaced or (x.target is operator.getitem and not x.users) for x in node.users
        )

    def push(self, gathers: list[fx.Node]) -> Roots:
        """Moves the gathers as far as they can go.

        Where that would join runs of rows deep inside, as at a `stack`, it starts again with the
        gather cut into those runs. Each is then one plain expression.
        """
        places = {node: self.values[node.all_input_nodes[1]].cpu() for node in gathers}
        roots = self._push({node: [x] for node, x in places.items()})
        joins = [x for demands in self.demands.values() for x in demands if len(x.parts) > 1]
        cuts: dict[int, set[int]] = defaultdict(set)
        for join in (x for x in joins if not _is_pointwise(x.node)):
            cuts[len(join.places)].update(
                itertools.accumulate(len(x.places) for x in join.parts[:-1])
            )
        if not cuts or any(len(x) >= _MOST_RUNS for x in cuts.values()):
            return roots
        return self._push(
            {node: x.tensor_split(sorted(cuts[len(x)])) for node, x in places.items()}
        )

    def _push(self, runs: Mapping[fx.Node, Sequence[Tensor]]) -> Roots:
        self.demands.clear()
        self.replaced = set(runs)
        roots = {
            node: [self._demand(node.all_input_nodes[0], x) for x in runs[node]] for node in runs
        }
        for node in reversed(self.graph.nodes):
            if node in self.constants or node in self.replaced or not self._is_only_gathered(node):
                continue
            if not (demands := self.demands.get(node)):
                # A list of views, such as that of unbind.
                if node.users and isinstance(node.meta.get("val"), list | tuple):
                    self.replaced.add(node)
                continue
            if sum(x.places.numel() for x in demands) > _shape(node).numel():
                continue
            sources = [self._sources(node, x.places) for x in demands]
            if all(sources):
                self.replaced.add(node)
                for demand, parts in zip(demands, sources, strict=True):
                    demand.parts = [self._demand(*part) for part in parts or ()]
        return roots

    def is_worthwhile(self, roots: Roots) -> bool:
        folded = self._ancestors([x for x in self.demands if x in self.constants])
        saved = [x for x in (*folded, *self.replaced) if aten_name(x) not in _VIEWS]
        sizes = {x: sum(t.numel() for t in tensors_of(x)) for x in (*saved, *folded)}
        before = sum(int(_shape(x).numel()) for x in roots) + _VECTORISED * sum(
            sizes[x] for x in saved
        )
        after = 0.0
        for node, demands in self.demands.items():
            for x in demands:
                is_gathered = not (x.parts or node in self.constants or _as_slice(x.places))
                if not (x.parts and aten_name(node) in _MOVES):
                    after += x.places.numel() * (1 if is_gathered else _VECTORISED)
        return after < before and sum(sizes[x] for x in folded) <= _MOST_CONSTANTS

    def _call(self, op: Callable[..., object], *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(op, args, kwargs)

    def _constant(self, tensor: Tensor, lift: bool) -> fx.Node:
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
        # AOTAutograd's cache knows a constant only by its name and shape.
        on_host = tensor.cpu()
        content = ctypes.string_at(on_host.data_ptr(), on_host.nbytes)
        name = f"entries_{hashlib.sha256(content).hexdigest()[:32]}_{len(vars(self.module))}"
        setattr(self.module, name, tensor)
        node = self.graph.create_node("get_attr", name)
        return self._call(aten.lift_fresh_copy.default, node) if lift else node

    def _emit(self, demand: _Demand, lift: bool) -> fx.Node:
        node, places = demand.node, demand.places
        call = self._call
        if node in self.constants:
            whole = self.values[node].clone()
            return self._constant(whole.take(places.to(whole.device)), lift)
        if not demand.parts:
            flat = call(aten.reshape.default, node, [-1])
            if part := _as_slice(places):
                taken = call(aten.slice.Tensor, flat, 0, part.start, part.stop, part.step)
                return call(aten.reshape.default, taken, list(places.shape))
            index = self._constant(places.to(node.meta["val"].device), lift)
            return call(aten._unsafe_index.Tensor, flat, [index])
        if _is_pointwise(node):
            values = {x.node: x.value for x in demand.parts}
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: values.get(x) or x)
            return self.graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
        if len(demand.parts) == 1:
            return demand.parts[0].value  # type: ignore[return-value]
        return self._joined(demand.parts, places.shape)

    def _joined(self, runs: list[_Demand], shape: torch.Size) -> fx.Node:
        row = [*map(int, shape[1:])]
        parts = [self._call(aten.expand.default, x.value, [len(x.places), *row]) for x in runs]
        return self._call(aten.cat.default, parts)

    def rewrite(self, roots: Roots, lift: bool) -> None:
        self._evaluate([x for x in self.demands if x in self.constants])
        for node in [x for x in self.graph.nodes if x in self.demands]:
            with self.graph.inserting_before(node.next):
                for demand in self.demands[node]:
                    demand.value = self._emit(demand, lift)
        for node, runs in roots.items():
            with self.graph.inserting_before(node):
                # The gather made a new tensor, and a value may be a constant or a view.
                node.replace_all_uses_with(self._joined(runs, _shape(node)))
        self.graph.eliminate_dead_code()
        self.module.recompile()


def gather_early(module: fx.GraphModule, given: Mapping[fx.Node, object], lift: bool) -> bool:
    """Runs the pass, and returns whether it has changed the graph.

    `given` has the real values of the graph's inputs or attributes, among which it finds the plans'
    tensors. Pass `lift` if the graph will be traced with fake tensors, which must copy a constant.
    """
    known = {node: x for node, x in given.items() if isinstance(x, Tensor) and planning.role_of(x)}
    places = {node for node, x in known.items() if planning.role_of(x) == "places" and x.numel()}
    if not enabled or not places:
        return False
    with planning.aside():
        module.graph.eliminate_dead_code()
        state = _Pass(module, known)
        gathers = []
        for node in module.graph.find_nodes(op="call_function", target=aten.index.Tensor):
            flat, indices = cast("tuple[fx.Node, list[fx.Node]]", node.args)
            is_vector = _has_fixed_shape(flat) and len(_shape(flat)) == 1
            if is_vector and indices[0] in places and flat in state.pure:
                gathers.append(node)
        if not gathers or not state.is_worthwhile(roots := state.push(gathers)):
            return False
        state.rewrite(roots, lift)
    return True
