"""A run's writes into tensors that are older than it.

A mapped argument has a row for each sample. A sample that leaves the first run needs its row back
as it was, so that much is undone. A shared tensor is never rolled back, since Python state may
depend on it, as a flag does that says a table is filled. It must end alike after every run,
and `overwrites` checks who has read it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import internals, levels, memory, modes, wrappers
from .joining import are_alike
from .run import Run, running

#: A run that may well be the only one copies no more than this, to be able to undo its writes.
_FREE_BYTES = 1 << 20

#: A storage, and a view's offset, shape and strides in it.
View = tuple[object, ...]


@dataclass
class _Write:
    """The first write into one view."""

    #: As the levels outside the vmap see it.
    target: Tensor
    batch_dim: int | None
    before: Tensor | None
    grad_mode: bool


@dataclass
class Original:
    """The values of a shared view before any sample has overwritten it apart from the others."""

    target: Tensor
    #: Plain tensors: the value when the samples parted, and that before the run's earlier write,
    #: if it made one. A function that restores the tensor at its end leaves the second.
    values: list[Tensor]

    def has_changed(self) -> bool:
        now = wrappers.plain(self.target)
        with levels.outside():
            return not any(are_alike(value, now) for value in self.values)


class Writes:
    def __init__(self) -> None:
        self.free_bytes = _FREE_BYTES
        self.mapped: dict[View, _Write] = {}
        #: Into shared tensors: the writes that all samples make, and those after they have parted.
        self.early: dict[View, _Write] = {}
        self.late: dict[View, _Write] = {}
        #: The storages that the run has overwritten whole, so that their old values do not matter.
        self.reset: set[int] = set()
        #: The storages that it has written into before it has read them.
        self.written_first: set[int] = set()
        #: Of a first run: what each shared view has held after a run.
        self.left: dict[View, tuple[Tensor, Tensor]] = {}
        #: Of a first run: the shared views that any run has overwritten late.
        self.originals: dict[View, Original] = {}
        #: Of a first run: the views of `early` whose old value the function reads before it writes.
        #: Each is restored before a later run, which then repeats the read and the write.
        self.repeated: set[View] = set()
        #: Of a first run: the steps that `as_in_the_first_run` has seen, and their buffers'
        #: storages. Writes into those are not checked.
        self.iterates: dict[object, Tensor] = {}
        self.iterated: set[int] = set()

    def has_written(self, shared: Tensor) -> bool:
        """Whether the run has written into this very view of a shared tensor."""
        view = _view_of(shared)
        return view in self.early or view in self.late


def _view_of(tensor: Tensor) -> View:
    inner = wrappers.plain(tensor)
    is_strided = inner.layout == torch.strided and not inner.is_nested
    place = (inner.storage_offset(), inner.shape, inner.stride()) if is_strided else ()
    return memory.memory_of(inner), *place


def has_derivative(tensor: Tensor) -> bool:
    """Whether vmap's own writes into it must be recorded. Otherwise they go through `.data`.

    That leaves the version of running statistics alone, which autograd may have saved. And it
    passes grad's check for writes into captured tensors, which the function's write has passed too.
    """
    return wrappers.is_recorded(tensor) or wrappers.has_tangent(tensor)


def _restore(write: _Write) -> None:
    if write.before is not None:
        with modes.without_derivatives():
            write.target.data.copy_(write.before)


def before_later_run(run: Run) -> None:
    """Takes back the first run's updates that this one is known to read and then make again."""
    first = run.call().part(Writes)
    for view in reversed(first.early) if first.repeated else ():
        if view in first.repeated:
            with levels.outside(1):
                _restore(first.early[view])


def note(
    run: Run,
    target: Tensor,
    reshapes: bool = False,
    is_update: bool = False,
    was_read: bool = False,
) -> None:
    """Called before a write into a tensor from outside the run."""
    writes, first = run.part(Writes), run.call().part(Writes)
    run.effects += 1
    with levels.down_to(run.level - 1):
        target, dim = internals.unwrap_batched(target, run.level)
        view, inner = _view_of(target), wrappers.plain(target)
        size = inner.numel() * inner.element_size()
        if dim is None and (reshapes or view[0] in first.iterated):
            return
        is_late = run.has_riders() or bool(run.group and view not in first.early)
        table = writes.mapped if dim is not None else writes.late if is_late else writes.early
        if (key := (*view, reshapes) if dim is not None else view) in table:
            return
        is_update &= view[0] not in writes.reset
        if not was_read:
            writes.written_first.add(memory.memory_of(inner))
        has_read_old_value = view[0] not in writes.written_first
        is_small = size <= writes.free_bytes
        may_be_undone = is_update or dim is not None or (has_read_old_value and is_small)
        is_whole = len(view) > 1 and size == inner.untyped_storage().nbytes()
        if not is_update and is_whole:
            writes.reset.add(memory.memory_of(inner))
        table[key] = write = _Write(target, dim, None, torch.is_grad_enabled())
        if run.group and table is writes.early:
            # This repeats a write of the first run, and must not add to it.
            write.before = first.early[view].before
            if view in first.repeated or write.before is None:
                return
            if is_update or (has_read_old_value and not are_alike(write.before, target)):
                _restore(write)
                if was_read:
                    first.repeated.add(view)
                    run.run_again(run.group)
        elif is_late and dim is None:
            if is_update:
                write.before = target.detach().clone()
            elif is_whole and (run.group or run.members) and view not in first.originals:
                first.originals[view] = _original(target, writes.early.get(view))
        elif not run.group and not reshapes and may_be_undone:
            writes.free_bytes -= 0 if run.members else size
            write.before = target.clone() if writes.free_bytes >= 0 or run.members else None


def _original(target: Tensor, early: _Write | None) -> Original:
    inner = wrappers.plain(target)
    earlier = [wrappers.plain(early.before)] if early and early.before is not None else []
    # An outer vmap must not take this copy for a read of the function's.
    with levels.outside():
        return Original(target, [inner.detach().clone(), *earlier])


def note_outside_levels(target: Tensor, runs: Sequence[Run]) -> None:
    """The same for an update of the plain tensor, which those runs will not see."""
    layers = list(wrappers.layers(target))
    for run in runs:
        seen = next(t for t in layers if internals.maybe_get_level(t) <= run.level)
        if internals.call_run_operator("is_older", run.level, seen):
            note(run, wrappers.without_dead(seen), is_update=True)


def as_in_the_first_run(target: Tensor, value: Tensor) -> Tensor:
    """Returns what to write for a step of an iteration in a shared buffer, as spectral norm's.

    A later run would take the iteration further. It gets the steps of the earlier runs instead.
    """
    if wrappers.mapping_levels(value):
        return value
    storage = memory.memory_of(target)
    for run in running():
        first = run.call().part(Writes)
        first.iterated.add(storage)
        run.effects += 1
        step = run.question(f"write into {storage}")
        if step in first.iterates:
            value = first.iterates[step]
        else:
            first.iterates[step] = wrappers.plain(value)
    return value


def put_back_rows(run: Run, arguments: set[int]) -> None:
    """After a first run, restores the rows of mapped arguments whose samples will run again."""
    for view, write in reversed(run.part(Writes).mapped.items()):
        if view[0] not in arguments or write.batch_dim is None:
            continue
        if write.before is None:
            raise RuntimeError(
                "vmap: the samples must run apart, but the function has already changed a mapped "
                f"argument, of shape {tuple(write.target.shape)}. A write of over 1 MiB, or a "
                "change of shape, cannot be undone. Let it work on a clone."
            )
        shape = [run.size if dim == write.batch_dim else 1 for dim in range(write.target.dim())]
        with levels.outside():
            is_kept = (run.membership() & (not run.is_void)).view(shape).to(write.target.device)
        with torch.set_grad_enabled(write.grad_mode):
            is_recorded = write.grad_mode and has_derivative(write.target)
            target = write.target if is_recorded else write.target.data
            target.copy_(write.before if run.is_void else target.where(is_kept, write.before))


def refuse_counts(run: Run) -> None:
    """Raises if some samples have counted in a shared tensor.

    They did so once and after the others, where a loop does it for each and in its order.
    """
    writes = run.part(Writes)
    for view, write in writes.late.items():
        # A clean-up may take back what the run has done before the samples parted.
        early = writes.early.get(view)
        starts = [w.before for w in (write, early) if w and w.before is not None]
        if write.before is not None and not any(are_alike(x, write.target) for x in starts):
            raise RuntimeError(
                "vmap: after the samples have taken different paths, the function updates a "
                f"tensor that they share, of shape {tuple(write.target.shape)}. That would count "
                "each group of samples once. Map the tensor, or return the values."
            )


def _refuse_disagreement(target: Tensor, value: Tensor) -> None:
    if not are_alike(target, value):
        raise RuntimeError(
            "vmap: the samples write different values into a tensor that they share, of shape "
            f"{tuple(target.shape)}. Map it, or return the values."
        )


def compare_with_earlier_runs(run: Run) -> None:
    writes, left = run.part(Writes), run.call().part(Writes).left
    for view, write in (writes.early | writes.late).items():
        if view in left:
            _refuse_disagreement(*left[view])
        else:
            left[view] = write.target, write.target.detach().clone()


def compare_overlapping_views(first: Run) -> None:
    """After the last run, which may have changed a view by writing into another."""
    for target, value in first.part(Writes).left.values():
        _refuse_disagreement(target, value)
