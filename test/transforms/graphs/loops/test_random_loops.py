"""Random loop bodies under random stacks of transforms, compiled, against loops of plain autograd.

BATCHRULES_LOOP_SEEDS=START:STOP runs other seeds.
"""

import os

import pytest

from helpers.loops import check_compiled, random_case


def seeds(default):
    return range(*map(int, os.environ.get("BATCHRULES_LOOP_SEEDS", default).split(":")))


@pytest.mark.parametrize("seed", seeds("1:5"))
def test_up_to_the_generation_of_code(seed, loops_in_python):
    program, stack, backward = random_case(seed)
    check_compiled(program, stack, seed, backward=backward)


@pytest.mark.parametrize("seed", seeds("0:2"))
def test_through_inductor(seed):
    program, stack, backward = random_case(1000 + seed, depth=1, orders=1)
    check_compiled(program, stack, seed, backend="inductor", backward=backward)
