"""No operator that we register anything for is worse than on stock torch."""

import contextlib
import sys
from collections import Counter

import pytest
import torch

from helpers.stock_torch import IS_WHEEL, stock_python

from . import registry
from .builds import Build
from .calls import overload
from .differences import (
    CANNOT_BE_PROBED,
    DELIBERATE,
    EVERYWHERE,
    NEED_A_GPU,
    ONLY_RANDOMNESS,
    UNSAFE,
    is_deliberate,
)
from .judge import faults
from .plan import SAMPLES, plan
from .probes import Grade


def registrations():
    if not IS_WHEEL:
        return registry.from_the_overlay()
    with contextlib.closing(Build(stock_python(), "stock")) as stock:
        return registry.from_the_tables(stock.ask("rules"))


OPERATORS = registry.by_operator(registrations())
COMPARED = sorted(OPERATORS.keys() - CANNOT_BE_PROBED - NEED_A_GPU - ONLY_RANDOMNESS)
# The wheel has another compiler than its stock pin, and so rounds differently.
EXACT = not IS_WHEEL


@pytest.fixture(scope="module")
def ours():
    with contextlib.closing(Build(sys.executable, "ours")) as build:
        yield build


@pytest.fixture(scope="module")
def stock():
    with contextlib.closing(Build(stock_python(), "stock")) as build:
        yield build


def report(found):
    counts = Counter(fault.probe.check for fault in found)
    first = {fault.probe.check: fault for fault in reversed(found)}
    heading = ", ".join(f"{check} ({count})" for check, count in counts.items())
    return "\n".join([f"worse than stock in {heading}", *(str(first[check]) for check in counts)])


def planned(name, ours, stock, whole):
    """Returns an operator's samples and probes, and the build that it is held against, if any."""
    samples, is_ours = ours.ask("harvest", name, SAMPLES), not stock.ask("has", name)
    probes = plan(name, OPERATORS[name], samples, is_ours=is_ours, whole=whole)
    return samples, probes, None if is_ours else stock


@pytest.mark.parametrize("name", COMPARED)
def test_no_worse_than_stock(name, ours, stock, pytestconfig):
    if name.startswith("mkldnn") and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    samples, probes, rival = planned(name, ours, stock, pytestconfig.getoption("whole_gate"))
    assert samples.valid, f"{name} has no sample that eager accepts: add one to gate/programs.py"
    outcomes = ours.run(probes)
    found = faults(probes, outcomes, rival, EXACT)
    if found := [fault for fault in found if not is_deliberate(fault)]:
        pytest.fail(report(found), pytrace=False)
    answered = {p.check for p, o in zip(probes, outcomes, strict=True) if o.grade != Grade.VOID}
    # test/transforms/handlers/test_sparse.py maps those that only take or only give sparse tensors.
    is_sparse = name == "sparse_mask" or all(x.is_sparse for x in samples.valid[0].operands)
    assert "vmap" in answered or name.endswith(".out") or is_sparse, "no sample could be mapped"


def selected(calls, ours, stock):
    """Yields the whole gate's probes among `calls`, each with the build to hold it against."""
    for name in filter(calls.has_operator, COMPARED):
        _, probes, rival = planned(name, ours, stock, whole=True)
        yield from ((probe, rival) for probe in probes if calls.has(probe))


def fires(row, ours, stock):
    """Whether the row excuses a fault. It runs the row's own probes, so no other test matters."""
    return any(
        row.excuses(fault)
        for probe, rival in selected(row.calls, ours, stock)
        for fault in faults([probe], ours.run([probe]), rival, EXACT)
    )


@pytest.mark.parametrize("row", DELIBERATE, ids=lambda row: row.calls.operators.replace(" ", ","))
def test_each_deliberate_difference_still_occurs(row, ours, stock):
    if not row.scope.must_fire:
        pytest.skip("this row is for another build, or depends on the processor")
    assert fires(row, ours, stock), f"delete the row of differences.py that says: {row.reason}"


@pytest.mark.skipif(not EVERYWHERE.must_fire, reason="other releases have other samples")
@pytest.mark.parametrize("calls", UNSAFE, ids=lambda calls: calls.operators.replace(" ", ","))
def test_each_unsafe_call_is_still_made(calls, ours, stock):
    assert any(selected(calls, ours, stock)), "delete this row of UNSAFE in differences.py"


@pytest.mark.parametrize("name", sorted(NEED_A_GPU))
def test_what_is_left_out_cannot_run_here(name):
    if overload(name) is None:
        pytest.skip("this release lacks the operator")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert not any(has_kernel(f"aten::{name}", key) for key in ("CPU", "CompositeExplicitAutograd"))


@pytest.mark.skipif(IS_WHEEL, reason="needs the overlay's own record")
def test_the_wheels_way_to_find_the_operators_misses_none(stock):
    from torch_batchrules import registrations

    changed = {r.operator for r in registrations if r.outcome in ("added", "replaced")}
    changed &= {name for _, name in registry.from_the_overlay()}
    assert (
        changed - set(registry.by_operator(registry.from_the_tables(stock.ask("rules")))) == set()
    )
