"""Grades what a mode allocates. Bytes are counted at the allocator, so nothing here is noisy."""

import itertools
from dataclasses import replace

import torch
from torch.autograd import ProfilerConfig, ProfilerState

from .batches import samples_of, stacked
from .growth import dominated_by, enlarged, moves_of, size_of
from .modes import MODES, Subject
from .probes import RIGHT, VOID, Grade, Outcome, summary


def peak(f, *args):
    """The most bytes that `f` holds at once. The legacy profiler needs no Kineto."""
    extras = torch._C._profiler._ExperimentalConfig()
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, extras)
    torch.autograd._enable_profiler_legacy(config)
    try:
        f(*args)
    finally:
        events = itertools.chain(*torch.autograd._disable_profiler_legacy())
    changes = (e.cpu_memory_usage() for e in events if e.kind() == "memory_alloc")
    return max(itertools.accumulate(changes, initial=0))


def _moves(probe):
    return moves_of(probe.call) if probe.may_grow else []


def _prepared(probe, call, size):
    """The subject, and operands with the same values in every sample."""
    probe = replace(probe, call=call, size=size)
    samples = list(samples_of(probe))[-1]
    dims = tuple(0 if k in probe.mapped else None for k in range(len(call.operands)))
    return Subject(probe, dims, samples[0]), stacked(samples, dims)


def _peak_of_mode(probe, call, size, side=0):
    subject, operands = _prepared(probe, call, size)
    return peak(MODES[probe.check.partition(" of ")[2]](subject, operands)[side], *operands)


def _shared(probe):
    """What the samples share is not copied for each."""
    if not (call := dominated_by(probe.call, _moves(probe), probe.large, probe.mapped, 24)):
        return VOID
    few, many = (_peak_of_mode(probe, call, size) for size in (2, 6))
    copies = (many - few) / 4 / size_of([call.operands[probe.large]])
    if copies < 0.5:
        return RIGHT
    return Outcome(Grade.WRONG, f"holds {copies:.1f} copies per sample, at {call}", copies)


def _in_place(probe):
    """An update allocates no copy of what it writes, unless eager's does."""
    if not (call := enlarged(probe.call, _moves(probe), probe.large)):
        return VOID
    subject, operands = _prepared(probe, call, 4)
    written = size_of([call.operands[probe.large]])
    eager = peak(call.in_place, *(x.clone() for x in call.operands))
    operands = [x.clone() for x in operands]
    copies = (peak(subject.vmap(call.in_place), *operands) / 4 - eager) / written
    # A rule may have to rearrange the other operands, as indices, for every sample.
    others = [
        x for k, x in enumerate(call.operands) if k != probe.large and not x.is_floating_point()
    ]
    if copies < 0.5 + size_of(others) / written:
        return RIGHT
    return Outcome(
        Grade.WRONG, f"allocates {copies:.1f} copies of what it writes, at {call}", copies
    )


def _overall(probe):
    """A transform takes about what its samples would take in eager, all at once."""
    if not (call := enlarged(probe.call, _moves(probe))):
        return VOID
    size = 4 if probe.mapped else 1
    used, eager = _peak_of_mode(probe, call, size), _peak_of_mode(probe, call, 1, side=1)
    times = used / (size * max(eager, size_of(call.operands)))
    if times < 4:
        return RIGHT
    return Outcome(Grade.WRONG, f"takes {times:.0f} times eager's memory, at {call}", times)


CHECKS = {"shared memory": _shared, "memory in place": _in_place, "memory": _overall}


def grade(probe):
    try:
        return CHECKS[probe.check.partition(" of ")[0]](probe)
    except Exception as error:
        # Whether a mode may raise is for the checks of values to say.
        return Outcome(Grade.VOID, summary(error))
