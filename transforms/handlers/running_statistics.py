"""Batch norm and instance norm under vmap, with running statistics that the samples share.

The kernel computes each sample's own statistics. They are then folded into the shared ones in the
order in which a loop would have made its calls: all of one sample's before the next sample's.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, modes, tracing, wrappers
from ..core.levels import VMAP, Level
from ..core.memory import memory_of
from ..runs import vmap_runs
from . import batch_counters, buffers

#: Numbers the calls of norms and of vmaps, in the order in which they happen.
_clock = itertools.count()


class _Update(NamedTuple):
    """One call of a norm, on all samples."""

    #: For each sample, a key that sorts as the loop's calls do.
    keys: list[tuple[int, ...]]
    values: Tensor
    momentum: float


class _History:
    """A running statistic's updates, during one call of the outermost vmap that shares it."""

    def __init__(self, running: Tensor) -> None:
        self.running, self.updates = running, list[_Update]()

    def start(self, counter: Tensor | None, is_cumulative: bool) -> None:
        self.counter, self.is_cumulative, self.counted = counter, is_cumulative, 0
        self.before, self.version = self.running.clone(), _version(self.running)

    def forget(self, update: _Update) -> None:
        """Drops the update of a run that vmap has given up. vmap itself undoes the writes."""
        self.updates = [other for other in self.updates if other is not update]

    def apply(self) -> None:
        """Sets the statistic from its first value and all updates, unless it was overwritten."""
        keys = [key for update in self.updates for key in update.keys]
        if not keys or len(keys) == self.counted or self.version != _version(self.running):
            return
        buffers.before_write(self.running)
        with levels.outside(), modes.without_derivatives(), internals.DisableTorchFunction():
            order = torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), device="cpu")
            values = torch.cat([update.values for update in self.updates])
            rates = [update.momentum for update in self.updates for _ in update.keys]
            weights = torch.tensor(rates, dtype=torch.float64, device="cpu")[order]
            if self.is_cumulative:
                # The first momentum is one over the number of batches so far, its own included.
                weights.fill_(1 / (1 / rates[0] - 1 + len(keys)))
            else:
                weights[:-1] *= (1 - weights[1:]).flip(0).cumprod(0).flip(0)
            wide = torch.promote_types(values.dtype, torch.float32)
            weights = weights[order.argsort()].to(values.device, wide)
            added = (weights.view(-1, *[1] * self.running.dim()) * values).sum(0)
            # Like the kernel, this leaves the version alone: a backward may have saved the buffer.
            self.running.data.copy_(self.before * (1 - weights.sum()) + added)
            if self.counter is not None:
                self.counter.add_(len(keys) - self.counted)
        self.counted = len(keys)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else internals.version(tensor)


class _Sharing:
    """The vmaps whose samples share a running statistic, the outermost first."""

    def __init__(self, vmaps: list[Level]) -> None:
        self.vmaps, self.runs = vmaps, [vmap_runs.run_at(level.number) for level in vmaps]
        #: The groups of a vmap that has split belong to one call.
        self.calls: list[Any] = [run and (run.call or run) for run in self.runs]
        self.is_split = any(run and run.call for run in self.runs)

    def history(self, running: Tensor) -> _History:
        """Returns the one that lasts for the outermost vmap with several samples."""
        several = [
            (level, run, call)
            for level, run, call in zip(self.vmaps, self.runs, self.calls, strict=True)
            if level.size != 1 or (run and run.call)
        ]
        if not several:
            return _History(running)
        level, run, call = several[0]
        with internals.DisableTorchFunction():
            was_updated = torch.ops._vmap.update_statistic(level.number, running)
        if not run:
            if was_updated:
                _refuse("updated again in a compiled graph")
            return _History(running)
        histories = vars(call).setdefault("statistics", {}).setdefault(memory_of(running), {})
        start = int(running.storage_offset())
        elements = range(start, start + running.numel() * running.stride(-1), running.stride(-1))
        if elements not in histories:
            if not all(map(set(elements).isdisjoint, histories)):
                _refuse("updated again in part")
            histories[elements] = history = _History(running)
            if run.call:
                run.call.effects[id(history)] = history.apply
            else:
                levels.at_exit(run.level, lambda: None if run.reason else history.apply())
        return histories[elements]  # type: ignore[no-any-return]

    def keys(self) -> list[tuple[int, ...]]:
        """Each key has, for each vmap, when it was called and a sample's number; then the time."""
        parts: list[Any] = []
        for level, run, call in zip(self.vmaps, self.runs, self.calls, strict=True):
            began = vars(call).setdefault("began", next(_clock)) if call else 0
            parts += [began], run.rows if run and run.rows else range(level.size)
        return list(itertools.product(*parts, [next(_clock)]))


def _refuse(what: str) -> None:
    raise RuntimeError(
        f"vmap: running statistics that the samples share are both updated and {what}, so each "
        "sample would depend on those before it. Map the buffers too, or pass chunk_size=1."
    )


def _update(
    sharing: _Sharing,
    running: Tensor,
    fresh: Tensor,
    momentum: float,
    counter: Tensor | None,
    is_cumulative: bool,
) -> None:
    """Adds each sample's own statistic, `fresh`, to the history of the shared one."""
    inner, layout = batch_dims.peel(running, through_grad=True)
    values, own = batch_dims.peel(fresh, through_grad=True)
    sizes = {level.number: level.size for level in levels.stack()}
    history, keys = sharing.history(inner), sharing.keys()
    with levels.outside(), modes.without_derivatives(), internals.DisableTorchFunction():
        if not history.updates:
            history.start(counter, is_cumulative)
        elif history.version != _version(inner):
            _refuse("written to in between")
        if counter is not None:
            # The module has counted the whole batch as one.
            counter.sub_(1)
        names = [-level.number for level in sharing.vmaps]
        values = batch_dims.arrange(values, own, names + layout, sizes)
        update = _Update(keys, values.reshape(len(keys), *inner.shape), momentum)
    history.updates.append(update)
    for run in vmap_runs.running():
        run.undos.append(lambda: history.forget(update))
    # Later updates wait for the end of the vmap, so that many of them take linear time.
    if len(history.updates) == 1 and not sharing.is_split:
        history.apply()


def _sharing(statistic: Tensor, input: Tensor) -> _Sharing | None:
    """Returns None if the kernel can update the statistic by itself."""
    mapped, own = wrappers.mapping_levels(input), wrappers.mapping_levels(statistic)
    vmaps = [level for level in levels.stack() if level.kind == VMAP and level.number not in own]
    if not tracing.is_being_compiled():
        with internals.DisableTorchFunction():
            is_older = {v: torch.ops._vmap.is_older(v.number, statistic) for v in vmaps}
        # A statistic that the function has made is each sample's own. The kernel's write of mapped
        # values starts a run in which it is mapped.
        if any(level.number in mapped and not is_older[level] for level in vmaps):
            return None
        # A loop updates once for each sample even if the input is shared. jacrev's vmap, around a
        # backward pass, stands for no loop.
        if internals.current_graph_task_id() == -1:
            mapped |= {level.number for level in levels.over_samples() if is_older.get(level)}
    vmaps = [level for level in vmaps if level.number in mapped]
    return _Sharing(vmaps) if vmaps else None


def _zeros_like(statistic: Tensor) -> Tensor:
    """Returns zeros that are mapped as the statistic is. torch.zeros_like would count as a read."""
    inner, layout = batch_dims.peel(statistic, through_grad=True)
    with levels.outside():
        return batch_dims.wrap(
            torch.zeros(inner.shape, dtype=inner.dtype, device=inner.device), layout
        )


def _normalize(
    run: Any, input: Any, statistics: list[Any], training: bool, momentum: float, counts: bool
) -> Any:
    """run(mean, variance, momentum) is the stock function. `counts`: its module counts batches."""
    given = [s for s in statistics if s is not None]
    owner = batch_counters.owner_of_statistic(given[0]) if given and training and counts else None
    has_counted = owner is not None and batch_counters.has_counted(owner)
    may_update = given and training and isinstance(input, Tensor)
    if not may_update or not (sharing := _sharing(given[0], input)):
        return run(*statistics, momentum)
    # With a momentum of one, new statistics are left holding each sample's own.
    zero = Tensor.as_subclass(input, Tensor).new_zeros((), dtype=given[0].dtype)
    fresh: Any = [s if s is None else _zeros_like(s) + zero for s in statistics]
    result = run(*fresh, 1.0)
    counter = (
        internals.buffers_of(owner)["num_batches_tracked"]
        if owner is not None and has_counted
        else None
    )
    is_cumulative = counter is not None and getattr(owner, "momentum", 0) is None
    for running, values in zip(statistics, fresh, strict=True):
        if running is not None:
            counted = (
                wrappers.plain(counter) if counter is not None and running is given[0] else None
            )
            _update(sharing, running, values, momentum, counted, is_cumulative)
    return result


def batch_norm(
    stock: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    counts: bool = True,
) -> Any:
    """Handles F.batch_norm under a transform."""

    def run(mean: Tensor | None, variance: Tensor | None, factor: float) -> Any:
        return stock(input, mean, variance, weight, bias, training, factor, eps)

    return _normalize(run, input, [running_mean, running_var], training, momentum, counts)


def instance_norm(
    stock: Any,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Handles F.instance_norm, whose arguments come in the same order."""
    statistics = running_mean, running_var
    return batch_norm(
        stock, input, *statistics, weight, bias, use_input_stats, momentum, eps, False
    )
