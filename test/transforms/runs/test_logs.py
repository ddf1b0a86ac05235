"""The log says how often vmap ran its function, and which operators looped."""

import inspect
import logging
import warnings

import pytest
import torch
from torch.func import vmap

from helpers.programs import fallback_on


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "torch.func")
    return caplog


def test_runs_and_their_cause(log):
    def branching(x):
        return x if x > 0 else -x

    vmap(torch.sin)(torch.ones(3))
    assert not log.messages
    vmap(branching)(torch.tensor([1.0, 2, 3, -4]))
    assert "vmap ran branching 2 times for 4 samples" in log.text
    assert f"{__file__}:{branching.__code__.co_firstlineno + 1}: a value was read" in log.text


def test_each_loop_of_an_operator(log):
    library = torch.library.Library("logs_test", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    warnings.filterwarnings("ignore", "There is a performance drop")
    with fallback_on():
        for _ in range(2):
            line = inspect.currentframe().f_lineno + 1
            vmap(torch.ops.logs_test.twice)(torch.ones(3))
    assert [f"{__file__}:{line}" in m and "logs_test::twice" in m for m in log.messages] == [
        True
    ] * 2
