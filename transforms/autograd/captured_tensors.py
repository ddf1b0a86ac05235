"""Finds the tensors that a user's backward or hook reaches through closures and objects.

Such a tensor keeps the wrappers that it had in the forward. But a backward outside a vmap runs in a
new vmap, whose level may have another number, and a BatchedTensor knows only that number. So the
captured tensors are looked for, and others are substituted for them while the user's code runs.
"""

import gc
import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ..core import internals, levels, wrappers
from ..core.levels import GRAD, JVP, VMAP, Level

#: The search follows so many references in a row, from at most so many objects at each step.
_DEPTH, _WIDTH = 8, 2000
_DEAD_ENDS = (str, int, float, type, ModuleType, CodeType, FrameType)
#: Classes whose objects hold nothing if they are false. A module has a dozen empty tables.
_COMMON = {dict, OrderedDict, list, set, tuple, bool, type(None)}


def _held_by(holder: Any) -> list[object]:
    if type(holder) is FunctionType:
        cells = gc.get_referents(*holder.__closure__ or ())
        return [*cells, holder.__defaults__, holder.__kwdefaults__]
    # A hook may well name a long log, which must not be read on every call.
    if type(holder) in (list, tuple, dict, set, deque) and len(holder) > _WIDTH:
        items = holder.values() if type(holder) is dict else holder
        return list(itertools.islice(items, _WIDTH))
    return gc.get_referents(holder)


def globals_of(function: object) -> list[object]:
    """Returns the values of the globals that a function or a method names."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        return []
    return [function.__globals__.get(name) for name in function.__code__.co_names]


def find(holders: Iterable[object]) -> list[Tensor]:
    """Returns the wrapped tensors that the objects hold, the nearest first."""
    seen: dict[int, object] = {}
    found: list[Tensor] = []
    frontier: list[Any] = list(holders)
    for _ in range(_DEPTH):
        held: list[object] = []
        for x in [x for x in frontier if type(x) not in _COMMON or x][:_WIDTH]:
            # `isinstance` could run the code of a proxy object.
            if id(x) in seen or issubclass(type(x), _DEAD_ENDS):
                continue
            seen[id(x)] = x
            if not issubclass(type(x), Tensor):
                held += _held_by(x)
            elif internals.is_functorch_wrapped_tensor(wrappers.shadow_or_self(x)):
                found.append(x)
        frontier = held
    return found


def _fits(tensor: Tensor, stack: list[Level]) -> bool:
    """Whether its batch dims have the sizes of the running vmaps, and so are not an ended one's."""
    sizes = {level.number: level.size for level in stack if level.kind == VMAP}
    return all(
        sizes.get(internals.maybe_get_level(t))
        == internals.get_unwrapped(t).size(internals.maybe_get_bdim(t))
        for t in wrappers.layers(tensor)
        if internals.is_batchedtensor(t)
    )


def needing_substitutes(captured: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Returns the captured tensors with a wrapper that a derivative in `inputs` may not accept."""
    if not captured:
        return []
    stack = levels.stack()
    # Plain autograd and forward_ad count as level 0.
    forward = [level.number for level in stack if level.kind == JVP]
    forward = forward or ([0] if internals.has_dual_level() else [])
    reverse = [level.number for level in stack if level.kind == GRAD]
    reverse += [0] if any(wrappers.plain(x).requires_grad for x in inputs) else []
    # No wrapper is above the innermost level, so this stands in where a list is empty.
    innermost = [len(stack)]

    def needs_one(tensor: Tensor) -> bool:
        # A jvp gets its tangent from the user's backward, with the levels inside it switched off.
        # A wrapper of one of those cannot be read then.
        if internals.maybe_get_level(wrappers.without_dead(tensor)) > min(forward + innermost):
            return True
        return max(wrappers.mapping_levels(tensor), default=0) > min(reverse + innermost)

    return [x for x in captured if needs_one(x) and _fits(x, stack)]


def renumbered(tensor: Tensor, numbers: Mapping[int, int]) -> Tensor:
    """Moves the batch dims of ended vmaps to those that replace them, given by old number."""
    tensor = wrappers.without_dead(tensor)
    number = internals.maybe_get_level(tensor)
    if not internals.is_batchedtensor(tensor) or number not in numbers:
        return tensor
    inner = renumbered(internals.get_unwrapped(tensor), numbers)
    return internals.add_batch_dim(inner, internals.maybe_get_bdim(tensor), numbers[number])
