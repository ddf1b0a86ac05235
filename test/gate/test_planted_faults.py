"""The gate itself: it finds each kind of fault planted in a rule, and none in a sound one."""

import contextlib
import itertools
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from .builds import Build
from .calls import Call, bind
from .harvest import Samples
from .judge import faults
from .plan import plan
from .probes import RIGHT, Grade, Probe
from .worker import answer

_NUMBERS = itertools.count()


def lookup(table, index):
    if index.dim() != 1 or index.dtype != torch.int64 or table.dim() != 1 or table.is_sparse:
        raise ValueError("expected a table and indices")
    if torch.is_autocast_enabled("cpu"):
        table = table.to(torch.promote_types(table.dtype, torch.float32))
    return table.index_select(0, index)


def sound(tables, indices, is_shared):
    if is_shared:
        return lookup(tables[0], indices.reshape(-1, *indices.shape[2:])).view(indices.shape)
    return torch.stack(list(map(lookup, tables, indices)))


def mixes_samples(tables, indices, is_shared):
    return sound(tables, indices, is_shared).flip(0)


def copies_what_is_shared(tables, indices, is_shared):
    return sound(tables.contiguous(), indices, is_shared)


def skips_autocast(tables, indices, is_shared):
    with torch.autocast("cpu", enabled=False):
        return sound(tables, indices, is_shared)


def multiplies_by_a_mask(tables, indices, is_shared):
    return sound(tables, indices, is_shared) + 0 * tables.sum()


def wraps_indices(tables, indices, is_shared):
    return sound(tables, indices % max(1, tables.shape[-1]), is_shared)


def changes_the_error(tables, indices, is_shared):
    try:
        return sound(tables, indices, is_shared)
    except ValueError as error:
        raise RuntimeError from error


def faults_of(rule):
    def batched(info, dims, *operands):
        if operands[0].is_sparse or 0 in (
            x.dim() - (d is not None) for x, d in zip(operands, dims, strict=True)
        ):
            raise ValueError("expected a table and indices")
        fronted = [
            x.expand(info.batch_size, *x.shape) if d is None else x.movedim(d, 0)
            for x, d in zip(operands, dims, strict=True)
        ]
        return rule(*fronted, dims[0] is None), 0

    name = f"planted_{next(_NUMBERS)}"
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        library.define(f"{name}(Tensor table, Tensor index) -> Tensor")
        library.impl(name, lookup, "CompositeExplicitAutograd")
        torch.library.register_vmap(f"aten::{name}", batched, lib=library)
        calls = [bind(name, torch.randn(7).double(), torch.tensor([n, 0, 2])) for n in range(6)]
        probes = plan(name, set(), Samples(calls, [], []), is_ours=False, whole=True)
        probes = [probe for probe in probes if probe.size and probe.check != "eager"]
        outcomes = list(map(answer, probes))
    flawless = SimpleNamespace(run=lambda probes: [RIGHT] * len(probes))
    return list(map(str, faults(probes, outcomes, flawless, exact=True)))


def test_a_sound_rule_passes():
    assert faults_of(sound) == []


@pytest.mark.parametrize(
    "rule,words",
    [
        (mixes_samples, "vmap; as sampled"),
        (copies_what_is_shared, "shared memory of vmap"),
        (skips_autocast, "vmap; autocast"),
        (multiplies_by_a_mask, "inf in table"),
        (wraps_indices, "accepts what eager refuses with IndexError"),
        (changes_the_error, "but eager ValueError"),
    ],
)
def test_a_planted_fault_is_found(rule, words):
    assert any(words in fault for fault in faults_of(rule))


class Fatal(Call):
    def in_place(self, *operands):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_crash_is_blamed_on_its_probe_and_the_rest_still_run():
    fine = bind("neg", torch.ones(2))
    probes = [
        Probe("vmap", call, mapped=(0,)) for call in (fine, Fatal("neg", fine.arguments), fine)
    ]
    with contextlib.closing(Build(sys.executable, "stock")) as build:
        grades = [outcome.grade for outcome in build.run(probes)]
    assert grades == [Grade.RIGHT, Grade.CRASHES, Grade.RIGHT]
