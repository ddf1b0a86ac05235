"""Random programs under random stacks of transforms, against loops of plain autograd in float64.

An error fails a case as a wrong value does.
"""

import random
import traceback
import warnings

import pytest
import torch

from helpers.oracles import assert_close
from helpers.programs import fallback_on

from . import steps
from .programs import REAL_TOOLS, Node, Runner, nodes_of, random_program, simpler
from .stacks import Derivative, Map, W, random_arguments, random_stack

SEEDS_IN_CI = range(200)
SEED_STEP = 1

pytestmark = [
    pytest.mark.usefixtures("in_double"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.timeout(600),
]


def random_case(seed):
    rng = random.Random(seed)
    stack = random_stack(rng)
    derivatives = [transform for transform in stack if isinstance(transform, Derivative)]
    has_one_reverse_pass = [d.is_reverse for d in derivatives] == [True]
    return random_program(rng, [] if has_one_reverse_pass else [steps.REVERSE_ONLY]), stack


def check_draws(draws, stack, earlier):
    """No uniform number comes twice, except where the samples were asked to share theirs."""
    numbers = draws[(draws > 0) & (draws < 1)].tolist()
    assert earlier.isdisjoint(numbers), "a call repeats the draws of the call before it"
    if all(t.randomness == "different" for t in stack if isinstance(t, Map)):
        assert len(set(numbers)) == len(numbers), "two samples or two steps have the same draw"
    earlier.update(numbers)


def check(program, stack, seed):
    """Calls the function twice, because the second call may use what the first has cached."""
    torch.manual_seed(seed)
    runner, plain_runner = Runner(program, is_oracle=False), Runner(program, is_oracle=True)
    tested, oracle, earlier_draws = runner, plain_runner, set()
    for transform in stack:
        tested, oracle = transform.tested(tested), transform.oracle(oracle)
    for _ in range(2):
        x, w, label = random_arguments(stack)
        if any(node.kind == "subclass_argument" for node in nodes_of(program)):
            w = steps.Tagged.of(w, 1.3)
        with fallback_on():
            # Some steps must loop, and say so. An operator that lacks a rule stays an error.
            warnings.filterwarnings("ignore", "There is a performance drop (?!.*batching rule)")
            got, draws = tested(x, w, label)
        want = oracle(x, w, label, draws.detach())
        assert_close(got.as_subclass(torch.Tensor), want.as_subclass(torch.Tensor), 1e-7)
        assert_close(runner.layers.state_dict(), plain_runner.layers.state_dict())
        assert runner.state.is_at_rest() and torch.is_grad_enabled()
        check_draws(draws, stack, earlier_draws)


def error_of(program, stack, seed):
    try:
        check(program, stack, seed)
    except Exception as error:
        return error
    return None


def shrink(program, stack, seed, error):
    """Drops steps and transforms for as long as the case fails with the same type of error."""
    cases = [(less, stack) for less in simpler(program)]
    cases += [(program, stack[:i] + stack[i + 1 :]) for i in range(len(stack)) if len(stack) > 1]
    for case in cases:
        if type(found := error_of(*case, seed)) is type(error):
            return shrink(*case, seed, found)
    return program, stack, error


def test_a_random_program(seed, fail):
    program, stack = random_case(seed)
    if error := error_of(program, stack, seed):
        program, stack, error = shrink(program, stack, seed, error)
        trace = "".join(traceback.format_exception(error))
        fail(f"Shrunk to {list(program)}\nunder, from the inside, {list(stack)}\n{trace}")


def test_the_slice_in_ci_has_every_kind_of_step():
    programs = [random_case(seed)[0] for seed in SEEDS_IN_CI]
    assert {node.kind for program in programs for node in nodes_of(program)} == set(steps.KINDS)


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(REAL_TOOLS, "checkpoint", lambda f, x, use_reentrant: f(x.detach()))
    faulty = Node("checkpoint", 1, ((Node("dense", 0, (), 2),),), 1)
    program = Node("dense", 0, (), 0), faulty
    stack = Derivative("grad", W), Map(3, (0, None, 0), None, "different")
    program, stack, error = shrink(program, stack, 0, error_of(program, stack, 0))
    assert isinstance(error, AssertionError)
    assert repr(program) == "(checkpoint(1, []),)" and stack == (Derivative("grad", W),)
