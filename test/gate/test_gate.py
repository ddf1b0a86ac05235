"""No operator that we register anything for is worse than on stock torch."""

import contextlib
import sys
from collections import Counter

import pytest
import torch

from helpers.stock_torch import IS_WHEEL, stock_python

from . import registry
from .builds import Build
from .differences import NEED_A_GPU, is_deliberate
from .judge import faults
from .plan import SAMPLES, plan
from .probes import Grade


def registrations():
    if not IS_WHEEL:
        return registry.from_the_overlay()
    with contextlib.closing(Build(stock_python(), "stock")) as stock:
        return registry.from_the_tables(stock.ask("rules"))


OPERATORS = registry.by_operator(registrations())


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


@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in NEED_A_GPU])
def test_no_worse_than_stock(name, ours, stock, pytestconfig):
    if name.startswith("mkldnn") and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    samples = ours.ask("harvest", name, SAMPLES)
    assert samples.valid, f"{name} has no sample that eager accepts: add one to gate/programs.py"
    is_ours, whole = not stock.ask("has", name), pytestconfig.getoption("whole_gate")
    probes = plan(name, OPERATORS[name], samples, is_ours=is_ours, whole=whole)
    outcomes = ours.run(probes)
    # The wheel has another compiler than its stock pin, and so rounds differently.
    found = faults(probes, outcomes, None if is_ours else stock, exact=not IS_WHEEL)
    if found := [fault for fault in found if not is_deliberate(fault)]:
        pytest.fail(report(found), pytrace=False)
    answered = {p.check for p, o in zip(probes, outcomes, strict=True) if o.grade != Grade.VOID}
    # test/programs/test_sparse.py maps those that only take or only give sparse tensors.
    is_sparse = name == "sparse_mask" or all(x.is_sparse for x in samples.valid[0].operands)
    assert "vmap" in answered or name.endswith(".out") or is_sparse, "no sample could be mapped"


@pytest.mark.parametrize("name", sorted(NEED_A_GPU))
def test_what_is_left_out_cannot_run_here(name):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert not any(has_kernel(f"aten::{name}", key) for key in ("CPU", "CompositeExplicitAutograd"))


@pytest.mark.skipif(IS_WHEEL, reason="needs the overlay's own record")
def test_the_wheels_way_to_find_the_operators_misses_none(stock):
    from torch_batchrules import registrations

    changed = {r.operator for r in registrations if r.outcome in ("added", "replaced")}
    assert (
        changed - set(registry.by_operator(registry.from_the_tables(stock.ask("rules")))) == set()
    )
