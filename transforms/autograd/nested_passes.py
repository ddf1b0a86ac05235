"""Supports a backward that runs autograd itself, as those of reversible layers and ODE solvers do.

Such code assumes that a tensor which it has captured is the very one that it has saved, and that a
gradient which it leaves in `.grad` will be found. Under a transform the first is made to hold, and
the second is refused.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..core import batch_dims, errors, internals, levels, modes
from ..core.internals import tree_leaves
from ..core.quick_trees import map_leaves
from ..core.type_names import Args, Function, Kwargs

_LOST_GRADIENT = (
    "The backward of a custom Function runs autograd in a tensor that a transform differentiates, "
    "and the transform would not get that gradient. Pass the tensor to the Function as an input, "
    "save it, and return its gradient from torch.autograd.grad; or use torch.utils.checkpoint."
)


class _Awaited(Counter[int]):
    """The ids of the tensors whose gradients a running backward pass is about to return."""


@contextlib.contextmanager
def awaiting(tensors: Iterable[object]) -> Iterator[None]:
    """Marks tensors whose gradients are returned, so that anything in their `.grad` is lost."""
    awaited, ids = levels.state(0).part(_Awaited), Counter(map(id, tensors))
    awaited += ids
    try:
        yield
    finally:
        awaited -= ids


def leaves_of(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields the tensors whose `.grad` a backward pass from those outputs would reach."""
    yield from (y for y in outputs if y.is_leaf and y.requires_grad)
    pending, seen = [y.grad_fn for y in outputs], set()
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def refuse_lost_gradients(outputs: Sequence[object], inputs: Sequence[object]) -> None:
    """Raises if backward() from those outputs would write the `.grad` of an awaited tensor."""
    roots = [batch_dims.peel(y)[0] for y in outputs if isinstance(y, Tensor)]
    awaited = levels.state(0).part(_Awaited)
    if awaited and any(id(leaf) in awaited for leaf in inputs or leaves_of(roots)):
        raise errors.refusal(_LOST_GRADIENT)


def mark_recomputed(tensors: Iterable[Tensor]) -> None:
    """Marks a checkpoint's intermediates, through which its results' gradients do not pass."""
    for tensor in tensors:
        vars(tensor)["_is_recomputed"] = True


def refuse_recomputed(tensors: Iterable[object]) -> None:
    """Raises if the gradient of one of checkpoint's intermediates is asked for."""
    if any(getattr(x, "_is_recomputed", False) for x in tensors):
        raise errors.refusal(
            "Under a transform, the backward pass uses a new copy of a tensor that checkpoint's "
            "function has made, so this one gets no gradient. Return it from that function, "
            "register the hook inside it, or call it without checkpoint."
        )


class Substitution(modes.Substituting):
    """Replaces each tensor from the forward by the one that stands for it in this backward.

    The two differ once a level has ended, or when the backward runs at an outer level.
    """

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.by_id = {id(original): (original, current) for original, current in pairs}
        #: Counts the uses of tensors whose level has ended, and which have no substitute.
        self.cut_off = 0
        self.depth = levels.depth()
        #: The tensors of transforms that the backward has itself called. A pullback of its own
        #: vjp differentiates those after their level has ended, and loses nothing.
        self.own = WeakTensorKeyDictionary()

    def substitute(self, x: Any) -> Any:
        if id(x) in self.by_id:
            return self.by_id[id(x)][1]
        is_dead = isinstance(x, Tensor) and internals.is_dead_tensor_wrapper(x)
        if is_dead and x.requires_grad and x not in self.own:
            self.cut_off += 1
        return x

    def __torch_function__(
        self, f: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        before = self.cut_off
        args, kwargs = map_leaves(self.substitute, (args, kwargs or {}))
        if f is torch.autograd.grad and self.cut_off > before:
            raise errors.refusal(_LOST_GRADIENT)
        if f is Tensor.backward or f is torch.autograd.backward:
            inputs = [x for x in tree_leaves(kwargs.get("inputs")) if x is not None]
            if self.cut_off > (before if inputs else 0):
                raise errors.refusal(_LOST_GRADIENT)
            refuse_lost_gradients(tree_leaves(args[0]), inputs)
        result = f(*args, **kwargs)
        if levels.depth() > self.depth:
            for x in tree_leaves((args, kwargs, result)):
                if isinstance(x, Tensor) and internals.maybe_get_level(x) > self.depth:
                    self.own[x] = True
        return result
