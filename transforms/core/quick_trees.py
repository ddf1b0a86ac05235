"""The pytree functions, quicker on tuples, lists and dicts of tensors.

On a small problem they are a third of the time of jacrev, jacfwd and jvp.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter

from . import internals
from .stock_functions import is_stock

_LEAVES = {Tensor, Parameter, bool, int, float, str, type(None)}
_MOST_SPECS = 1024

#: By outline, its TreeSpec, and by the id of that, the two.
_specs: dict[Any, Any] = {}
_outlines: dict[int, tuple[Any, Any]] = {}

#: What pytree's registry must say of the containers and the leaves that this module knows.
_KINDS = dict, list, tuple, *_LEAVES
_stock_entries = [
    entry if entry and is_stock(entry.flatten_fn) else None
    for entry in map(internals.pytree.SUPPORTED_NODES.get, _KINDS)
]


def is_registry_stock() -> bool:
    """False once somebody has registered another way to flatten one of those classes."""
    return [*map(internals.pytree.SUPPORTED_NODES.get, _KINDS)] == _stock_entries


def _is_general() -> bool:
    return torch.compiler.is_dynamo_compiling() or not is_registry_stock()


def map_leaves(f: Callable[..., Any], tree: Any, *more: Any) -> Any:
    """Returns the tree with f(leaf, *more) in place of each leaf."""
    kind = type(tree)
    if kind in _LEAVES:
        return f(tree, *more)
    if kind is dict:
        return {key: map_leaves(f, value, *more) for key, value in tree.items()}
    if kind is tuple or kind is list:
        return kind([map_leaves(f, value, *more) for value in tree])
    return internals.pytree.tree_map(lambda leaf: f(leaf, *more), tree)


def _outline(tree: Any, leaves: list[Any]) -> Any:
    """Raises TypeError for any other kind of tree."""
    kind = type(tree)
    if kind in _LEAVES:
        return leaves.append(tree)
    if kind is tuple or kind is list:
        return kind, None, tuple([_outline(x, leaves) for x in tree])
    if kind is dict and all(type(key) is str for key in tree):
        return kind, tuple(tree), tuple([_outline(x, leaves) for x in tree.values()])
    raise TypeError


def _filled(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, parts = outline
    values = [_filled(part, leaves) for part in parts]
    return kind(values if keys is None else zip(keys, values, strict=True))


def tree_map(f: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if others or _is_general():
        return internals.pytree.tree_map(f, tree, *others)
    return map_leaves(f, tree)


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    if _is_general():
        return internals.pytree.tree_flatten(tree)
    leaves: list[Any] = []
    try:
        outline = _outline(tree, leaves)
    except TypeError:
        return internals.pytree.tree_flatten(tree)
    if (spec := _specs.get(outline)) is None:
        spec = internals.pytree.tree_flatten(tree)[1]
        if len(_specs) < _MOST_SPECS:
            _specs[outline], _outlines[id(spec)] = spec, (outline, spec)
    return leaves, spec


def tree_unflatten(leaves: Any, spec: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and (known := _outlines.get(id(spec))):
        leaves = list(leaves)
        if len(leaves) == spec.num_leaves:
            return _filled(known[0], iter(leaves))
    return internals.pytree.tree_unflatten(leaves, spec)


def tree_leaves(tree: Any) -> list[Any]:
    return tree_flatten(tree)[0]
