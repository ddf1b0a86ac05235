"""Modules that update their buffers under a transform.

grad and jvp refuse a write into a tensor that they have only captured. So a buffer is read through
their wrappers, as if it were an argument. Those share its memory, and a write goes through.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels, modes, tracing, wrappers
from ..core.levels import GRAD, JVP
from ..core.memory import version_of
from ..runs import vmap_runs


class _Reads:
    """The buffers that have been read during one level."""

    def __init__(self) -> None:
        #: By the id of a buffer: that buffer, and its wrapper for this level.
        self.wrapped: dict[int, tuple[Tensor, Tensor]] = {}
        #: By its id, each module that has had a buffer read.
        self.modules: dict[int, torch.nn.Module] = {}
        #: By a module's id, the version of its counter of batches when that was first read.
        self.counters: dict[int, int] = {}


def _reads(level: int) -> _Reads:
    return levels.state(level).part(_Reads)


def _wrapper(tensor: Tensor, level: int) -> Tensor:
    known, key = _reads(level).wrapped, id(tensor)
    if key not in known or internals.maybe_get_level(known[key][1]) != level:
        known[key] = tensor, internals.wrap_for_grad(tensor, level)
    return known[key][1]


def _watch(module: Any, level: int) -> None:
    """When the level ends, takes its wrappers off whatever the module has been assigned."""
    before = vars(module) | internals.buffers_of(module)
    _reads(level).modules[id(module)] = module

    def clean() -> None:
        for table in (internals.buffers_of(module), vars(module)):
            for name, value in table.items():
                while isinstance(value, Tensor) and internals.is_dead_tensor_wrapper(value):
                    table[name] = value = internals.get_unwrapped(value)
                if isinstance(value, Tensor) and internals.maybe_get_level(value) >= level:
                    table[name] = before.get(name)
                    if table is internals.buffers_of(module):
                        warnings.warn(
                            f"vmap: {type(module).__name__} gave its buffer {name} a value for "
                            "each sample, and keeps the old one. Pass functional_call mapped "
                            "buffers to have the new ones.",
                            stacklevel=2,
                        )

    levels.at_exit(level, clean)


def read_buffer(module: Any, value: Any) -> Any:
    """For Module.__getattr__."""
    if type(value) is not Tensor or tracing.is_being_compiled():
        return value
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        return value
    if value is internals.buffers_of(module).get("num_batches_tracked"):
        _reads(levels.depth()).counters.setdefault(id(module), version_of(value))
    value = internals.unwrap_if_dead(value)
    for interpreter in internals.get_interpreter_stack():
        level = interpreter.level()
        if id(module) not in _reads(level).modules:
            _watch(module, level)
        if interpreter.key() in (GRAD, JVP) and internals.maybe_get_level(value) < level:
            value = _wrapper(value, level)
    return value


def owner_of_statistic(statistic: Tensor) -> Any:
    """Returns the module whose running mean it is, or None."""
    memory = wrappers.plain(statistic)
    for module in _reads(1).modules.values():
        mean = internals.buffers_of(module).get("running_mean")
        if isinstance(mean, Tensor) and wrappers.plain(mean) is memory:
            return module
    return None


def has_counted(module: Any) -> bool:
    """Whether the module has changed its num_batches_tracked since this was last asked."""
    before = _reads(levels.depth()).counters.pop(id(module), None)
    # An inference tensor has no version, so reading the counter must do.
    return before is not None and (
        before < 0 or before != version_of(internals.buffers_of(module)["num_batches_tracked"])
    )


def before_write(plain: Tensor) -> None:
    """Lets the running vmaps undo a write that is made outside them."""
    runs = vmap_runs.running()
    with levels.outside(), modes.without_derivatives():
        for run in runs:
            run.before_write(plain)


def normalize(stock: Any, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """F.normalize. Spectral norm writes its buffers through `out`, which has no rule or tangent."""
    if out is None or out.shape != (args or [kwargs["input"]])[0].shape:
        return stock(*args, **kwargs, **({} if out is None else {"out": out}))
    result = stock(*args, **kwargs)
    if internals.maybe_get_level(out) < 0 and not wrappers.mapping_levels(result):
        before_write(out)
        with levels.outside():
            return out.copy_(wrappers.plain(result))
    return out.copy_(result)
