"""Writes down a function's calls of torch, so that they can be made again without the function.

A call is taped only if it is known to repeat: it is one of torch's own functions, its arguments are
tensors and immutable values, and no mode changes it. The result of any other call is an input of
the replay, and keeps its history. So what the tape leaves out costs memory, and never a gradient.
"""

import contextlib
import enum
import inspect
import numbers
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core import backend_settings, generators, internals, levels, modes, subclasses, wrappers
from ..core.internals import tree_flatten, tree_leaves, tree_unflatten
from ..core.levels import VMAP
from ..core.memory import memory_of, version_of
from ..core.stock_functions import is_stock
from ..core.type_names import Args, Function, Kwargs, PyTree
from ..runs import draws
from .function_context import Place

_IMMUTABLE = (
    *(numbers.Number, str, range, enum.Enum, types.NoneType, types.EllipsisType),
    *(torch.Size, torch.device, torch.dtype, torch.layout, torch.memory_format),
)
#: The attributes of a tensor that are views of it.
_VIEWS = {"H", "T", "imag", "mH", "mT", "real"}
#: Calls that act on the graph of the first run, or that allow writes which the tape cannot see.
_SPOIL_THE_TAPE = {
    *("__set__", "backward", "grad", "register_hook", "requires_grad_", "retain_grad"),
    *("data", "data_ptr"),
}
#: A replay has other transforms around it than the first run, and under those an operator may get
#: another kernel, which draws other numbers from the same state. On the CPU these do not.
_REPEAT_THEIR_DRAWS = {
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("multi_head_attention_forward", "scaled_dot_product_attention"),
}


Stamp = tuple[int, int]


def _stamp(tensor: Tensor) -> Stamp:
    """Returns a value that changes when the tensor is written to, or rebound to another."""
    with internals.DisableTorchFunction():
        return internals.address(tensor), version_of(tensor)


def _name(f: Function) -> str:
    """Returns the name of a function, or that of the attribute which it gets."""
    name = getattr(f, "__name__", "")
    return getattr(getattr(f, "__self__", None), "__name__", "") if name == "__get__" else name


def _is_pure(f: Function) -> bool:
    """Whether the function is known to depend only on its arguments, and do nothing else."""
    if isinstance(f, internals.OpOverload | internals.OpOverloadPacket):
        return str(f).startswith("aten.")
    if getattr(f, "__name__", "") == "__get__":
        return _name(f) in _VIEWS
    inner = inspect.unwrap(f)
    return (
        is_stock(f) and getattr(inner, "__objclass__", inner).__module__ in internals.PURE_MODULES
    )


def _is_immutable(value: object) -> bool:
    if isinstance(value, slice):
        return all(map(_is_immutable, (value.start, value.stop, value.step)))
    return isinstance(value, _IMMUTABLE)


def _may_change_unseen(tensor: Tensor) -> bool:
    """Whether a write could leave the tensor's version alone, as batch norm's and NumPy's do."""
    inner = wrappers.plain(tensor)
    if wrappers.is_recorded(tensor) or type(inner) is not Tensor or inner.layout != torch.strided:
        return False
    return tensor.dim() <= 1 or not inner.untyped_storage().resizable()


def _copy(tensor: Tensor) -> Tensor:
    """Copies a shared constant outside the levels, so that no vmap takes that for a read of it."""
    if wrappers.mapping_levels(tensor) or wrappers.has_tangent(tensor):
        return tensor.clone()
    with levels.outside():
        return wrappers.plain(tensor).clone()


def _dispatch_modes() -> list[object]:
    """Returns the dispatch modes, without selective checkpointing's, which changes no result."""
    active = internals.dispatch_modes()
    return [mode for mode in active if type(mode).__module__ != "torch.utils.checkpoint"]


def _rate_of_fused_dropout(f: Function, args: Args, kwargs: Kwargs) -> float:
    """Returns 0 unless this is a call of F.dropout that an accelerator's fused kernel takes."""
    if f is not torch.nn.functional.dropout or args[0].is_cpu or not args[0].numel():
        return 0
    is_fused = kwargs["training"] and not kwargs["inplace"] and 0 < kwargs["p"] < 1
    return float(kwargs["p"]) if is_fused and args[0].is_floating_point() else 0


def _dropped(x: Tensor, mask: Tensor, rate: float) -> Tensor:
    return x * mask * (1 / (1 - rate))


@contextlib.contextmanager
def _drawing_as_before(states: generators.States, result: Tensor) -> Iterator[None]:
    """Makes a replayed call draw the random numbers that it drew at first.

    A vmap that did not map the result, such as jacrev's around the backward pass, is given
    randomness="same" meanwhile, so that it does not change them.
    """
    now, stack = generators.default_states([result]), levels.stack()
    mapped = wrappers.mapping_levels(result)
    generators.set_states(states)
    with draws.repeating(), levels.outside() as layers:
        is_new = [level.kind == VMAP and level.number not in mapped for level in stack]
        for level, layer in zip(stack, layers, strict=True):
            if is_new[level.number - 1]:
                internals.vmap_increment_nesting(level.size, "same")
            else:
                internals.push_dynamic_layer_stack(layer)
        try:
            yield
        finally:
            for ends in reversed(is_new):
                internals.vmap_decrement_nesting() if ends else internals.pop_dynamic_layer_stack()
            generators.set_states(now)


@dataclass(frozen=True)
class _Step:
    """One call, with a Place for each tensor, and all the state that it depends on."""

    function: Function
    leaves: list[Any]
    spec: internals.TreeSpec
    results: list[int]
    grad_mode: bool
    forward_mode: bool
    autocast: dict[str, tuple[bool, torch.dtype]]
    settings: backend_settings.Settings
    #: For a call that draws random numbers: the generators' states before it, and the place of a
    #: scalar that is mapped by the same vmaps as its result was.
    draws: tuple[generators.States, int] | None

    def places(self) -> list[int]:
        """Returns the places that the call reads or fills."""
        read = [x.position for x in self.leaves if isinstance(x, Place)]
        return [*read, *self.results, *(self.draws[1:] if self.draws else ())]

    def run(self, values: dict[int, Tensor]) -> None:
        leaves = [values[x.position] if isinstance(x, Place) else x for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.spec)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_mode and torch.is_grad_enabled()))
            if not self.forward_mode:
                stack.enter_context(internals.fwd_grad_mode(False))
            for device, (enabled, dtype) in self.autocast.items():
                if enabled or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            stack.enter_context(backend_settings.restored(self.settings))
            if self.draws:
                stack.enter_context(_drawing_as_before(self.draws[0], values[self.draws[1]]))
            result = self.function(*args, **kwargs)
        found = [y for y in tree_leaves(result) if isinstance(y, Tensor)]
        values.update(zip(self.results, found, strict=True))


def _repeats_its_draws(
    f: Function, operands: list[Tensor], mapping: set[int], results: list[Tensor]
) -> bool:
    """Whether a replay of a call that has drawn would draw the same numbers.

    Dropout's mask is shaped like the first operand, which the vmaps in `mapping` had mapped.
    """
    if _name(f) not in _REPEAT_THEIR_DRAWS or not all(x.is_cpu for x in operands):
        return False
    # A draw in place maps a shared tensor, which a replay after the vmap's end cannot do.
    return all(wrappers.mapping_levels(y) <= mapping for y in results)


class Tape(TorchFunctionMode):
    """A torch function mode that records calls. Each tensor gets a number, called its place."""

    def __init__(self) -> None:
        super().__init__()
        self.depth, self.outer_modes = internals.maybe_current_level(), _dispatch_modes()
        self.steps: list[_Step] = []
        #: By place, the inputs of the replay and their stamps.
        self.inputs: dict[int, tuple[Tensor, Stamp]] = {}
        #: By id, each tensor that was seen, its place and its stamp. They may be freed as usual.
        self.seen: dict[int, tuple[weakref.ref[Tensor], int, Stamp]] = {}
        self.count, self.pauses = 0, 0
        #: How many elements the mapped tensors with a place have, for one sample.
        self.mapped_numel = 0
        self.is_spoilt = self.has_functions = False

    def _place_of(self, tensor: Tensor) -> int | None:
        if id(tensor) not in self.seen:
            return None
        alive, place, stamp = self.seen[id(tensor)]
        return place if alive() is tensor and stamp == _stamp(tensor) else None

    def place_of_result(self, tensor: Tensor) -> int | None:
        """Returns None unless a taped call has made the tensor as it is now."""
        place = self._place_of(tensor)
        return None if place in self.inputs else place

    def _add(self, tensor: Tensor) -> int:
        self.count += 1
        self.mapped_numel += tensor.numel() if wrappers.mapping_levels(tensor) else 0
        self.seen[id(tensor)] = weakref.ref(tensor), self.count, _stamp(tensor)
        return self.count

    def _read(self, tensor: Tensor) -> int:
        """Returns the tensor's place. A tensor that no taped call has made becomes an input."""
        if (place := self._place_of(tensor)) is None:
            kept = _copy(tensor) if _may_change_unseen(tensor) else tensor
            self.inputs[place := self._add(tensor)] = kept, _stamp(kept)
        return place

    def _can_repeat(self, leaves: Sequence[object]) -> bool:
        """Whether a call with these arguments, under the present modes, can be repeated."""
        if self.pauses or self.is_spoilt or internals.maybe_current_level() != self.depth:
            return False
        has_tensors = any(isinstance(x, Tensor) for x in leaves)
        # The default device matters only to a call with no tensor.
        for mode in internals.function_modes():
            is_irrelevant = has_tensors and internals.is_default_device_mode(mode)
            if not is_irrelevant and not isinstance(mode, modes.Observer):
                return False
        return _dispatch_modes() == self.outer_modes and all(
            not subclasses.is_subclass(x) if isinstance(x, Tensor) else _is_immutable(x)
            for x in leaves
        )

    def __torch_function__(
        self, f: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        self.is_spoilt |= _name(f) in _SPOIL_THE_TAPE
        result = self._step(f, args, kwargs) if _is_pure(f) else f(*args, **kwargs)
        # Any other object, such as an array, a storage or a node, gives access to more than values.
        if args and isinstance(args[0], Tensor):
            leaves = tree_leaves(result)
            self.is_spoilt |= not all(isinstance(y, Tensor) or _is_immutable(y) for y in leaves)
        return result

    def _step(self, f: Function, args: Args, kwargs: Kwargs) -> PyTree:
        """Makes the call, and tapes it if it can be repeated."""
        leaves, spec = tree_flatten((args, kwargs))
        if not self._can_repeat(leaves):
            return f(*args, **kwargs)
        if rate := _rate_of_fused_dropout(f, args, kwargs):
            # Its mask is kept, which is smaller than its result.
            mask = torch.native_dropout(args[0].detach(), rate, True)[1]
            return self._step(_dropped, (args[0], mask, rate), {})
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        leaves = [Place(self._read(x)) if isinstance(x, Tensor) else x for x in leaves]
        stamps, states = list(map(_stamp, tensors)), generators.default_states(tensors)
        mapping = wrappers.mapping_levels(tensors[0]) if tensors else set()
        result = f(*args, **kwargs)
        made = [y for y in tree_leaves(result) if isinstance(y, Tensor)]
        written = [x for x, stamp in zip(tensors, stamps, strict=True) if stamp != _stamp(x)]
        if any(y.device not in states for y in made if not y.is_meta) or not (made or written):
            return result
        has_drawn = generators.has_drawn(states)
        if has_drawn and not _repeats_its_draws(f, tensors, mapping, made):
            return result
        for x in written:
            self.seen[id(x)] = *self.seen[id(x)][:2], _stamp(x)
        drawn = (states, self._read((made or written)[0].new_zeros(()))) if has_drawn else None
        kinds = {"cpu", *(x.device.type for x in tensors)}
        devices = filter(torch.amp.is_autocast_available, kinds)
        autocast = {d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices}
        flags = torch.is_grad_enabled(), internals.is_fwd_grad_enabled(), autocast
        results = list(map(self._add, made))
        settings = backend_settings.current()
        self.steps.append(_Step(f, leaves, spec, results, *flags, settings, drawn))
        return result

    def as_one_step(self, f: Function, *args: object) -> Any:
        """Tapes the call that gives a Function's results its backward, which the mode misses."""
        self.has_functions = True
        with internals.pop_mode_temporarily():
            return self._step(f, args, {})

    def can_replay(self, outputs: dict[int, Tensor]) -> bool:
        """Whether independent copies of the outputs, given by place, can stand for them."""
        if self.is_spoilt or any(_stamp(x) != stamp for x, stamp in self.inputs.values()):
            return False
        memories = [memory_of(y) for y in outputs.values()]
        if len(set(memories) - {memory_of(x) for x, _ in self.inputs.values()}) < len(memories):
            return False
        # Where one output is computed from another, a hook on that must see this part too.
        read = {x.position for step in self.steps for x in step.leaves if isinstance(x, Place)}
        return len(outputs) == 1 or read.isdisjoint(outputs)

    def intermediates(self) -> list[Tensor]:
        """Returns the results of taped calls that are still alive."""
        found = (alive() for alive, place, _ in self.seen.values() if place not in self.inputs)
        return [x for x in found if x is not None]

    def replay(self, outputs: list[int]) -> tuple[Callable[..., list[Tensor]], list[Tensor]]:
        """Returns a function that computes the tensors at those places, and its arguments."""
        last_use = {place: i for i, step in enumerate(self.steps) for place in step.places()}
        finished: list[list[int]] = [[] for _ in self.steps]
        for place in last_use.keys() - set(outputs):
            finished[last_use[place]].append(place)
        steps, places = self.steps, [place for place in self.inputs if place in last_use]

        def run(*inputs: Tensor) -> list[Tensor]:
            # A step may update running statistics, which has already been done once.
            copies = [x.clone() if x.dim() <= 1 else x for x in inputs]
            values = dict(zip(places, copies, strict=True))
            for step, no_longer_needed in zip(steps, finished, strict=True):
                step.run(values)
                for place in no_longer_needed:
                    del values[place]
            return [values[place] for place in outputs]

        return run, [self.inputs[place][0] for place in places]


def recording() -> Tape | None:
    """Returns the tape that gets the next call of torch first, if there is one."""
    mode = internals.innermost_function_mode()
    return mode if isinstance(mode, Tape) and not mode.pauses else None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keeps calls off every tape for a while."""
    tapes = [mode for mode in internals.function_modes() if isinstance(mode, Tape)]
    for tape in tapes:
        tape.pauses += 1
    try:
        yield
    finally:
        for tape in tapes:
            tape.pauses -= 1
