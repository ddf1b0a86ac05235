"""Where nearly all samples run apart, vmap may loop over plain calls. That changes no result."""

import copy

import pytest
import torch
from torch import nn
from torch.func import grad, vmap

from helpers.oracles import assert_close, loop
from helpers.programs import is_plain
from torch_batchrules.transforms.runs import plain_loop

pytestmark = pytest.mark.usefixtures("loops")


def scaled(w, sample):
    x = sample["x"]
    return {"y": (w * x * x[0].item()).sin(), "w": w, "name": "same"}


def test_it_agrees_with_runs(monkeypatch):
    def total(w, xs):
        dims = {"y": 1, "w": None, "name": None}
        found = vmap(scaled, (None, 1), dims)(w, {"x": xs})
        return found["y"].square().sum(), (found["y"], found["w"])

    def everything():
        return grad(total, (0, 1), True)(w, xs), vmap(total, (None, 0))(w, xs.expand(2, 3, 20))

    w, xs = torch.randn(3), torch.randn(3, 20)
    got = everything()
    monkeypatch.setattr(plain_loop, "enabled", False)
    assert_close(got, everything())


def test_it_is_taken_after_one_run():
    seen = []
    vmap(lambda x: seen.append(is_plain(x)) or x * x.item())(torch.randn(20))
    assert seen == [False] + [True] * 20


@pytest.mark.parametrize("effect", ["draw", "statistics", "write", "backward"])
def test_it_is_not_taken_after_a_run_with_effects(effect):
    def f(norm, x):
        seen.append(is_plain(x))
        match effect:
            case "draw":
                torch.rand(())
            case "statistics":
                norm(x)
            case "write":
                x.add_(1)
            case "backward":
                (norm.weight * x).sum().backward()
        return x * x.sum().item()

    seen, norm, xs = [], nn.BatchNorm1d(2), torch.randn(20, 3, 2)
    norm.weight.grad = torch.zeros(2)
    twin, others = copy.deepcopy(norm), xs.clone()
    twin.weight.grad = torch.zeros(2)
    got = vmap(f, (None, 0), randomness="different")(norm, xs)
    assert not any(seen)
    assert_close(got, loop(f, (None, 0))(twin, others))
    assert_close(
        (xs, norm.state_dict(), norm.weight.grad), (others, twin.state_dict(), twin.weight.grad)
    )
