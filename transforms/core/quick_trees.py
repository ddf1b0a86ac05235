"""Versions of the pytree functions that are quicker on tuples, lists and dicts of tensors.

On a small problem, torch's own take a third of the time of jacrev, jacfwd and jvp.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter

from . import internals
from .internals import TreeSpec
from .stock_functions import is_stock
from .type_names import Function, PyTree

_LEAVES = {Tensor, Parameter, bool, int, float, str, type(None)}
_MOST_SPECS = 1024

#: A tree's structure as nested tuples, which are cheap to build and to hash. A leaf's is None.
Outline = tuple[type, tuple[str, ...] | None, tuple[Any, ...]] | None

#: The TreeSpec of each outline that has been seen.
_specs: dict[Outline, TreeSpec] = {}
#: By a TreeSpec's id, its outline. `_specs` keeps that id taken.
_outlines: dict[int, Outline] = {}

#: What pytree's registry must say of the containers and the leaves that this module knows.
_KINDS = dict, list, tuple, *_LEAVES
_stock_entries = [
    entry if entry and is_stock(entry.flatten_fn) else None
    for entry in map(internals.pytree.SUPPORTED_NODES.get, _KINDS)
]


def is_registry_stock() -> bool:
    """Returns False once a library has registered its own way to flatten one of those classes."""
    return [*map(internals.pytree.SUPPORTED_NODES.get, _KINDS)] == _stock_entries


def _is_general() -> bool:
    return torch.compiler.is_dynamo_compiling() or not is_registry_stock()


def map_leaves(f: Function, tree: PyTree, *more: object) -> PyTree:
    """Returns the tree with f(leaf, *more) in place of each leaf."""
    kind = type(tree)
    if kind in _LEAVES:
        return f(tree, *more)
    if kind is dict:
        return {key: map_leaves(f, value, *more) for key, value in tree.items()}
    if kind is tuple or kind is list:
        return kind([map_leaves(f, value, *more) for value in tree])
    return internals.pytree.tree_map(lambda leaf: f(leaf, *more), tree)


def _outline(tree: PyTree, leaves: list[Any]) -> Outline:
    """Returns the tree's outline, and appends its leaves. Raises TypeError for other containers."""
    kind = type(tree)
    if kind in _LEAVES:
        leaves.append(tree)
        return None
    if kind is tuple or kind is list:
        return kind, None, tuple([_outline(x, leaves) for x in tree])
    if kind is dict and all(type(key) is str for key in tree):
        return kind, tuple(tree), tuple([_outline(x, leaves) for x in tree.values()])
    raise TypeError


def _filled(outline: Outline, leaves: Iterator[object]) -> PyTree:
    if outline is None:
        return next(leaves)
    kind, keys, parts = outline
    values = [_filled(part, leaves) for part in parts]
    return kind(values if keys is None else zip(keys, values, strict=True))


def tree_map(f: Function, tree: PyTree, *others: PyTree) -> PyTree:
    if others or _is_general():
        return internals.pytree.tree_map(f, tree, *others)
    return map_leaves(f, tree)


def tree_flatten(tree: PyTree) -> tuple[list[Any], TreeSpec]:
    if _is_general():
        return internals.pytree.tree_flatten(tree)
    leaves: list[Any] = []
    try:
        outline = _outline(tree, leaves)
    except TypeError:
        return internals.pytree.tree_flatten(tree)
    if (spec := _specs.get(outline)) is None:
        spec = internals.pytree.tree_flatten(tree)[1]
        if len(_specs) < _MOST_SPECS and _specs.setdefault(outline, spec) is spec:
            _outlines[id(spec)] = outline
    return leaves, spec


def tree_unflatten(leaves: Iterable[object], spec: TreeSpec) -> PyTree:
    if not torch.compiler.is_dynamo_compiling() and id(spec) in _outlines:
        leaves = list(leaves)
        if len(leaves) == spec.num_leaves:
            return _filled(_outlines[id(spec)], iter(leaves))
    return internals.pytree.tree_unflatten(leaves, spec)


def tree_leaves(tree: PyTree) -> list[Any]:
    return tree_flatten(tree)[0]
