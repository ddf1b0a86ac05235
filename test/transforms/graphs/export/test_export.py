"""torch.export of the transforms, strict and not."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, vjp, vmap

from helpers.oracles import assert_close
from helpers.programs import mlp


def by_vjp(f):
    return lambda x: vjp(f, x)[1](torch.ones(()))[0]


@pytest.mark.parametrize(
    ("transform", "strict"),
    [*itertools.product([grad, jacrev, hessian], [False, True]), (jacfwd, True), (by_vjp, True)],
)
def test_export(transform, strict):
    class Slopes(nn.Linear):
        def forward(self, x):
            slope = transform(lambda x: F.linear(x, self.weight).sin().sum())
            with torch.no_grad():
                shift = self.bias.sum()
            return vmap(slope)(x.cos()) + shift, slope(x[0]) * self.bias[0]

    net, (x, y) = Slopes(3, 2), torch.randn(2, 4, 3)
    program = torch.export.export(net, (x,), strict=strict)
    for module in program.module(), program.run_decompositions().module():
        assert {type(result) for result in module(y)} == {torch.Tensor}
        assert_close(module(y), net(y))


def test_strict_export_of_per_sample_gradients_with_any_batch_size():
    class PerSample(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            weights = {name: p.detach() for name, p in self.net.named_parameters()}
            loss = lambda p, x: functional_call(self.net, p, x).sin().sum()  # noqa: E731
            return vmap(grad(loss), (None, 0))(weights, x)

    net, x, sizes = PerSample(), torch.randn(7, 3), [{0: torch.export.Dim.AUTO}]
    if torch.__version__ < "2.7":
        with pytest.raises(RuntimeError, match="ignores the weights"):
            torch.export.export(net, (x[:4],), dynamic_shapes=sizes, strict=True)
        return
    program = torch.export.export(net, (x[:4],), dynamic_shapes=sizes, strict=True)
    assert_close(program.module()(x), net(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_gradient_trains_as_the_module_does(strict):
    class Force(nn.Linear):
        def forward(self, x):
            def potential(x):
                with torch.no_grad():
                    scale = F.linear(x, self.weight).mul_(self.bias)
                return (scale * F.linear(x, self.weight, self.bias).sin()).sum()

            return grad(potential)(x)

    net, x = Force(3, 2), torch.randn(4, 3)
    modules = torch.export.export(net, (x,), strict=strict).module(), net
    assert_close(*(torch.autograd.grad(m(x).square().sum(), (m.weight, m.bias)) for m in modules))


def test_a_direct_call_of_vjp_is_refused_unless_the_export_is_strict():
    class Pullback(torch.nn.Module):
        def forward(self, x):
            return torch.func.vjp(torch.sin, x)[1](x)[0]

    x = torch.randn(3)
    with pytest.raises(RuntimeError, match="direct call of vjp"):
        torch.export.export(Pullback(), (x,), strict=False)
    assert_close(torch.export.export(Pullback(), (x,), strict=True).module()(x), x * x.cos())
