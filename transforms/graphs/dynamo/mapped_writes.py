"""Lets a compiled vmap write mapped values into a tensor that its function has made.

In eager such a tensor gets a copy for each sample at the write; see NOTE [ Shadows ]. In a graph it
must have them from the node that makes it. Dynamo meets the write only later, so it then notes that
node, and traces the frame again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from ...core import internals, levels, wrappers
from .. import compiler_internals
from ..nodes import as_target, function_name

if TYPE_CHECKING:
    from ..compiler_internals import Translator

#: The key in a node's `meta` of its place among all nodes of the frame, which a restart keeps.
_PLACE = "place_in_frame"
#: The attribute of Dynamo's OutputGraph that says how many loop bodies enclose the present node.
LOOP_DEPTH = "depth_of_loops"
#: The key that marks a call of one of our own functions as a write into its first argument.
WRITES = "writes_first_argument"


def _vmaps() -> list[levels.Level]:
    return [level for level in levels.stack() if level.kind == levels.VMAP]


def mapped_by_all(x: Tensor) -> Tensor:
    """Returns a copy that every running vmap maps, so that any sample's values may be written."""
    vmaps = _vmaps()
    with levels.outside():
        batch = torch.empty([level.size for level in vmaps], dtype=x.dtype, device=x.device)
    for level in vmaps:
        batch = internals.add_batch_dim(batch, 0, level.number)
    return batch.new_empty(x.shape).copy_(x)


def wrap_call(node: fx.Node, wrapper: Callable[..., object]) -> None:
    """Makes a node of Dynamo's graph call `wrapper(function, *args, **kwargs)` instead."""
    target: Any = node.target
    function = getattr(Tensor, target) if node.op == "call_method" else target
    call = as_target(lambda args, kwargs: wrapper(function, *args, **kwargs))
    node.op, node.target = "call_function", call
    node.args, node.kwargs = ([*node.args], dict(node.kwargs)), {}


def _with_mapped_result(function: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    return mapped_by_all(function(*args, **kwargs))


def is_write(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph writes into its first argument."""
    if node.meta.get(WRITES):
        return True
    name = str(node.target) if node.op == "call_method" else function_name(node)
    if getattr(operator, name, None) is node.target:
        return name == "setitem" or (name.startswith("i") and hasattr(operator, f"__{name[1:]}__"))
    return node.op.startswith("call") and name.endswith("_") and not name.endswith("__")


def storage_of(node: object) -> int | None:
    """Returns what identifies the memory of a fake tensor, or of a node's."""
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else node
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return None
    return internals.address(wrappers.plain(value).untyped_storage())


def _unmapped_origin(write: fx.Node) -> fx.Node | None:
    """Returns the node that made the memory of a write's destination, if some vmap shares that."""
    destination: Any = write.args[0] if write.args else None
    if not is_write(write) or (storage := storage_of(destination)) is None:
        return None
    if len(wrappers.mapping_levels(destination.meta["example_value"])) == len(_vmaps()):
        return None
    origin = next(node for node in destination.graph.nodes if storage_of(node) == storage)
    return origin if origin.op in ("call_function", "call_method") else None


def _restart_to_map(origin: fx.Node | None, to_map: set[object]) -> None:
    place = origin and origin.meta.get(_PLACE)
    if place and place not in to_map:
        to_map.add(place)
        raise compiler_internals.restart_of_frame("a write of mapped values into a new tensor")


def mapping_written_tensors(get_fake_value: Callable[..., object]) -> Callable[..., object]:
    """Decorates Dynamo's get_fake_value, which runs each new node of a graph on fake tensors."""

    @functools.wraps(get_fake_value)
    def run(node: fx.Node, tx: Translator, *args: object, **kwargs: object) -> object:
        if not levels.depth() or "example_value" in node.meta or _PLACE in node.meta:
            return get_fake_value(node, tx, *args, **kwargs)
        # Only the speculation log outlives a restart. One for another reason may move the places.
        log, output = vars(tx.output.root_tx.speculation_log), vars(tx.output)
        to_map = log.setdefault("nodes_to_map", set())
        output[_PLACE] = output.get(_PLACE, 0) + 1
        place = node.meta[_PLACE] = output[_PLACE], tx.f_code, tx.instruction_pointer
        if place in to_map:
            wrap_call(node, _with_mapped_result)
        # Newer releases erase a node that fails, so this cannot wait for the failure.
        origin = _unmapped_origin(node)
        # In a loop, the values that are written may be mapped only from the second step on.
        if (
            output.get(LOOP_DEPTH)
            and sum(storage_of(x) is not None for x in node.all_input_nodes) > 1
        ):
            _restart_to_map(origin, to_map)
        try:
            return get_fake_value(node, tx, *args, **kwargs)
        except Exception:
            _restart_to_map(origin, to_map)
            raise

    return run
