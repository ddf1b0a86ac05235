"""The compilers know functions by identity, and must take the hooked ones as they do stock's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, vmap
from torch.utils.checkpoint import checkpoint

from helpers.oracles import assert_close, run_python


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g


twice = Twice.apply


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.register_buffer("offset", torch.ones(3))

    def __getattr__(self, name):
        return super().__getattr__(name)

    def forward(self, x):
        x = checkpoint(self.linear, twice(x) + self.offset, use_reentrant=False)
        noise = torch.empty(3).uniform_() * 0
        return F.normalize(self.norm(Twice.apply(x))) * x.requires_grad + noise


def compiled(f, **options):
    torch._dynamo.reset()
    return torch.compile(f, backend="aot_eager", **options)


def test_a_model_is_one_graph():
    net, x = Everything(), torch.randn(4, 3, requires_grad=True)
    twin = copy.deepcopy(net)
    ys = compiled(net, fullgraph=True)(x), twin(x)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in ys), 1e-5)
    assert_close(net.state_dict(), twin.state_dict(), 1e-6)


@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd, hessian, lambda f: vmap(grad(f))])
def test_a_transform_is_one_graph(transform):
    net, x = Everything().requires_grad_(False), torch.randn(2, 3)
    weights = dict(net.linear.named_parameters())
    f = transform(lambda x: (functional_call(net.linear, weights, x) * net.offset).sin().sum())
    with torch.no_grad():
        assert_close(compiled(f, fullgraph=True)(x), f(x), 1e-5)


def test_a_training_step_with_a_break():
    net, x = nn.Linear(3, 2), torch.randn(4, 3)
    compiled(lambda x: net(x).sum().backward())(x)
    assert_close(net.bias.grad, torch.tensor([4.0, 4]))


def test_fx_and_export():
    net, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), torch.randn(4, 3)
    traced = torch.fx.symbolic_trace(lambda x: F.normalize(x))
    assert F.normalize in [node.target for node in traced.graph.nodes]
    assert_close(torch.export.export(net, (x,)).module()(x), net(x), 1e-6)


def test_dynamo_may_have_been_used_before_the_import():
    script = """
import torch, torch.nn.functional as F
f = lambda x: F.normalize(torch.func.jacfwd(torch.sin)(x))
torch.compile(f, backend="eager", fullgraph=True)(torch.ones(2))
import torch_batchrules
torch._dynamo.reset()
print(torch.compile(f, backend="eager", fullgraph=True)(torch.ones(2)).sum().item())
"""
    assert run_python("-c", script) == "2.0\n"
