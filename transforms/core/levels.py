"""The stack of running transforms, and the wrappers that its levels put around a tensor."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

C: Any = torch._C._functorch
GRAD, JVP, VMAP = C.TransformType.Grad, C.TransformType.Jvp, C.TransformType.Vmap


class Observer(torch.overrides.TorchFunctionMode):
    """A torch function mode that may refuse a call, and never changes one."""


class Substituting(torch.overrides.TorchFunctionMode):
    """A torch function mode that replaces some arguments of every call, also of a Function's."""

    def substitute(self, x: Any) -> Any:
        raise NotImplementedError


class Level(NamedTuple):
    #: From 1, for the outermost.
    number: int
    kind: Any
    size: int = 0
    randomness: str = ""


def _describe(interpreter: Any) -> Level:
    if interpreter.key() != VMAP:
        return Level(interpreter.level(), interpreter.key())
    vmap = C.CVmapInterpreterPtr(interpreter)
    return Level(vmap.level(), VMAP, vmap.batchSize(), vmap.randomness().name.lower())


def stack() -> list[Level]:
    return [_describe(interpreter) for interpreter in C.get_interpreter_stack() or ()]


class _Jacobians(threading.local):
    def __init__(self) -> None:
        self.levels: list[int] = []


_jacobians = _Jacobians()


def over_directions(jacobian: Callable[..., Any], *args: Any) -> Any:
    """Returns jacobian(*args), whose first level is a vmap over the directions of a derivative."""
    if torch.compiler.is_dynamo_compiling():
        return jacobian(*args)
    _jacobians.levels.append((C.maybe_current_level() or 0) + 1)
    try:
        return jacobian(*args)
    finally:
        _jacobians.levels.pop()


def over_samples() -> list[Level]:
    """Returns the vmaps that stand for a loop over calls. jacfwd's stands for a single call."""
    levels, of_jacobians = stack(), _jacobians.levels
    if is_being_compiled():
        # A graph keeps no trace of jacfwd but a vmap directly around a jvp.
        of_jacobians = [level.number - 1 for level in levels if level.kind == JVP]
    return [level for level in levels if level.kind == VMAP and level.number not in of_jacobians]


def innermost() -> Level | None:
    interpreter = C.peek_interpreter_stack()
    return interpreter and _describe(interpreter)


@contextlib.contextmanager
def outside(count: int | None = None) -> Iterator[list[Any]]:
    """Leaves so many of the innermost levels, or all, for a while. Yields them, outermost first."""
    count = (C.maybe_current_level() or 0) if count is None else count
    left = [C.pop_dynamic_layer_stack() for _ in range(count)][::-1]
    # A transform that starts meanwhile gets the same numbers, and must not run these levels' exits.
    exits, depth = _exits.by_level, C.maybe_current_level() or 0
    paused = {level: exits.pop(level) for level in [*exits] if level > depth}
    try:
        yield left
    finally:
        for level, callbacks in paused.items():
            exits[level] = callbacks + exits.get(level, [])
        for layer in left:
            C.push_dynamic_layer_stack(layer)


def is_being_compiled() -> bool:
    """Whether torch.compile or torch.export is tracing on this thread, with fake tensors.

    torch.compiler.is_compiling() alone is also true while another thread compiles.
    """
    if torch.compiler.is_dynamo_compiling() or torch._guards.CompileContext.try_get() is not None:
        return True
    return torch.compiler.is_compiling() and (
        torch._guards.TracingContext.try_get() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what each of its wrappers holds."""
    yield tensor
    while C.is_batchedtensor(tensor) or C.is_gradtrackingtensor(tensor):
        yield (tensor := C.get_unwrapped(tensor))


def plain(tensor: Tensor) -> Tensor:
    return [*layers(tensor)][-1]


def mapping_levels(tensor: Tensor) -> set[int]:
    return {C.maybe_get_level(t) for t in layers(tensor) if C.is_batchedtensor(t)}


def is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def is_recorded(tensor: Tensor) -> bool:
    """Whether it requires a gradient at any level."""
    return any(t.requires_grad for t in layers(tensor))


def has_tangent(tensor: Tensor) -> bool:
    """Whether it has one at any jvp."""
    levels = stack()
    for wrapper in layers(tensor):
        if (
            0 < (level := C.maybe_get_level(wrapper)) <= len(levels)
            and levels[level - 1].kind == JVP
        ):
            with outside(len(levels) - level):
                if torch.autograd.forward_ad.unpack_dual(wrapper).tangent is not None:
                    return True
    return False


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


@contextlib.contextmanager
def without_derivatives() -> Iterator[None]:
    with torch.no_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(False):
        yield


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Turns off all modes but Observers. Tensor subclasses and new modes go on working."""
    modes = torch.overrides._get_current_function_mode_stack()

    def replace(old: list[Any], new: list[Any]) -> None:
        for _ in old:
            torch._C._pop_torch_function_stack()
        for mode in new:
            torch._C._push_on_torch_function_stack(mode)

    replace(modes, observers := [mode for mode in modes if isinstance(mode, Observer)])
    try:
        yield
    finally:
        replace(observers, modes)


def refusal(message: str) -> RuntimeError:
    """Returns an error that no slower way to compute the same thing may catch and hide."""
    error = RuntimeError(message)
    vars(error)["is_refusal"] = True
    return error


def is_refusal(error: Exception) -> bool:
    return bool(getattr(error, "is_refusal", False))


def report_loop(what: str, cause: BaseException | None = None) -> None:
    """As vmap's fallback does: it warns, or raises if it has been turned off."""
    if not C._is_vmap_fallback_enabled():
        raise RuntimeError(f"{what}, but the vmap fallback is off") from cause
    warnings.warn(f"There is a performance drop because {what}.", stacklevel=3)


def random_states(tensors: Iterable[Tensor]) -> dict[torch.device, Tensor]:
    """Of the default generators on the CPU, and on the tensors' devices."""
    devices = {t.device for t in tensors if t.device.type not in ("cpu", "meta")}
    states = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}
    return states | {torch.device("cpu"): torch.get_rng_state()}


def set_random_states(states: dict[torch.device, Tensor]) -> None:
    with outside():
        for device, state in states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def has_drawn(since: dict[torch.device, Tensor], tensors: Iterable[Tensor]) -> bool:
    now = random_states(tensors)
    with outside():
        return not all(torch.equal(state, now[device]) for device, state in since.items())


class _Exits(threading.local):
    def __init__(self) -> None:
        self.by_level: dict[int, list[Callable[[], object]]] = {}


_exits = _Exits()


def at_exit(level: int, callback: Callable[[], object]) -> None:
    """Calls it once that level has ended, in any way. The last to be added is called first."""
    _exits.by_level.setdefault(level, []).append(callback)


def _run_exits() -> None:
    while _exits.by_level and max(_exits.by_level) > (C.maybe_current_level() or 0):
        for callback in reversed(_exits.by_level.pop(max(_exits.by_level))):
            callback()


def with_exits(transform: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(transform)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return transform(*args, **kwargs)
        finally:
            if not torch.compiler.is_dynamo_compiling():
                _run_exits()

    return run


def can_rebind(tensor: Tensor) -> bool:
    """Whether only Python refers to it, so that it can be made to stand for another tensor."""
    is_ours = type(tensor) is Tensor or C.is_functorch_wrapped_tensor(tensor)
    return bool(is_ours and tensor._use_count() == 1)  # type: ignore[attr-defined]


def rebind(tensor: Tensor, other: Tensor) -> None:
    """Swaps what the two Python objects stand for, for a method that must change one in place."""
    torch._C._swap_tensor_impl(tensor, other)


def rebind_until_exit(
    tensor: Tensor, other: Tensor, level: int, settle: Callable[[Tensor, Tensor], object]
) -> None:
    """If it outlives the level, it becomes the old tensor again, after settle(old, new)."""
    rebind(tensor, other)
    alive = weakref.ref(tensor)

    def restore() -> None:
        if (survivor := alive()) is not None and can_rebind(survivor):
            rebind(survivor, other)
            settle(survivor, other)

    at_exit(level, restore)
