"""Finds sample calls of an operator: in PyTorch's OpInfo database, in our table, or by analogy."""

import contextlib
import functools
import itertools
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_leaves

from helpers.opinfo_checks import database

from . import programs
from .calls import Call, inexact, overload
from .large_calls import large_calls
from .recorder import record

DTYPES = (torch.float64, torch.float32, torch.complex128, torch.int64, torch.bool)
LARGEST = 2048


@dataclass(frozen=True)
class Samples:
    #: Eager accepts these. The first has the most to offer, and each next adds the most.
    valid: list
    refused: list
    #: With one operand large, where sizes cannot be found by trial.
    large: list


def stem(name):
    """What an operator has in common with its overloads, and its in-place and copying forms."""
    packet = name.partition(".")[0].removesuffix("_")
    return packet if packet == "index_copy" else packet.removesuffix("_copy")


@functools.cache
def _families():
    """For each stem, the OpInfos and aliases of that name."""
    found = defaultdict(list)
    for key, info in database().items():
        spellings = {info.name: info.op, info.aten_name or info.name: info.op}
        for name, function in (spellings | {a.name: a.op for a in info.aliases}).items():
            name = name.removeprefix("nn.functional.").replace(".", "_")
            found[stem(name).strip("_")].append((key, function))
    return found


@functools.cache
def _relatives(name):
    packets = (stem(name), f"{stem(name)}_", name.partition(".")[0])
    return frozenset(
        packet + f".{rest}".removesuffix(".default")
        for packet in packets
        if hasattr(torch.ops.aten, packet)
        for rest in getattr(torch.ops.aten, packet).overloads()
    )


def _tensors(sample):
    return [
        x for x in tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(x)
    ]


@functools.cache
def _inputs(key):
    """Small samples, evenly spread, and then those that must be refused."""
    info = database()[key]
    torch.manual_seed(0)
    dtype = next((d for d in DTYPES if d in info.supported_dtypes("cpu")), torch.float32)
    tracked = info.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    pool = itertools.islice(info.sample_inputs_func(info, "cpu", dtype, tracked), 150)
    pool = [s for s in pool if all(x.numel() <= LARGEST for x in _tensors(s))]
    pool = pool[:: 1 + len(pool) // 30 | 1]
    if info.error_inputs_func:
        errors = itertools.islice(info.error_inputs_func(info, "cpu"), 12)
        pool += [error.sample_input for error in errors]
    return pool


def _likely_sources(name):
    """The families named by the longest run of words in this name: cdist for _cdist_forward."""
    words = stem(name).strip("_").split("_")
    for length in range(len(words), 0, -1):
        runs = ("_".join(words[i : i + length]) for i in range(len(words) - length + 1))
        if found := [run for run in runs if run in _families()]:
            return found
    return []


def _from_opinfo(families, wanted, backward, limit=None):
    for key, function in (pair for family in families for pair in _families().get(family, [])):
        for sample in _inputs(key)[:limit]:
            torch.manual_seed(0)
            tracked = [x for x in _tensors(sample) if x.requires_grad and backward]
            program = functools.partial(function, sample.input, *sample.args, **sample.kwargs)
            yield from record(wanted, program, tracked)


def _recorded(name):
    """Calls of the operator and its relatives: from our programs, and from OpInfos.

    The whole database is searched as a last resort.
    """
    wanted = _relatives(name)
    families = programs.SOURCES.get(stem(name), "").split() or _likely_sources(name)
    listed = programs.calls_of(stem(name), wanted)
    found = list(_from_opinfo(families, wanted, backward=families != [stem(name)]))
    if not listed and not found:
        found = list(_from_opinfo(_families(), wanted, backward=True, limit=3))
    return listed, found


def _rebound(call, name):
    """The same arguments for a relative: numbers and tensors stand for each other."""
    known = {a.name for a in overload(call.name)._schema.arguments}
    declared = overload(name)._schema.arguments
    spare = [v for key, v in call.arguments.items() if key not in {a.name for a in declared}]
    arguments = {}
    for argument in declared:
        kind = str(argument.type)
        if argument.is_out:
            arguments[argument.name] = None
            continue
        if argument.name in call.arguments:
            value = call.arguments[argument.name]
        elif argument.name not in known and spare:
            value = spare.pop(0)
        elif argument.has_default_value():
            continue
        else:
            return None
        if "Tensor" not in kind and torch.is_tensor(value):
            if not value.numel():
                return None
            value = value.flatten()[0].item()
        elif kind in ("Tensor", "Optional[Tensor]") and isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        arguments[argument.name] = value
    if any(map(torch.is_tensor, spare)):
        return None
    if outs := [a.name for a in declared if a.is_out]:
        results = call(*call.operands)
        arguments |= {key: y.new_empty(0) for key, y in zip(outs, results, strict=True)}
    return Call(name, arguments)


def _works(call):
    try:
        call(*call.operands)
    except Exception:
        return False
    return True


def _differentiable(call):
    def has_gradient(k):
        operands = [x.clone().requires_grad_(j == k) for j, x in enumerate(call.operands)]
        with contextlib.suppress(Exception):
            live = [y for y in call(*operands) if y.requires_grad]
            torch.autograd.grad(live, operands[k], [torch.zeros_like(y) for y in live])
            return True
        return False

    candidates = [k for k, x in enumerate(call.operands) if inexact(x)]
    found = list(filter(has_gradient, candidates))
    # The others are saved results, which would have to move with the inputs.
    if call.is_backward and found != candidates:
        return tuple(k for k in found if k in call.free)
    return tuple(found)


def _traits(call):
    def trait(value):
        if torch.is_tensor(value):
            return value.dim(), value.numel() > 0, value.dtype, value.layout
        if isinstance(value, list):
            return len(value), *map(trait, value[:1])
        if isinstance(value, float) and value not in (0, 1, 2, torch.inf):
            return float
        return repr(value)

    return {(key, trait(value)) for key, value in call.arguments.items()}


def _diverse(calls, count, first=()):
    def richness(call):
        sizes = [x.numel() for x in call.operands]
        return all(sizes), sum(n > 1 for n in sizes), len(sizes), min(sum(sizes), 24)

    pool = {call: _traits(call) for call in sorted(calls, key=richness, reverse=True)}
    chosen, seen = [], set()
    while pool and len(chosen) < count:
        among = [call for call in pool if call in first and len(chosen) < count // 2] or list(pool)
        chosen.append(max(among, key=lambda c: len(pool[c] - seen)) if chosen else among[0])
        seen |= pool.pop(chosen[-1])
    return chosen


def harvest(name, count):
    listed, found = _recorded(name)
    found = [c for c in found + listed if all(x.device.type == "cpu" for x in c.operands)]
    torch.manual_seed(zlib.crc32(name.encode()))
    found = list({repr(call): call for call in found}.values())
    own = [call for call in found if call.name == name and call.operands]
    valid = [call for call in own if _works(call)]
    refused = [call for call in own if call not in valid]
    if len(valid) < count:
        for call in found:
            with contextlib.suppress(Exception):
                if call.name != name and _works(rebound := _rebound(call, name)):
                    valid += [rebound] if rebound.operands else []

    def tracked(calls):
        return [replace(call, differentiable=_differentiable(call)) for call in calls]

    large = large_calls(name)
    return Samples(
        tracked(_diverse(valid, count, listed)), _diverse(refused, count), tracked(large)
    )
