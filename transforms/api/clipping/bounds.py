"""Reads clipped_grad's `max_norm`: which weights are clipped together, and to what norm."""

import numbers
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ...core import internals, tracing
from ...core.type_names import PyTree

Bound = float | Tensor


class Bounds(NamedTuple):
    #: The bound of each group of weights.
    values: list[Bound]
    #: For each leaf of the weights, the number of its group.
    groups: list[int]
    #: The tree of `max_norm`, which the norms are given too.
    spec: internals.TreeSpec


def check(max_norm: PyTree) -> None:
    """Raises for a bound that is no number, or is negative. A tensor's value is not read."""
    leaves = internals.tree_leaves(max_norm)
    if not leaves:
        raise ValueError("clipped_grad: max_norm is empty")
    for bound in leaves:
        if isinstance(bound, Tensor):
            if bound.dim():
                raise ValueError(
                    f"clipped_grad: max_norm has a tensor of shape {tuple(bound.shape)}, "
                    "but a bound is a single number"
                )
        elif not isinstance(bound, numbers.Real) or isinstance(bound, bool):
            raise TypeError(
                f"clipped_grad: max_norm must be a number, or a tree of numbers, but has {bound!r}"
            )
        elif not float(bound) >= 0:
            raise ValueError(f"clipped_grad: max_norm must be 0 or more, but has {bound}")


def check_values(bounds: Bounds) -> None:
    """Raises for a tensor that is negative or NaN, as an adaptive bound may become."""
    for bound in bounds.values:
        if (
            isinstance(bound, Tensor)
            and tracing.has_values(bound)
            and not internals.is_all_true(bound >= 0)
        ):
            raise ValueError(f"clipped_grad: max_norm must be 0 or more, but has {bound}")


def names_of(tree: PyTree, prefix: str = "") -> list[str]:
    """Returns the path of each leaf, in the order of tree_flatten and with dots, as modules do."""
    if isinstance(tree, Mapping):
        children = [(key, tree[key]) for key in tree]
    elif isinstance(tree, (list, tuple)):
        children = list(enumerate(tree))
    else:
        count = len(internals.tree_leaves(tree))
        return [prefix] if count == 1 else [f"{prefix}.{i}".lstrip(".") for i in range(count)]
    return [
        name for key, child in children for name in names_of(child, f"{prefix}.{key}".lstrip("."))
    ]


def _group_of(name: str, prefixes: list[str]) -> int:
    """Returns the longest prefix of the name. The empty one takes what no other does."""
    found = -1
    for i, prefix in enumerate(prefixes):
        is_inside = not prefix or name == prefix or name.startswith(f"{prefix}.")
        if is_inside and (found < 0 or len(prefix) > len(prefixes[found])):
            found = i
    if found < 0:
        raise ValueError(f"clipped_grad: max_norm has no bound for the weight `{name}`")
    return found


def of_weights(max_norm: PyTree, weights: PyTree) -> Bounds:
    leaves, spec = internals.tree_flatten(max_norm)
    values = [bound.double() if isinstance(bound, Tensor) else float(bound) for bound in leaves]
    count = len(internals.tree_leaves(weights))
    if not isinstance(max_norm, (Mapping, list, tuple)):
        return Bounds(values, [0] * count, spec)
    if isinstance(weights, Mapping) and not isinstance(max_norm, Mapping):
        if len(values) != count:
            raise ValueError(
                f"clipped_grad: max_norm has {len(values)} bounds, but there are {count} weights"
            )
        return Bounds(values, list(range(count)), spec)
    prefixes = names_of(max_norm)
    groups = [_group_of(name, prefixes) for name in names_of(weights)]
    for i, prefix in enumerate(prefixes):
        if i not in groups:
            raise ValueError(
                f"clipped_grad: max_norm has a bound for `{prefix}`, but no weight is left for it"
            )
    return Bounds(values, groups, spec)
