"""Each stock kernel that the overlay replaces has a fault, and ours has not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import torch_batchrules
from helpers.stock_torch import IS_WHEEL, stock_python
from torch_batchrules._overrides import OVERRIDES
from torch_batchrules._releases import IN_SOME_RELEASES, MENDED

REPLACED = {r[1:] for r in torch_batchrules.registrations if r.outcome == "replaced"}
CASES = sorted(REPLACED or (key for key in OVERRIDES if key[1] not in IN_SOME_RELEASES))


def errors(python, *flags):
    rows = {str(case): [case[1], OVERRIDES[case].reproducer] for case in CASES}
    here = Path(__file__).parent
    env = os.environ | {"PYTHONPATH": f"{here.parent}:{os.environ.get('PYTHONPATH', '')}"}
    command = [python, here / "reproducers.py", json.dumps(rows), *flags]
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


@pytest.fixture(scope="module")
def outcomes():
    return errors(stock_python()), errors(sys.executable, "--overlay")


@pytest.mark.skipif(IS_WHEEL, reason="the overlay does nothing on a patched torch")
def test_exactly_the_declared_kernels_are_replaced():
    assert OVERRIDES.keys() >= REPLACED
    assert {name for _, name in OVERRIDES.keys() - REPLACED - MENDED} <= IN_SOME_RELEASES


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_its_reproducer_fails_on_stock_alone(case, outcomes):
    on_stock, on_ours = (found[str(case)] for found in outcomes)
    if "needs a GPU" in on_ours:
        pytest.skip("needs a GPU")
    assert on_stock, f"stock passes it: {OVERRIDES[case].reason}"
    assert not on_ours
