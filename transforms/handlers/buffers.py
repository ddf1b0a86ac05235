"""Lets a module update its buffers in place under grad and jvp.

Those refuse a write into a tensor that the function has only captured. So a module hands out each
buffer in their wrappers, as if it were an argument. A wrapper shares the buffer's memory.
"""

import warnings

import torch
from torch import Tensor

from ..core import internals, levels, tracing, wrappers
from ..core.levels import GRAD, JVP
from . import batch_counters

Module = torch.nn.Module


class _Wrappers(dict[int, tuple[Tensor, Tensor]]):
    """By a buffer's id: that buffer, and its wrapper for one level."""


class _Modules(dict[int, Module]):
    """By id, the modules that have had a buffer read during one level."""


def _wrapper(tensor: Tensor, level: int) -> Tensor:
    known, key = levels.state(level).part(_Wrappers), id(tensor)
    if key not in known or internals.maybe_get_level(known[key][1]) != level:
        known[key] = tensor, internals.wrap_for_grad(tensor, level)
    return known[key][1]


def _unwrap_at_exit(module: Module, level: int) -> None:
    """When the level ends, takes its wrappers off whatever the module has been assigned."""
    buffers = internals.buffers_of(module)
    before = vars(module) | buffers

    def unwrap() -> None:
        for table in (buffers, vars(module)):
            for name, value in table.items():
                if not isinstance(value, Tensor):
                    continue
                table[name] = wrappers.without_dead(value)
                if internals.maybe_get_level(table[name]) >= level:
                    table[name] = before.get(name)
                    if table is buffers:
                        warnings.warn(
                            f"vmap: {type(module).__name__} gave its buffer {name} a value for "
                            "each sample, and keeps the old one. Pass functional_call mapped "
                            "buffers to have the new ones.",
                            stacklevel=2,
                        )

    levels.at_exit(level, unwrap)


def read_buffer(module: Module, value: Tensor | None) -> Tensor | None:
    """Returns what Module.__getattr__ hands out for a buffer under a transform."""
    if type(value) is not Tensor or tracing.is_being_compiled():
        return value
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        return value
    batch_counters.note_read(module, value)
    value = wrappers.without_dead(value)
    for interpreter in internals.get_interpreter_stack():
        level = interpreter.level()
        if id(module) not in (known := levels.state(level).part(_Modules)):
            known[id(module)] = module
            _unwrap_at_exit(module, level)
        if interpreter.key() in (GRAD, JVP) and internals.maybe_get_level(value) < level:
            value = _wrapper(value, level)
    return value
