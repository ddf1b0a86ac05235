"""clipped_grad equals a loop for each way of using a weight, and keeps factors where it can."""

import logging

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.utils._pytree import tree_map

from helpers.clipping import CASES, FACTORED, WRITTEN_OUT, clipped_by_loop, of_matrix
from helpers.oracles import assert_close
from helpers.programs import fallback_on
from torch_batchrules import clipped_grad
from torch_batchrules.transforms.autograd import deferred_gradients


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "torch.func.factors")
    return caplog


@pytest.mark.parametrize("defers", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_it_equals_a_loop(name, defers, monkeypatch):
    monkeypatch.setattr(deferred_gradients, "enabled", defers)
    loss, weights, batch = CASES[name]()
    norms = clipped_by_loop(loss, 1, weights, batch)[1]
    bound = float(norms.median())
    with fallback_on(quiet=name == "branches"):
        total, details = clipped_grad(loss, bound, return_details=True)(weights, batch)
    assert_close(total, clipped_by_loop(loss, bound, weights, batch)[0])
    assert_close(details.norms, norms)


@pytest.mark.parametrize("name", CASES)
def test_the_log_says_which_matrices_stay_in_factors(name, log):
    loss, weights, batch = CASES[name]()
    with fallback_on(quiet=name == "branches"):
        clipped_grad(loss, 1.0)(weights, batch)
    verdicts = [line for line in log.messages if "gradient of" in line and "bias" not in line]
    assert verdicts
    assert all("stays in factors" in line for line in verdicts) == (name in FACTORED), verdicts


def test_the_log_names_the_line_that_prevents_factors(log):
    loss, weights, batch = WRITTEN_OUT["weight decay"]()
    clipped_grad(loss, 1.0)(weights, batch)
    place = WRITTEN_OUT["weight decay"].__code__
    assert f"{place.co_filename}:{place.co_firstlineno} uses it in Pow" in log.text


@pytest.mark.parametrize("name", CASES)
def test_an_empty_batch_gives_zeros(name):
    loss, weights, batch = CASES[name]()
    total, details = clipped_grad(loss, 1.0, return_details=True)(weights, batch[:0])
    assert_close(total, tree_map(torch.zeros_like, weights))
    assert details.losses.shape == details.norms.shape == (0,)


@pytest.mark.parametrize("name", ["linear", "tied", "conv2d", "gru", "attention", "checkpoint"])
def test_under_autocast(name):
    loss, weights, batch = CASES[name]()
    weights, batch = tree_map(lambda x: x.float() if x.is_floating_point() else x, (weights, batch))
    torch.set_default_dtype(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = (
            clipped_grad(loss, 0.5)(weights, batch),
            clipped_by_loop(loss, 0.5, weights, batch),
        )
    assert_close(got, want[0], 2e-2)


def test_inside_other_transforms():
    loss, weight, batch = of_matrix(lambda w, x: x @ w)
    step, along = clipped_grad(loss, 20.0), torch.randn_like(weight)

    def by_loop(w):
        return clipped_by_loop(loss, 20.0, w, batch)[0]

    members = torch.stack([weight, 2 * weight])
    assert_close(vmap(step, (0, None))(members, batch), torch.stack([*map(by_loop, members)]))
    slope = (by_loop(weight + 1e-6 * along) - by_loop(weight - 1e-6 * along)) / 2e-6
    assert_close(jvp(lambda w: step(w, batch), (weight,), (along,))[1], slope, 1e-6)
    found = grad(lambda w: step(w, batch).sum())(weight)
    assert_close((found * along).sum(), slope.sum(), 1e-6)
