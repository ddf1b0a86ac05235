"""Batch norm and instance norm under vmap, with running statistics that the samples share.

The kernel computes each sample's own statistics. They are then folded into the shared ones in the
order in which a loop would have made its calls: all of one sample's before the next sample's.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, modes, tracing, wrappers
from ..core.levels import VMAP, Level
from ..core.memory import memory_of, version_of
from ..runs import private_calls, ways, writes
from ..runs.run import Endings, Run, run_at, running
from . import batch_counters

#: Numbers the calls of norms and of vmaps, in the order in which they happen.
_clock = itertools.count()


class _Sharing:
    """The vmaps whose samples share a running statistic, the outermost first."""

    def __init__(self, vmaps: list[Level]) -> None:
        self.vmaps = vmaps
        #: A vmap inside a graph has no Run. A blank one stands in, in which all samples count.
        self.runs = [run_at(v.number) or Run(v.size, v.randomness) for v in vmaps]
        self.others = [run for run in running() if run not in self.runs]
        self.is_taken = ways.taken(self.runs)
        parts: list[Any] = []
        for run in self.runs:
            run.effects += 1
            parts += [run.call().part(_Histories).began], run.rows
        #: For each sample, a key that sorts as the loop's calls do. It has, for each vmap, when
        #: that was called and the sample's number; and then the time.
        self.keys = list(itertools.product(*parts, [next(_clock)]))

    def counts(self) -> list[bool]:
        """Once the runs are over, returns a bool for each key: whether its sample was no rider."""
        counts = torch.ones([run.size for run in self.runs], dtype=torch.bool, device="cpu")
        for dim, run in enumerate(self.runs):
            counts.movedim(dim, -1).logical_and_(run.membership() & (not run.is_void))
        return (counts if self.is_taken is None else counts & self.is_taken).flatten().tolist()


class _Update(NamedTuple):
    """One call of a norm, on all samples."""

    sharing: _Sharing
    values: Tensor
    momentum: float


class _History:
    """A running statistic's updates, during one call of the outermost vmap that shares it."""

    def __init__(self, statistic: Tensor, counter: Tensor | None, is_cumulative: bool) -> None:
        self.statistic, self.counter, self.is_cumulative = statistic, counter, is_cumulative
        self.version, self.updates = version_of(statistic), list[_Update]()

    def apply(self) -> None:
        """Folds all updates into the statistic, unless that has been overwritten since."""
        if self.version != version_of(self.statistic):
            return
        with levels.outside(), modes.without_derivatives(), internals.DisableTorchFunction():
            keys = [key for update in self.updates for key in update.sharing.keys]
            rates = [update.momentum for update in self.updates for _ in update.sharing.keys]
            counts = [count for update in self.updates for count in update.sharing.counts()]
            order = sorted(itertools.compress(range(len(keys)), counts), key=keys.__getitem__)
            if not order:
                return
            values = torch.cat([update.values for update in self.updates])[order]
            weights = torch.tensor(rates, dtype=torch.float64, device="cpu")[order]
            if self.is_cumulative:
                # The first momentum is one over the number of batches so far, its own included.
                weights.fill_(1 / (1 / rates[0] - 1 + len(order)))
            else:
                weights[:-1] *= (1 - weights[1:]).flip(0).cumprod(0).flip(0)
            weights = weights.to(values.device, torch.promote_types(values.dtype, torch.float32))
            added = (weights.view(-1, *[1] * self.statistic.dim()) * values).sum(0)
            # Like the kernel, this leaves the version alone: a backward may have saved the buffer.
            self.statistic.data.copy_(self.statistic * (1 - weights.sum()) + added)
            if self.counter is not None:
                self.counter.add_(len(order))

    def apply_at_the_end(self, level: int) -> None:
        """For the end of the call of the vmap at that level."""
        inner = (run for u in self.updates for run in u.sharing.others if run.level > level)
        if any(run.call().is_split for run in inner):
            _refuse("copied for the groups of an inner vmap")
        self.apply()


class _Histories(dict[int, dict[range, _History]]):
    """Those of one call of vmap: by a statistic's storage, and then by its elements in that."""

    def __init__(self) -> None:
        self.began = next(_clock)


def _refuse(what: str) -> None:
    raise RuntimeError(
        f"vmap: running statistics that the samples share are both updated and {what}, so each "
        "sample would depend on those before it. Map the buffers too, or pass chunk_size=1."
    )


def _lasting_history(sharing: _Sharing, new: _History) -> _History | None:
    """Returns the history that lasts for the outermost vmap with several samples, if any does."""
    statistic, pairs = new.statistic, zip(sharing.vmaps, sharing.runs, strict=True)
    level = next((level for level, run in pairs if run.call().size != 1), None)
    if not level:
        return None
    was_updated = internals.call_run_operator("update_statistic", level.number, statistic)
    if not (run := run_at(level.number)):
        if was_updated:
            _refuse("updated again in a graph")
        return None
    histories = run.call().part(_Histories).setdefault(memory_of(statistic), {})
    start, step = int(statistic.storage_offset()), statistic.stride(-1)
    elements = range(start, start + statistic.numel() * step, step)
    if elements not in histories:
        if not all(map(set(elements).isdisjoint, histories)):
            _refuse("updated again in part")
        if run.part(writes.Writes).has_written(statistic):
            _refuse("written to beforehand")
        histories[elements] = new
        ending = functools.partial(new.apply_at_the_end, level.number)
        run.call().part(Endings).append(ending)
    elif histories[elements].version != new.version:
        _refuse("written to in between")
    return histories[elements]


def _update(
    sharing: _Sharing,
    statistic: Tensor,
    fresh: Tensor,
    momentum: float,
    counter: Tensor | None,
    is_cumulative: bool,
) -> None:
    """Adds each sample's own statistic, `fresh`, to the history of the shared one."""
    inner, layout = batch_dims.peel(statistic, through_grad=True)
    values, own = batch_dims.peel(fresh, through_grad=True)
    sizes = {level.number: level.size for level in levels.stack()}
    outer = [run for run in sharing.others if run.level < sharing.vmaps[0].number]
    writes.note_outside_levels(statistic, outer)
    new = _History(inner, counter, is_cumulative)
    history = _lasting_history(sharing, new)
    with levels.outside(), modes.without_derivatives(), internals.DisableTorchFunction():
        if counter is not None:
            # The module has counted the whole batch as one.
            counter.sub_(1)
        names = [-level.number for level in sharing.vmaps]
        values = batch_dims.arrange(values, own, names + layout, sizes)
        values = values.reshape(len(sharing.keys), *inner.shape)
    (history or new).updates.append(_Update(sharing, values, momentum))
    if not history:
        new.apply()


def _sharing(statistic: Tensor, input: Tensor) -> _Sharing | None:
    """Returns None if the kernel can update the statistic by itself."""
    mapped, own = wrappers.mapping_levels(input), wrappers.mapping_levels(statistic)
    vmaps = [level for level in levels.stack() if level.kind == VMAP and level.number not in own]
    # A loop updates once for each sample even if the input is shared. jacrev's vmap, around a
    # backward pass, stands for no loop.
    loops = levels.over_samples() if internals.current_graph_task_id() == -1 else []
    if tracing.is_being_compiled():
        if any(level in loops or level.number in mapped for level in vmaps):
            # A graph shows neither who has made the statistic, nor its module's count of batches.
            # Dynamo answers this kind of error with a graph break, so the vmap then runs eagerly.
            raise NotImplementedError(
                "A compiled vmap cannot update running statistics that the samples share. Map the "
                "buffers too, or leave out fullgraph=True."
            )
        return None
    is_older = {v: internals.call_run_operator("is_older", v.number, statistic) for v in vmaps}
    # A statistic that the function has made is each sample's own, and the kernel's write of
    # mapped values gives it a shadow.
    if any(level.number in mapped and not is_older[level] for level in vmaps):
        return None
    mapped |= {level.number for level in loops if is_older.get(level)}
    vmaps = [level for level in vmaps if level.number in mapped]
    return _Sharing(vmaps) if vmaps else None


def _vmaps_sharing(statistic: Tensor) -> set[int]:
    """Returns the vmaps that neither map the statistic, nor are known to have made it."""
    own = wrappers.mapping_levels(statistic)
    numbers = {level.number for level in levels.stack() if level.kind == VMAP} - set(own)
    if tracing.is_being_compiled():
        return numbers
    return {n for n in numbers if internals.call_run_operator("is_older", n, statistic)}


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
    counter = (
        internals.buffers_of(owner)["num_batches_tracked"]
        if owner is not None and has_counted
        else None
    )
    if not may_update:
        return run(*statistics, momentum)
    private_calls.refuse_statistics(given[0], counter)
    is_cumulative = counter is not None and getattr(owner, "momentum", 0) is None
    counter = None if counter is None else wrappers.plain(counter)

    def zeros_like(statistic: Tensor) -> Tensor:
        """Returns zeros that are mapped as the input is, too."""
        zero = Tensor.as_subclass(input, Tensor).new_zeros((), dtype=statistic.dtype)
        return _zeros_like(statistic) + zero

    def update(run: Any, statistics: list[Any], counter: Tensor | None) -> Any:
        first = next(s for s in statistics if s is not None)
        if not (sharing := _sharing(first, input)):
            return run(*statistics, momentum)
        # With a momentum of one, new statistics are left holding each sample's own.
        fresh: Any = [s if s is None else zeros_like(s) for s in statistics]
        result = run(*fresh, 1.0)
        for statistic, values in zip(statistics, fresh, strict=True):
            if statistic is not None:
                counted = counter if statistic is first else None
                _update(sharing, statistic, values, momentum, counted, is_cumulative)
        return result

    if _vmaps_sharing(given[0]) == _vmaps_sharing(given[-1]):
        return update(run, statistics, counter)
    # Only one of the two is shared, so each gets a call, with zeros in the other's place.
    update(lambda mean, factor: run(mean, zeros_like(mean), factor), given[:1], counter)
    return update(lambda var, factor: run(zeros_like(var), var, factor), given[1:], None)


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
