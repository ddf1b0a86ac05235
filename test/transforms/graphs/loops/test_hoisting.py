"""What leaves a compiled loop: the work that no step changes, and the weights' gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch.func import grad, vmap

from helpers.compiling import compiled
from helpers.loops import PYTHON, TORCH
from helpers.oracles import assert_close, loop, plain_grad
from torch_batchrules.transforms.graphs.inductor.backend import below_transforms
from torch_batchrules.transforms.graphs.loops import hoisting, programs
from torch_batchrules.transforms.graphs.nodes import tensors_of

pytestmark = pytest.mark.usefixtures("loops_in_python")
SAMPLES, WIDTH = 3, 32

CELLS = {
    "plain": lambda w, h, x: h @ w + x,
    "tied and sliced": lambda w, h, x: F.linear(h, w) - torch.cat([x @ w[:, :9], w[9:] @ h]),
    "normalised": lambda w, h, x: (w / w.norm()).T @ h + x,
}


def loss(f, cell, w, xs):
    return f.scan(lambda h, x: (cell(w, h, x).tanh(),) * 2, torch.ones(WIDTH), xs)[1].sin().sum()


def largest_tensor(graphs):
    return max(x.numel() for graph in graphs for node in graph.nodes for x in tensors_of(node))


@pytest.fixture
def steps(monkeypatch):
    """The graphs of the steps that the test's loops get."""
    monkeypatch.setattr(programs, "by_name", {})
    return lambda: [program.step for program in programs.by_name.values()]


@pytest.mark.parametrize("name,enabled", [*((name, True) for name in CELLS), ("plain", False)])
def test_no_step_makes_a_per_sample_gradient(name, enabled, steps, monkeypatch):
    monkeypatch.setattr(hoisting, "enabled", enabled)
    w, xs, cell = torch.randn(WIDTH, WIDTH) / 5, torch.randn(SAMPLES, 4, WIDTH), CELLS[name]
    got = compiled(vmap(grad(lambda w, xs: loss(TORCH, cell, w, xs)), (None, 0)))(w, xs)
    assert_close(got, loop(plain_grad(lambda w, xs: loss(PYTHON, cell, w, xs)), (None, 0))(w, xs))
    assert (largest_tensor(steps()) <= w.numel()) == enabled


@pytest.mark.parametrize("requires_grad", [False, True])
def test_clipping_stays_in_factors(requires_grad, steps):
    def clipped(f, vmap, grad, w, xs):
        grads = vmap(grad(lambda w, xs: loss(f, CELLS["plain"], w, xs)), (None, 0))(w, xs)
        return torch.tensordot(1 / grads.flatten(1).norm(dim=1).clamp(min=1), grads, 1)

    def keep(module, inputs):
        graphs.append(module.graph)
        return module

    graphs, xs = [], torch.randn(8, 2, WIDTH)
    w = (torch.randn(WIDTH, WIDTH) / 5).requires_grad_(requires_grad)
    backend = below_transforms(aot_autograd(fw_compiler=keep))
    got = compiled(lambda w, xs: clipped(TORCH, vmap, grad, w, xs), backend)(w, xs)
    assert_close(got, clipped(PYTHON, loop, plain_grad, w, xs))
    assert largest_tensor([*graphs, *steps()]) < len(xs) * w.numel()


def test_the_graphs_do_not_grow_with_the_length(steps):
    def count(module, inputs):
        counts.append(len(module.graph.nodes))
        return module

    counts, w = [], torch.randn(WIDTH, WIDTH)
    for length in 3, 30:
        gradient = grad(lambda w, xs: loss(TORCH, CELLS["plain"], w, xs))
        compiled(gradient, below_transforms(count))(w, torch.randn(length, WIDTH))
    assert counts[0] == counts[1] and len(steps()) == 2
