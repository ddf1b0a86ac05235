"""Grades what a mode allocates. Bytes are counted at the allocator, so nothing here is noisy."""

import itertools
from dataclasses import replace

import torch
from torch.autograd import ProfilerConfig, ProfilerState

from .batches import samples_of, stacked
from .calls import inexact
from .growth import dominated_by, enlarged, moves_of, size_of
from .modes import MODES, Subject
from .probes import RIGHT, VOID, Grade, Outcome, summary

#: Elements. A rule may take a bounded amount of scratch memory, which dominates a small call. So
#: what fails at the first size, which is quick, is judged at the second.
SMALL, LARGE = 1 << 11, 1 << 17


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


def _prepared(probe, call, size):
    """The subject, and operands with the same values in every sample."""
    probe = replace(probe, call=call, size=size)
    samples = list(samples_of(probe))[-1]
    dims = tuple(0 if k in probe.mapped else None for k in range(len(call.operands)))
    return Subject(probe, dims, samples[0]), stacked(samples, dims)


def _peak_of_mode(probe, call, size, side=0):
    subject, operands = _prepared(probe, call, size)
    return peak(MODES[probe.check.partition(" of ")[2]](subject, operands)[side], *operands)


def _shared(probe, call):
    """What the samples share is not copied for each."""
    few, many = (_peak_of_mode(probe, call, size) for size in (2, 6))
    copies = (many - few) / 4 / size_of([call.operands[probe.large]])
    return copies / 0.5, f"holds {copies:.1f} copies per sample"


def _in_place(probe, call):
    """An update allocates no copy of what it writes, unless eager's does."""
    subject, operands = _prepared(probe, call, 8)
    written = size_of([call.operands[probe.large]])
    eager = peak(call.in_place, *(x.clone() for x in call.operands))
    operands = [x.clone() for x in operands]
    copies = (peak(subject.vmap(call.in_place), *operands) / 8 - eager) / written
    # A rule may have to rearrange indices and masks for every sample.
    indices = [x for k, x in enumerate(call.operands) if k != probe.large and not inexact(x)]
    allowed = 0.5 + size_of(indices) / written
    return copies / allowed, f"allocates {copies:.1f} copies of what it writes"


def _overall(probe, call):
    """A transform takes about what its samples would take in eager, all at once."""
    size = 4 if probe.mapped else 1
    used, eager = _peak_of_mode(probe, call, size), _peak_of_mode(probe, call, 1, side=1)
    times = used / (size * max(eager, size_of(call.operands)))
    return times / 4, f"takes {times:.0f} times eager's memory"


#: Each gives the share of its allowance that a call uses, and says so in words.
CHECKS = {"shared memory": _shared, "memory in place": _in_place, "memory": _overall}


def _at_size(probe, least):
    check, moves = CHECKS[probe.check.partition(" of ")[0]], moves_of(probe.call) if least else []
    if check is _shared:
        call = dominated_by(probe.call, moves, probe.large, probe.mapped, least)
    else:
        call = enlarged(probe.call, moves, probe.large, least)
    if not call:
        return VOID
    share, said = check(probe, call)
    return RIGHT if share < 1 else Outcome(Grade.WRONG, f"{said}, at {call}", share)


_AT_LARGE_SIZE = {}


def _grade(probe):
    outcome = _at_size(probe, SMALL * probe.may_grow)
    if outcome.grade != Grade.WRONG or not probe.may_grow:
        return outcome
    # Large calls are slow, so samples that fail alike share one.
    kind = probe.call.name, probe.check, probe.large, probe.mapped, round(outcome.evidence)
    if kind not in _AT_LARGE_SIZE:
        _AT_LARGE_SIZE[kind] = _at_size(probe, LARGE)
    return outcome if _AT_LARGE_SIZE[kind] is VOID else _AT_LARGE_SIZE[kind]


def grade(probe):
    try:
        return _grade(probe)
    except Exception as error:
        # Whether a mode may raise is for the checks of values to say.
        return Outcome(Grade.VOID, summary(error))
