"""The gate itself: it finds each kind of fault planted in a rule, and none in a sound one."""

import contextlib
import itertools
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from .builds import Build
from .calls import bind
from .differences import Calls, Difference, is_deliberate, is_unsafe
from .harvest import Samples
from .judge import faults
from .plan import plan
from .planted_calls import Fatal, NamesItsProcess
from .probes import RIGHT, Grade, Outcome, Probe
from .test_gate import fires
from .worker import answer

_NUMBERS = itertools.count()
FLAWLESS = SimpleNamespace(run=lambda probes: [RIGHT] * len(probes))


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


def leaks_nan(tables, indices, is_shared):
    """Each sample gets NaN if the first one's own table is not finite."""
    results = sound(tables, indices, is_shared)
    return results if is_shared else results + 0 * tables[0].sum()


def keeps_nan_in_its_sample(tables, indices, is_shared):
    results = sound(tables, indices, is_shared)
    return results + 0 * tables.flatten(1).sum(1, keepdim=True).detach()


def scaled(table, index, scale):
    """Has the mixed precision of a norm, and refuses a derivative in its scale."""
    if scale.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("scaled is not differentiable with respect to argument 'scale'")
    return (lookup(table, index) * scale.sum()).to(table.dtype)


def promotes_half(tables, indices, scales, is_shared):
    return sound(tables, indices, is_shared) * scales.flatten(1).sum(1, keepdim=True)


def differentiates_the_scale(tables, indices, scales, is_shared):
    return promotes_half(tables, indices, scales, is_shared).to(tables.dtype)


def found_in(rule, kernel=lookup):
    """Runs the whole gate on a new operator with this rule, against a flawless stock."""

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
    extra = [] if kernel is lookup else [torch.randn(2).double()]
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        scale = ", Tensor scale" if extra else ""
        library.define(f"{name}(Tensor table, Tensor index{scale}) -> Tensor")
        library.impl(name, kernel, "CompositeExplicitAutograd")
        if extra:
            library.impl(name, kernel, "Autograd")
        torch.library.register_vmap(f"aten::{name}", batched, lib=library)
        tables = [(torch.randn(7).double(), torch.tensor([n, 0, 2])) for n in range(6)]
        calls = [bind(name, *operands, *extra) for operands in tables]
        probes = plan(name, set(), Samples(calls, [], []), is_ours=False, whole=True)
        probes = [probe for probe in probes if probe.size and probe.check != "eager"]
        outcomes = list(map(answer, probes))
    return faults(probes, outcomes, FLAWLESS, exact=True)


def faults_of(rule, kernel=lookup):
    return list(map(str, found_in(rule, kernel)))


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


@pytest.mark.parametrize(
    "rule,words",
    [
        (promotes_half, r"vmap; torch.b?float16 among float32.*gives torch.float32"),
        (differentiates_the_scale, r"refusal of backward\(vmap\).*that eager refuses"),
    ],
)
def test_a_planted_fault_in_a_second_floating_operand_is_found(rule, words):
    assert any(re.search(words, fault, re.S) for fault in faults_of(rule, scaled))


#: The widest row that could be written for the planted operators.
EXCUSES_ALL = Difference(Calls("*"), "", "It matches every fault.")


def test_no_row_excuses_a_nan_that_reaches_another_sample():
    left = [fault for fault in found_in(leaks_nan) if not EXCUSES_ALL.excuses(fault)]
    assert left
    assert all("in another sample" in fault.detail for fault in left)


def test_a_row_can_excuse_a_nan_in_the_sample_that_holds_it():
    found = found_in(keeps_nan_in_its_sample)
    assert any(" nan at " in fault.detail for fault in found)
    assert all(map(EXCUSES_ALL.excuses, found))


def test_no_row_excuses_a_crash():
    probe = Probe("vmap", bind("neg", torch.ones(2)), mapped=(0,))
    (fault,) = faults([probe], [Outcome(Grade.CRASHES, "crashes with SIGSEGV")], FLAWLESS, True)
    assert not EXCUSES_ALL.excuses(fault)


@pytest.mark.parametrize(
    "check,mapped,large,is_documented",
    [
        ("backward(vmap)", "w_hh", "w_ih", True),
        ("vmap", "hx", "input", True),
        ("vmap", "input", "w_ih", False),
        ("vmap", "w_ih", "input", False),
        ("vmap(vjp)", "input", "w_hh", False),
        ("backward(vmap)", "input", "w_ih", False),
    ],
)
def test_only_the_documented_copies_of_recurrent_operators_are_excused(
    check, mapped, large, is_documented
):
    call = bind("gru_cell", *torch.ones(4, 3, 3))
    k, j = call.names.index(mapped), call.names.index(large)
    probe = Probe(f"shared memory of {check}", call, mapped=(k,), large=j)
    (fault,) = faults([probe], [Outcome(Grade.WRONG, "holds 1.0 copies")], FLAWLESS, True)
    assert is_deliberate(fault) == is_documented


def test_a_crash_is_blamed_on_its_probe_and_the_rest_still_run():
    fine = bind("neg", torch.ones(2))
    probes = [
        Probe("vmap", call, mapped=(0,)) for call in (fine, Fatal("neg", fine.arguments), fine)
    ]
    with contextlib.closing(Build(sys.executable, "stock")) as build:
        grades = [outcome.grade for outcome in build.run(probes)]
    assert grades == [Grade.RIGHT, Grade.CRASHES, Grade.RIGHT]


def unsafe_probe(kind, check):
    call = bind("add_.Tensor", torch.ones(2), torch.ones(2).to_sparse())
    probe = Probe(check, kind(call.name, call.arguments), "sparse other", mapped=(0,))
    assert is_unsafe(probe)
    return probe


def test_an_unsafe_call_is_run_but_stock_is_not_asked():
    probe = unsafe_probe(Fatal, "vmap")
    silent = SimpleNamespace(run=lambda probes: [pytest.fail("stock was asked") for _ in probes])
    with contextlib.closing(Build(sys.executable, "stock")) as build:
        outcomes = build.run([probe])
        processes = [
            outcome.evidence["values"][0][1].item()
            for outcome in build.run([unsafe_probe(NamesItsProcess, "eager") for _ in range(2)])
        ]
    assert len(set(processes)) == 2, "a process has answered two unsafe calls"
    assert [fault.grade for fault in faults([probe], outcomes, silent, True)] == [Grade.CRASHES]
    for grade, is_a_fault in ((Grade.RAISES, False), (Grade.WRONG, True)):
        assert bool(faults([probe], [Outcome(grade, "planted")], silent, True)) == is_a_fault


def test_a_row_that_excuses_nothing_does_not_fire():
    samples = Samples([bind("roll", torch.ones(3), [1])], [], [])
    row = Difference(Calls("roll", "^vmap; as sampled"), "result 0 has", "It is planted.")
    stock = SimpleNamespace(run=FLAWLESS.run, ask=lambda *request: True)

    def build_that_answers(outcome):
        return SimpleNamespace(run=lambda probes: [outcome], ask=lambda *request: samples)

    assert fires(row, build_that_answers(Outcome(Grade.WRONG, "result 0 has 1")), stock)
    assert not fires(row, build_that_answers(Outcome(Grade.WRONG, "gives another dtype")), stock)
    assert not fires(row, build_that_answers(RIGHT), stock)
