"""Transforms ask for huge pages, and eager code does not."""

import os
from pathlib import Path

import pytest

from helpers.oracles import run_python

PROGRAM = """
import re, torch, torch_batchrules
from torch.func import grad, jvp, vmap

def advised(t):
    middle = t.data_ptr() + t.nbytes // 2
    for low, high, flags in re.findall(
        r"^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", open("/proc/self/smaps").read(), re.M | re.S
    ):
        if int(low, 16) <= middle < int(high, 16):
            return "hg" in flags.split()

x = torch.ones(2, 5_000_000)
print(advised(vmap(torch.neg)(x)), advised(jvp(torch.neg, (x,), (x,))[1]))
print(advised(grad(lambda x: x.square().sum())(x)))
try:
    vmap(torch.Tensor.item)(x)
except RuntimeError:
    print(advised(x), advised(x.neg()))
"""


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no support")
@pytest.mark.parametrize(
    ("setting", "in_transforms", "in_eager"),
    [(None, True, False), ("0", False, False), ("1", True, True)],
)
def test_who_asks(setting, in_transforms, in_eager):
    env = {k: v for k, v in os.environ.items() if k != "THP_MEM_ALLOC_ENABLE"}
    env |= {"THP_MEM_ALLOC_ENABLE": setting} if setting else {}
    want = [str(in_transforms)] * 3 + [str(in_eager)] * 2
    assert run_python("-c", PROGRAM, env=env).split() == want
