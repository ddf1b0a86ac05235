"""Stands in for the `ctx` of an autograd.Function, and finds the tensors that are stored on it.

Each level has its own wrappers around those tensors. So what the forward leaves on its ctx is
recorded with a Place for each tensor, and each backward gets a new ctx with its level's tensors.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core.batch_dims import Tensors
from ..core.internals import tree_any, tree_leaves, tree_map_only
from ..core.subclasses import Identity, is_subclass
from ..core.type_names import Function, PyTree


class Context:
    """Implements the part of torch.autograd.function.FunctionCtx that a Function may use."""

    # These are slots, so that __dict__ holds only the attributes that the user sets.
    __slots__ = (
        *("__dict__", "dirty_tensors", "materialize_grads", "needs_input_grad"),
        *("_forward_cls", "non_differentiable", "saved_for_forward", "saved_tensors"),
    )

    def __init__(self, needs_input_grad: PyTree, function: type | None = None) -> None:
        self.needs_input_grad = needs_input_grad
        #: Libraries look for the Function under this name.
        self._forward_cls = function
        self.materialize_grads = True
        self.saved_tensors: Tensors = ()
        self.saved_for_forward: Tensors = ()
        self.dirty_tensors: Sequence[Tensor] = ()
        self.non_differentiable: Sequence[Tensor] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for i, tensor in enumerate(tensors):
            if tensor is not None and not isinstance(tensor, Tensor):
                kind = type(tensor).__name__
                raise TypeError(f"save_for_backward takes tensors, but argument {i} is a {kind}")
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        self.saved_for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    def maybe_clear_saved_tensors(self) -> None:
        """Does nothing, since the node that holds the tensors frees them."""

    @property
    def saved_variables(self) -> Tensors:
        return self.saved_tensors


@dataclass(frozen=True)
class Place:
    """Stands for a tensor, by its position among the inputs, the outputs and the constants."""

    position: int
    #: The class and the attributes to give it again, if it is a tensor subclass.
    identity: Identity | None = None

    @staticmethod
    def of(position: int, tensor: Tensor) -> "Place":
        return Place(position, Identity.of(tensor) if is_subclass(tensor) else None)

    def filled(self, tensors: dict[int, Tensor]) -> Tensor:
        """Returns the tensor at this place, as the subclass that it was.

        The view with that class is put back into `tensors`, so that all uses get one object.
        """
        if self.identity and not self.identity.is_that_of(tensors[self.position]):
            tensors[self.position] = self.identity.given_to(tensors[self.position])
        return tensors[self.position]


def _replaced(value: PyTree, kind: type, by: Function) -> PyTree:
    """Maps the leaves of that kind. A container without any stays the user's own object."""
    found = tree_any(lambda leaf: isinstance(leaf, kind), value)
    return tree_map_only(kind, by, value) if found else value


def _exchange(value: PyTree, by_id: dict[int, Tensor]) -> PyTree:
    """Replaces the tensors with those ids, in place wherever a container allows that."""
    if isinstance(value, list | dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _exchange(value[key], by_id)
        return value
    return _replaced(value, Tensor, lambda x: by_id.get(id(x), x))


@dataclass(frozen=True)
class Record:
    """What a forward has left on its ctx, with a Place for each tensor."""

    attributes: dict[str, PyTree]
    for_backward: tuple[Place | Tensor | None, ...]
    for_forward: tuple[Place | Tensor | None, ...]
    materialize_grads: bool
    #: The attributes that are lists or dicts with tensors, which other code may hold and change.
    containers: dict[str, PyTree] = field(compare=False)
    #: The tensors in those containers, each with its place.
    contents: list[tuple[Tensor, Place | Tensor]] = field(compare=False)

    @staticmethod
    def of(ctx: Context, place: Callable[[Tensor], Place | Tensor]) -> "Record":
        attributes = {name: _replaced(value, Tensor, place) for name, value in vars(ctx).items()}
        backward, forward = _replaced((ctx.saved_tensors, ctx.saved_for_forward), Tensor, place)
        containers = {
            name: value
            for name, value in vars(ctx).items()
            if isinstance(value, list | dict) and value is not attributes[name]
        }
        contents = [(x, place(x)) for x in tree_leaves(containers) if isinstance(x, Tensor)]
        return Record(attributes, backward, forward, ctx.materialize_grads, containers, contents)

    def is_simple(self, kinds: tuple[type, ...]) -> bool:
        """Whether the record holds only places and values of those kinds, which compare."""
        leaves = tree_leaves((self.attributes, self.for_backward, self.for_forward))
        return all(isinstance(leaf, (*kinds, Place)) for leaf in leaves)

    @contextlib.contextmanager
    def context(
        self,
        tensors: dict[int, Tensor],
        needs: PyTree,
        function: type | None = None,
        for_forward: bool = False,
    ) -> Iterator[Context]:
        """Yields a ctx with the given tensors. The user's own containers hold them meanwhile."""

        def filled(value: PyTree) -> PyTree:
            return _replaced(value, Place, lambda place: place.filled(tensors))

        ctx = Context(needs, function)
        vars(ctx).update({name: filled(value) for name, value in self.attributes.items()})
        ctx.saved_tensors = filled(self.for_forward if for_forward else self.for_backward)
        vars(ctx).update(self.containers)
        pairs = [(x, filled(place)) for x, place in self.contents]
        _exchange(self.containers, {id(old): new for old, new in pairs})
        try:
            yield ctx
        finally:
            _exchange(self.containers, {id(new): old for old, new in pairs})


class Places:
    """Gives each tensor on a ctx its place. One that is no input or output becomes a constant."""

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], dirty: Sequence[Tensor] = ()
    ) -> None:
        self._count = len(inputs) + len(outputs)
        self._known = {id(y): len(inputs) + i for i, y in enumerate(outputs)}
        self._known |= {id(x): i for i, x in enumerate(inputs) if not any(x is t for t in dirty)}
        self.constants: list[Tensor] = []
        self.used: set[int] = set()

    def if_known(self, tensor: Tensor) -> Place | Tensor:
        """Returns the place of an input or an output, and any other tensor as it is."""
        return self(tensor) if id(tensor) in self._known else tensor

    def __call__(self, tensor: Tensor) -> Place:
        if id(tensor) not in self._known:
            self._known[id(tensor)] = self._count + len(self.constants)
            self.constants.append(tensor)
        self.used.add(self._known[id(tensor)])
        return Place.of(self._known[id(tensor)], tensor)


@dataclass(frozen=True)
class Like:
    """The shape, dtype and device of a tensor, without its memory."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(value: object) -> "Like | None":
        return Like(value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def as_gradient(self, gradient: Tensor) -> Tensor:
        """Fits a gradient to the tensor. Autograd would do so too, but only after all levels."""
        if gradient.shape != self.shape:
            gradient = gradient.sum_to_size(self.shape)
        return gradient if gradient.dtype == self.dtype else gradient.to(self.dtype)


def spread(values: Sequence[Any], positions: Sequence[int], count: int) -> list[Any]:
    """Returns a list of `count` items, with the values at those positions and None elsewhere."""
    given = dict(zip(positions, values, strict=True))
    return [given.get(i) for i in range(count)]


def materialized(values: Sequence[Any], likes: Sequence[Like | None]) -> list[Any]:
    """Replaces each None that stands for a tensor by zeros."""
    pairs = zip(values, likes, strict=True)
    return [like.zeros() if value is None and like else value for value, like in pairs]
