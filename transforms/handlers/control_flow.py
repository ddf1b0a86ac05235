"""cond, while_loop and scan under transforms, as the Python that they stand for.

Where the samples disagree on a predicate, all run both ways and each takes its own result. If that
raises, or would copy a large shared tensor for each sample, the predicate is read, which splits the
batch.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels, modes, tracing, wrappers
from ..core.internals import tree_leaves, tree_map, tree_map_only

Function = Callable[..., Any]

#: The most elements of a shared tensor that each sample may get a copy of.
_SMALL = 1 << 14


def is_traced() -> bool:
    """A graph must keep both ways."""
    return tracing.is_traced() or any(v.kind == levels.FUNCTIONALIZE for v in levels.stack())


class _OnlyWhere(modes.Substituting):
    """The way that a sample does not take has a gradient of zero, and zero times infinity is NaN.

    So each tensor from outside that way is cut off from such samples, captured ones too.
    """

    def __init__(self, taken: Tensor) -> None:
        super().__init__()
        self.taken, self.depth = taken, internals.maybe_current_level()
        self.known: dict[int, tuple[Tensor, Tensor]] = {}

    def substitute(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if id(tensor) in self.known:
            return self.known[id(tensor)][1]
        if not wrappers.is_recorded(tensor) or internals.maybe_get_level(tensor) > self.depth:
            return tensor
        is_shared = wrappers.mapping_levels(self.taken) - wrappers.mapping_levels(tensor)
        if is_shared and tensor.numel() > _SMALL:
            raise MemoryError
        result = tensor.where(self.taken.to(tensor.device), tensor.detach())
        if internals.maybe_current_level() == self.depth and torch.is_grad_enabled():
            self.known[id(tensor)], self.known[id(result)] = (tensor, result), (result, result)
        return result

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return f(*args)
        args, kwargs = tree_map(self.substitute, (args, kwargs or {}))
        result = f(*args, **kwargs)
        self.known.update((id(y), (y, y)) for y in tree_leaves(result) if isinstance(y, Tensor))
        return result


def _only_where(taken: Tensor, f: Function, operands: Sequence[Any]) -> Any:
    if not torch.is_grad_enabled():
        return f(*operands)
    mode = _OnlyWhere(taken)
    operands = tree_map(mode.substitute, operands)
    with mode:
        result = f(*operands)
    # A result that the mode did not see being made has had its writes in a substitute.
    return tree_map(lambda y: mode.known.get(id(y), (y, y))[1], result)


def _select(taken: Tensor, first: Any, second: Any) -> Any:
    def choose(a: Any, b: Any) -> Any:
        if not isinstance(a, Tensor) and a == b:
            return a
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise ValueError
        return a.where(taken.to(a.device), b)

    return tree_map(choose, first, second)


def _vote(predicate: Any) -> tuple[Any, bool | None]:
    """The predicate as a truth value, and what all samples say if they agree."""
    if not isinstance(predicate, Tensor) or not wrappers.mapping_levels(predicate):
        return predicate, bool(predicate)
    predicate = predicate.reshape(()).bool()
    with levels.outside():
        count, size = int((votes := wrappers.plain(predicate)).sum()), votes.numel()
    return predicate, bool(count) if count in (0, size) else None


def cond(stock: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    is_valid = isinstance(pred, Tensor) and pred.numel() == 1 and isinstance(operands, tuple | list)
    if not is_valid or is_traced():
        return stock(pred, true_fn, false_fn, operands)
    pred, answer = _vote(pred)
    if answer is None:
        with contextlib.suppress(Exception):
            ways = _only_where(pred, true_fn, operands), _only_where(~pred, false_fn, operands)
            return _select(pred, *ways)
        answer = bool(pred)
    return (true_fn if answer else false_fn)(*operands)


def while_loop(stock: Any, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    if not isinstance(carried_inputs, tuple | list) or is_traced():
        return stock(cond_fn, body_fn, carried_inputs)
    state = given = tree_map_only(Tensor, torch.clone, tuple(carried_inputs))
    goes: Any = True
    while True:
        goes, answer = _vote(goes if goes is False else cond_fn(*state) & goes)
        if answer is None:
            with contextlib.suppress(Exception):
                # A sample that has stopped repeats its last step, which is known to be possible.
                given = _select(goes, state, given)
                state = _select(goes, tuple(_only_where(goes, body_fn, given)), state)
                continue
            answer = bool(goes)
        if not answer:
            return state
        given, state = state, tuple(body_fn(*state))


@functools.cache
def _scan_layout(stock: Any) -> tuple[bool, bool]:
    """Releases differ on whether the steps' results go along `dim`, and in the order of `xs`."""
    with levels.outside(), torch.no_grad():
        xs = torch.arange(6.0, device="cpu").view(3, 2)
        ys = stock(lambda c, x: (c.clone(), x.clone()), xs[0], xs, dim=1, reverse=True)[1]
        return ys.shape == xs.shape, bool(ys[0, 0] == 0)


def scan(stock: Any, combine_fn: Any, init: Any, xs: Any, **options: Any) -> Any:
    dim, reverse, leaves = options.get("dim", 0), options.get("reverse", False), tree_leaves(xs)
    lengths = {x.size(dim) if isinstance(x, Tensor) else 0 for x in leaves}
    if len(lengths) != 1 or 0 in lengths or options.keys() - {"dim", "reverse"} or is_traced():
        return stock(combine_fn, init, xs, **options)
    dim %= leaves[0].dim()
    along_dim, as_given = _scan_layout(stock) if dim or reverse else (False, True)
    slices = {id(x): x.unbind(dim) for x in leaves}
    carry, steps = init, []
    for t in range(lengths.pop())[:: -1 if reverse else 1]:
        carry, y = combine_fn(carry, tree_map(lambda x, t=t: slices[id(x)][t], xs))
        steps.append(y)

    def stack(*ys: Any) -> Any:
        if ys[0] is None:
            return None
        return torch.stack(ys, dim if along_dim and dim <= ys[0].dim() else 0)

    return carry, tree_map(stack, *steps[:: -1 if reverse and as_given else 1])
