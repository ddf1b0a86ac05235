"""Modules that update their buffers under a transform.

grad and jvp refuse a write into a tensor that they have only captured. So a buffer is read through
their wrappers, as if it were an argument. Those share its memory, and a write goes through.
"""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from ..core import levels
from ..core.levels import GRAD, JVP, C
from ..runs import vmap_runs


class _State(threading.local):
    def __init__(self) -> None:
        #: By level and by the id of a tensor: it, and its wrapper.
        self.wrappers: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        #: By level and by its id, each module that has had a buffer read.
        self.modules: dict[tuple[int, int], Any] = {}
        #: By a module's id, the version of its counter of batches when that was first read.
        self.counters: dict[int, int] = {}


_state = _State()


def _wrapper(tensor: Tensor, level: int) -> Tensor:
    key = level, id(tensor)
    if key not in _state.wrappers or C.maybe_get_level(_state.wrappers[key][1]) != level:
        _state.wrappers[key] = tensor, C._wrap_for_grad(tensor, level)
        levels.at_exit(level, lambda: _state.wrappers.pop(key, None))
    return _state.wrappers[key][1]


def _watch(module: Any, level: int) -> None:
    """When the level ends, takes its wrappers off whatever the module has been assigned."""
    before = vars(module) | module._buffers
    _state.modules[level, id(module)] = module

    def clean() -> None:
        del _state.modules[level, id(module)]
        _state.counters.pop(id(module), None)
        for table in (module._buffers, vars(module)):
            for name, value in table.items():
                while isinstance(value, Tensor) and C.is_dead_tensor_wrapper(value):
                    table[name] = value = C.get_unwrapped(value)
                if isinstance(value, Tensor) and C.maybe_get_level(value) >= level:
                    table[name] = before.get(name)
                    if table is module._buffers:
                        warnings.warn(
                            f"vmap: {type(module).__name__} gave its buffer {name} a value for "
                            "each sample, and keeps the old one. Pass functional_call mapped "
                            "buffers to have the new ones.",
                            stacklevel=2,
                        )

    levels.at_exit(level, clean)


def read_buffer(module: Any, value: Any) -> Any:
    """For Module.__getattr__."""
    if type(value) is not Tensor or levels.is_being_compiled():
        return value
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        return value
    if value is module._buffers.get("num_batches_tracked"):
        _state.counters.setdefault(id(module), _version(value))
    value = C.unwrap_if_dead(value)
    for interpreter in C.get_interpreter_stack():
        level = interpreter.level()
        if (level, id(module)) not in _state.modules:
            _watch(module, level)
        if interpreter.key() in (GRAD, JVP) and C.maybe_get_level(value) < level:
            value = _wrapper(value, level)
    return value


def owner_of_statistic(statistic: Tensor) -> Any:
    """Returns the module whose running mean it is, or None."""
    memory = levels.plain(statistic)
    for module in _state.modules.values():
        mean = module._buffers.get("running_mean")
        if isinstance(mean, Tensor) and levels.plain(mean) is memory:
            return module
    return None


def _version(tensor: Tensor) -> int:
    inner = levels.plain(tensor)
    return -1 if inner.is_inference() else inner._version


def has_counted(module: Any) -> bool:
    """Whether the module has changed its num_batches_tracked since this was last asked."""
    before = _state.counters.pop(id(module), None)
    # An inference tensor has no version, so reading the counter must do.
    return before is not None and (
        before < 0 or before != _version(module._buffers["num_batches_tracked"])
    )


def before_write(plain: Tensor) -> None:
    """Lets the running vmaps undo a write that is made outside them."""
    runs = vmap_runs.running()
    with levels.outside(), levels.without_derivatives():
        for run in runs:
            run.before_write(plain)


def normalize(stock: Any, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """F.normalize. Spectral norm writes its buffers through `out`, which has no rule or tangent."""
    if out is None or out.shape != (args or [kwargs["input"]])[0].shape:
        return stock(*args, **kwargs, **({} if out is None else {"out": out}))
    result = stock(*args, **kwargs)
    if C.maybe_get_level(out) < 0 and not levels.mapping_levels(result):
        before_write(out)
        with levels.outside():
            return out.copy_(levels.plain(result))
    return out.copy_(result)
