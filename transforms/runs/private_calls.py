"""Refuses a write of sample data into state that outlives a call of clipped_grad.

The clipped gradient is all that may leave such a call. Running statistics, an observer's range or a
renormalised embedding would carry the samples into a checkpoint, with no bound and no noise.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..core import errors, internals, levels, memory, wrappers
from .run import run_at

Module = torch.nn.Module
#: Gets a module and the weights of a functional_call, and yields those to use in their place.
Preparation = Callable[[Module, dict[str, Any]], contextlib.AbstractContextManager[dict[str, Any]]]

_FOR_STATISTICS = (
    "Use GroupNorm or LayerNorm in its place, put it in eval mode, or build it with "
    "track_running_stats=False."
)
_FOR_OTHER_STATE = "Turn that update off, as eval mode often does, or return the values as aux."


class PrivateCall:
    """One call of the loss inside clipped_grad's vmap, which has that level."""

    def __init__(self, level: int, prepare: Preparation | None = None) -> None:
        self.level, self.prepare = level, prepare
        #: Each module that functional_call has been given, or that is in one, and its attributes.
        self.attributes: dict[Module, dict[str, object]] = {}

    def is_running(self) -> bool:
        return True

    def layer(self) -> str:
        """Names the innermost module whose method is running, or else the loss."""
        frame, modules = sys._getframe(), []
        while frame := frame.f_back:  # type: ignore[assignment]
            if isinstance(found := frame.f_locals.get("self"), Module):
                modules.append(found)
        return self._name_of(modules[0], modules[-1]) if modules else "the loss"

    def _name_of(self, layer: Module, model: Module) -> str:
        path = next((name for name, part in model.named_modules() if part is layer), "")
        kind = type(layer).__name__
        return f"the layer `{path}` ({kind})" if path else f"the module {kind}"

    def refuse(self, what: str, cure: str = _FOR_OTHER_STATE, layer: str = "") -> NoReturn:
        raise errors.refusal(
            f"clipped_grad: {layer or self.layer()} writes sample data into {what}, and so would "
            f"leak that data past the clipping. {cure}"
        )

    def has_read_samples(self) -> bool:
        """Whether any number in Python, or the path that it has taken, may come from a sample."""
        run = run_at(self.level)
        return bool(run and (run.reads or run.has_riders()))

    def is_from_samples(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            return False
        return self.level in wrappers.mapping_levels(value) or self.has_read_samples()

    def watch(self, model: Module) -> None:
        if model not in self.attributes:
            self.attributes |= {m: vars(m).copy() for m in model.modules()} | self.attributes

    def clear_attributes(self) -> None:
        """Takes sample data out of the modules' plain attributes, and raises if it was state.

        A layer that only leaves its last activations there, as many do, needs them no longer.
        """
        leaks = []
        for module, before in self.attributes.items():
            for name, value in vars(module).copy().items():
                if value is (old := before.get(name)):
                    continue
                if isinstance(value, Tensor) and self.level in wrappers.mapping_levels(value):
                    is_state = isinstance(old, Tensor) and self._has_read(old)
                elif not (is_state := isinstance(value, float) and self.has_read_samples()):
                    continue
                vars(module)[name] = old
                if name not in before:
                    del vars(module)[name]
                leaks += [(module, name)] if is_state else []
        for module, name in leaks:
            models = (m for m in self.attributes if any(p is module for p in m.modules()))
            self.refuse(f"its attribute `{name}`", layer=self._name_of(module, next(models)))

    def _has_read(self, tensor: Tensor) -> bool:
        return memory.memory_of(tensor) in internals.call_run_operator("shared_reads", self.level)


class _Current:
    call: PrivateCall | None = None


def current() -> PrivateCall | None:
    """Returns the call of clipped_grad in which this thread is."""
    call = levels.state(0).part(_Current).call
    return call if call and call.is_running() else None


def set_current(call: PrivateCall | None) -> None:
    levels.state(0).part(_Current).call = call


def before_write(level: int, target: Tensor, has_mapped_operand: bool) -> None:
    """For a tensor from outside the vmap at that level. A mapped one is the sample's own."""
    call = current()
    if not call or call.level != level or level in wrappers.mapping_levels(target):
        return
    if has_mapped_operand or call.has_read_samples():
        call.refuse(f"a tensor of shape {tuple(target.shape)} that outlives the call")


def refuse_statistics(statistic: Tensor) -> None:
    """For a norm that is about to update a running statistic."""
    call = current()
    if not call or call.level in wrappers.mapping_levels(statistic):
        return
    if internals.call_run_operator("is_older", call.level, statistic):
        call.refuse("its running statistics", _FOR_STATISTICS)


def _check_buffer(module: Module, name: str, value: Tensor | None) -> None:
    if (call := current()) and call.is_from_samples(value):
        call.refuse(f"its buffer `{name}`")


@contextlib.contextmanager
def guarding(call: PrivateCall) -> Iterator[None]:
    """For the time in which the loss and its backward pass run."""
    outer = current()
    handle = torch.nn.modules.module.register_module_buffer_registration_hook(_check_buffer)
    set_current(call)
    try:
        yield
    finally:
        set_current(outer)
        handle.remove()
        call.clear_attributes()
