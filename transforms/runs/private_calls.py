"""Refuses a write of sample data into state that outlives a call of clipped_grad.

The clipped gradient is all that may leave such a call. Running statistics, an observer's range or a
renormalised embedding would carry the samples into a checkpoint, with no bound and no noise.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..core import errors, internals, levels, memory, wrappers
from . import writes
from .run import run_at

Module = torch.nn.Module
#: Gets a module and the weights of a functional_call, and yields those to use in their place.
Preparation = Callable[[Module, dict[str, Any]], contextlib.AbstractContextManager[dict[str, Any]]]

_FOR_STATISTICS = (
    "Use GroupNorm or LayerNorm in its place, put it in eval mode, or build it with "
    "track_running_stats=False."
)
_FOR_OTHER_STATE = "Turn that update off, as eval mode often does, or return the values as aux."


class Layer(NamedTuple):
    path: str
    kind: type

    @staticmethod
    def inside(model: Module, layer: Module) -> Layer:
        paths = (path for path, part in model.named_modules() if part is layer)
        return Layer(next(paths, ""), type(layer))

    def constants(self) -> list[str]:
        """Returns the names of the options of a layer of torch.nn."""
        return list(getattr(self.kind, "__constants__", []))


class PrivateCall:
    """One call of the loss inside clipped_grad's vmap, which has that level."""

    def __init__(self, level: int, prepare: Preparation | None = None) -> None:
        self.level, self.prepare = level, prepare
        #: Each module that functional_call has been given, or that is in one, and its attributes.
        self.attributes: dict[Module, dict[str, object]] = {}

    def is_running(self) -> bool:
        return True

    def layer(self) -> Layer | None:
        """Returns the innermost module whose method is running."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        modules = [x for frame in frames if isinstance(x := frame.f_locals.get("self"), Module)]
        return Layer.inside(modules[-1], modules[0]) if modules else None

    def refuse(self, what: str, layer: Layer | None = None) -> NoReturn:
        layer, who, cure = layer or self.layer(), "the loss", _FOR_OTHER_STATE
        if layer:
            name = layer.kind.__name__
            who = f"the layer `{layer.path}` ({name})" if layer.path else f"the module {name}"
        if "statistics" in what or (layer and "track_running_stats" in layer.constants()):
            what, cure = "sample data into its running statistics", _FOR_STATISTICS
        raise errors.refusal(
            f"clipped_grad: {who} writes {what}. Samples would leak that way, past the clipping "
            f"and the noise. {cure}"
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
            what = f"sample data into its attribute `{name}`"
            self.refuse(what, Layer.inside(next(models), module))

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
    # Spectral norm's iteration depends on the weight alone, whatever Python has read before.
    run = run_at(level)
    is_iterate = run and memory.memory_of(target) in run.call().part(writes.Writes).iterated
    if has_mapped_operand or (call.has_read_samples() and not is_iterate):
        shape = tuple(target.shape)
        call.refuse(f"sample data into a tensor of shape {shape} that outlives the call")


def refuse_captured_write() -> None:
    """For a write that grad is about to refuse anyway, without naming the layer."""
    if call := current():
        call.refuse("into a tensor that outlives the call")


def refuse_statistics(statistic: Tensor, counter: Tensor | None) -> None:
    """For a norm that is about to update a running statistic, and has added one to its counter."""
    call = current()
    if not call or call.level in wrappers.mapping_levels(statistic):
        return
    if internals.call_run_operator("is_older", call.level, statistic):
        if counter is not None:
            with levels.outside():
                wrappers.plain(counter).sub_(1)
        call.refuse("sample data into its running statistics")


def _check_buffer(module: Module, name: str, value: Tensor | None) -> None:
    # Assigning the result of an in-place operator changes nothing.
    old = internals.buffers_of(module).get(name)
    if old is not None and value is not None and wrappers.plain(old) is wrappers.plain(value):
        return
    if (call := current()) and call.is_from_samples(value):
        call.refuse(f"sample data into its buffer `{name}`")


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
