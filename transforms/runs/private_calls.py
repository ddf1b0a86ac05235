"""Refuses a write of sample data into state that outlives a call of clipped_grad.

The clipped gradient is all that may leave such a call. Running statistics, an observer's range or a
renormalised embedding would carry the samples into a checkpoint, with no bound and no noise. And
later samples would read them, so that one sample could move the result by more than the bound.

A mapped tensor is known to hold sample data. But once Python has read a sample's value, if only in
an `if`, anything that it stores may hold some too. So then whatever a module changes in itself is
taken back, and any other write raises.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..core import errors, internals, levels, memory, wrappers
from . import module_state, writes
from .run import run_at

Module = torch.nn.Module
#: Gets a module and the weights of a functional_call, and yields those to use in their place.
Preparation = Callable[[Module, dict[str, Any]], contextlib.AbstractContextManager[dict[str, Any]]]

_FOR_STATISTICS = (
    "Use GroupNorm or LayerNorm in its place, put it in eval mode, or build it with "
    "track_running_stats=False."
)
_FOR_OTHER_STATE = "Turn that update off, make it outside the loss, or return the values as aux."

#: The packages whose forward hooks gather weights or exchange activations.
_COLLECTIVE_HOOKS = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.distributed._composable.replicate",
)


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
        #: Of each module that has been called or given to functional_call, and of its parts.
        self.snapshots: dict[Module, module_state.Snapshot] = {}
        #: The modules in whose own methods Python has read a sample's value.
        self.readers: set[Module] = set()

    def is_running(self) -> bool:
        """An eager call is unset when it ends. One that Dynamo traces may be left over."""
        return True

    def layer(self) -> Layer | None:
        """Returns the innermost module whose method is running."""
        modules = [*_running_modules()]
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
        """Whether any number in Python, or the path that it has taken, may come from a sample.

        A branch of torch.cond that only some samples take reads nothing, but has riders.
        """
        run = run_at(self.level)
        return bool(run and (run.reads or run.has_riders()))

    def has_mapped(self, values: list[Any]) -> bool:
        return any(
            isinstance(x, Tensor) and self.level in wrappers.mapping_levels(x) for x in values
        )

    def watch(self, model: Module) -> None:
        for module in () if model in self.snapshots else model.modules():
            if module not in self.snapshots:
                self.snapshots[module] = module_state.Snapshot(module)

    def take_back_assignments(self) -> None:
        """Restores each module that may hold sample data now, and raises if that was its state.

        A layer that only keeps a cache or its last activations works without, and gets a warning.
        """
        has_read, doubtful = self.has_read_samples(), []
        for snapshot in self.snapshots.values():
            changes = [c for c in snapshot.changes() if has_read or self.has_mapped(c.new)]
            if changes:
                snapshot.restore()
                doubtful += changes
        read = set(internals.call_run_operator("shared_reads", self.level)) if doubtful else set()
        with levels.outside():
            visible = [change for change in doubtful if change.is_visible()]
        for change in visible:
            was_read = any(
                isinstance(x, Tensor) and memory.memory_of(x) in read for x in change.old
            )
            is_state = self.has_mapped(change.new) and (change.is_registered or was_read)
            if is_state or change.module in self.readers:
                self.refuse(f"sample data into its `{change.name}`", self._layer_of(change.module))
        for change in visible:
            _warn_of_old_value(change.module, change.name)

    def will_take_back(self, target: Tensor) -> bool:
        """Arranges to undo a write into a buffer of the running layer, if that has read no sample.

        Under an outer transform, a later backward pass might still need the new values.
        """
        layer = next(_running_modules(), None)
        if layer is None or layer in self.readers or self.level != 1:
            return False
        for name, buffer in internals.buffers_of(layer).items():
            if buffer is not None and memory.memory_of(buffer) == memory.memory_of(target):
                with levels.outside():
                    old = (inner := wrappers.plain(buffer)).clone()
                levels.at_exit(1, functools.partial(_put_back, layer, name, inner, old))
                return True
        return False

    def _layer_of(self, module: Module) -> Layer:
        models = (m for m in self.snapshots if any(part is module for part in m.modules()))
        return Layer.inside(next(models, module), module)


def _warn_of_old_value(module: Module, name: str) -> None:
    warnings.warn(
        f"clipped_grad: {type(module).__name__} keeps its old `{name}`, since the new value may "
        "hold sample data.",
        stacklevel=1,
    )


def _put_back(module: Module, name: str, buffer: Tensor, old: Tensor) -> None:
    if not buffer.equal(old):
        buffer.data = old if buffer.shape != old.shape else buffer.data.copy_(old)
        _warn_of_old_value(module, name)


def _running_modules() -> Iterator[Module]:
    """Yields the modules whose methods are on the call stack, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(
            found := frame.f_locals.get("self"), Module
        ):
            yield found


class _Current:
    call: PrivateCall | None = None


def current() -> PrivateCall | None:
    """Returns the call of clipped_grad in which this thread is."""
    call = levels.state(0).part(_Current).call
    return call if call and call.is_running() else None


def set_current(call: PrivateCall | None) -> None:
    levels.state(0).part(_Current).call = call


def outlives(tensor: Tensor) -> bool:
    """Whether a call of clipped_grad is running, and its samples share this tensor from outside."""
    call = current()
    if not call or call.level in wrappers.mapping_levels(tensor):
        return False
    return bool(internals.call_run_operator("is_older", call.level, tensor))


def note_read() -> None:
    if call := current():
        call.readers.update(itertools.islice(_running_modules(), 1))


def before_write(level: int, target: Tensor, has_mapped_operand: bool) -> None:
    """For a tensor from outside the vmap at that level. A mapped one is the sample's own."""
    call = current()
    if not call or call.level != level or level in wrappers.mapping_levels(target):
        return
    # Spectral norm's iteration depends on the weight alone, whatever Python has read before.
    run = run_at(level)
    is_iterate = run and memory.memory_of(target) in run.call().part(writes.Writes).iterated
    is_doubtful = call.has_read_samples() and not is_iterate
    if has_mapped_operand or (is_doubtful and not call.will_take_back(target)):
        shape = tuple(target.shape)
        call.refuse(f"sample data into a tensor of shape {shape} that outlives the call")


def refuse_captured_write() -> None:
    """For a write that grad is about to refuse anyway, without naming the layer."""
    if call := current():
        call.refuse("into a tensor that outlives the call")


def refuse_statistics(statistic: Tensor, counter: Tensor | None) -> None:
    """For a norm that is about to update a running statistic, and has added one to its counter."""
    if (call := current()) and outlives(statistic):
        if counter is not None:
            with levels.outside():
                wrappers.plain(counter).sub_(1)
        call.refuse("sample data into its running statistics")


def check_given_buffers(module: Module, given: dict[str, Any], weights: dict[str, Any]) -> None:
    """Takes back what the module has assigned, which functional_call has left in `weights`."""
    if not (call := current()):
        return
    for name, old in given.items():
        new, (path, _, own) = weights[name], name.rpartition(".")
        if module_state.is_same(old, new) or call.has_mapped([old]):
            continue
        if call.has_mapped([new]) or call.has_read_samples():
            weights[name], layer = old, module.get_submodule(path)
            if call.has_mapped([new]) or layer in call.readers:
                call.refuse(f"sample data into its `{own}`", Layer(path, type(layer)))


def _before_forward(module: Module, args: object) -> None:
    if not (call := current()):
        return
    call.watch(module)
    hooks = (hook for table in internals.forward_hooks_of(module) for hook in table.values())
    if any(str(getattr(hook, "__module__", "")).startswith(_COLLECTIVE_HOOKS) for hook in hooks):
        raise errors.refusal(
            f"clipped_grad: {type(module).__name__} has hooks of torch.distributed, whose "
            "collectives the ranks would not call equally often. Only DistributedDataParallel and "
            "fully_shard are taken, through functional_call; give a frozen model {} as its weights."
        )


@contextlib.contextmanager
def guarding(call: PrivateCall) -> Iterator[None]:
    """For the time in which the loss and its backward pass run."""
    outer = current()
    handle = torch.nn.modules.module.register_module_forward_pre_hook(_before_forward)
    set_current(call)
    try:
        yield
    finally:
        set_current(outer)
        handle.remove()
        call.take_back_assignments()
