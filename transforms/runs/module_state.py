"""Finds what a function has assigned in a module, or put into its containers, and undoes that."""

import collections
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import internals, wrappers

Module = torch.nn.Module

_ABSENT = object()
_CONTAINERS = dict, list, set, collections.deque


class Change(NamedTuple):
    """An attribute, a buffer or a parameter that has another value, or other contents."""

    module: Module
    name: str
    #: The leaves of the value, before and now.
    old: list[Any]
    new: list[Any]
    #: Whether it is a buffer or a parameter, and so may go into a checkpoint.
    is_registered: bool

    def is_visible(self) -> bool:
        """Whether numbers have changed. Caches of weights, hooks and the like hold none."""
        if self.is_registered:
            return not _are_equal(self.old[0], self.new[0])
        old, new = ([x for x in leaves if _is_data(x)] for leaves in (self.old, self.new))
        return bool(new) and (len(old) != len(new) or not all(map(_are_equal, old, new)))


def _is_data(x: object) -> bool:
    """A tensor that is computed from the weights alone requires a gradient, and is not mapped."""
    if isinstance(x, Tensor):
        is_weight = internals.is_gradtrackingtensor(x) and x.requires_grad
        return not is_weight or bool(wrappers.mapping_levels(x))
    return isinstance(x, numbers.Number | str) or hasattr(x, "__array__")


def is_same(a: object, b: object) -> bool:
    """A buffer may be handed out, and assigned again, in the wrappers of a transform."""
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return a is b or (are_tensors and wrappers.plain(a) is wrappers.plain(b))  # type: ignore[arg-type]


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and not wrappers.mapping_levels(b):
        a, b = wrappers.plain(a), wrappers.plain(b)
        return (a.device, a.dtype, a.layout) == (b.device, b.dtype, torch.strided) and a.equal(b)
    return isinstance(a, numbers.Number | str) and type(a) is type(b) and a == b


def _contents(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _leaves(value: object) -> list[Any]:
    is_container = isinstance(value, _CONTAINERS)
    return internals.tree_leaves(_contents(value) if is_container else value)


class Snapshot:
    """A module's attributes, and a shallow copy of each that is a container, such as `_buffers`."""

    def __init__(self, module: Module) -> None:
        self.module, self.attributes = module, vars(module).copy()
        self.containers = {
            name: dict(value) if isinstance(value, dict) else list(value)
            for name, value in self.attributes.items()
            if isinstance(value, _CONTAINERS)
        }

    def changes(self) -> Iterator[Change]:
        registries = internals.parameters_of(self.module), internals.buffers_of(self.module)
        for name, value in vars(self.module).items():
            old: Any = self.containers.get(name, self.attributes.get(name, _ABSENT))
            # Those of a TorchScript module are no dicts.
            if name in self.containers and any(value is registry for registry in registries):
                for key, tensor in value.items():
                    if not is_same(old.get(key), tensor):
                        yield Change(self.module, key, [old.get(key)], [tensor], True)
            elif not is_same(self.attributes.get(name, _ABSENT), value) or self._is_refilled(name):
                yield Change(self.module, name, _leaves(old), _leaves(value), False)

    def _is_refilled(self, name: str) -> bool:
        old, new = self.containers.get(name), self.attributes[name]
        if old is None or not (old or new):
            return False
        if len(old) != len(new) or (isinstance(new, dict) and new.keys() != old.keys()):  # type: ignore[union-attr]
            return True
        return not all(map(is_same, _contents(old), _contents(new)))

    def restore(self) -> None:
        """Restores all together, since a flag in one attribute may say that another is filled."""
        for name, old in self.containers.items():
            if self._is_refilled(name):
                container = self.attributes[name]
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(old)
        vars(self.module).clear()
        vars(self.module).update(self.attributes)
