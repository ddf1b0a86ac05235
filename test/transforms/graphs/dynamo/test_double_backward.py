"""A gradient taken through compiled code with create_graph=True, and then differentiated."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.autograd import functional
from torch.func import functional_call

from helpers.oracles import assert_close
from helpers.programs import mlp

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using backward.. with create_graph", "ignore:The .grad"
)


def compiled(f, backend="aot_eager"):
    torch._dynamo.reset()
    return torch.compile(f, backend=backend)


def energy(w, x):
    return (x @ w).tanh().sum()


def slope(y, x, create_graph=True):
    return torch.autograd.grad(y, x, create_graph=create_graph)[0]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


def by_backward(w, x):
    x.grad = None
    energy(w, x).backward(create_graph=True, inputs=[x])
    return x.grad


FORCES = {
    "grad": lambda w, x: torch.autograd.grad(energy(w, x), x, create_graph=True)[0],
    "by position": lambda w, x: torch.autograd.grad(energy(w, x), x, None, True, True)[0],
    "in a helper": lambda w, x: slope(energy(w, x), x),
    "twice": lambda w, x: slope(slope(energy(w, x), x).sin().sum(), x),
    "backward": by_backward,
    "function": lambda w, x: slope(energy(w, Cube.apply(x)), x),
    "jacobian": lambda w, x: functional.jacobian(lambda x: energy(w, x), x, create_graph=True),
    "hessian": lambda w, x: functional.hessian(lambda x: energy(w, x), x) * w.sum(),
    "hvp": lambda w, x: functional.hvp(lambda x: energy(w, x), x, x, True)[1],
}


@pytest.mark.parametrize("way", FORCES)
def test_a_loss_on_forces(way):
    def loss(w, x):
        return FORCES[way](w, x).square().sum() + energy(w, x)

    w, x = torch.randn(2, 4, requires_grad=True), torch.randn(3, 2, requires_grad=True)
    assert_close(*(torch.autograd.grad(f(w, x), (w, x)) for f in (compiled(loss), loss)))


def test_only_the_graph_that_is_differentiated_twice_stays_uncompiled():
    def forces(w, x, training):
        return slope(energy(w, x), x, training)

    w, x = torch.randn(2, 4, requires_grad=True), torch.randn(3, 2, requires_grad=True)
    f = compiled(forces, counter := CompileCounterWithBackend("aot_eager"))
    assert_close(f(w, x, False), forces(w, x, False))
    assert counter.frame_count == 1
    assert_close(*(torch.autograd.grad(g(w, x, True).sum(), w) for g in (f, forces)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("target", ["w", "x", "inner"])
def test_a_gradient_that_is_taken_outside_refuses_a_second_derivative(target):
    w, x = torch.randn(2, 4, requires_grad=True), torch.randn(3, 2, requires_grad=True)
    inner = 2 * x
    y = compiled(lambda w, x: energy(w + 1, x + 1))(w, inner + 0)
    force = slope(y, x)
    assert_close(force, slope(energy(w + 1, 2 * x + 1), x))
    with pytest.raises(RuntimeError, match=r"does not .*support double backward"):
        torch.autograd.grad(force.square().sum() + y, {"w": w, "x": x, "inner": inner}[target])


def test_a_linear_graph_needs_no_second_derivative():
    x = torch.randn(3, requires_grad=True)
    force = slope(compiled(lambda y: (2 * y).sum())(x.sin()), x)
    assert_close(slope(force.sum(), x), -2 * x.sin())


HEADS = {
    "hinge": lambda y, labels: (1 - y * labels).relu().sum(),
    "absolute": lambda y, labels: (y - labels).abs().mean(),
    "largest": lambda y, labels: y.max(0).values @ labels[0],
}


@pytest.mark.parametrize("head", HEADS)
def test_a_piecewise_linear_graph_needs_no_second_derivative(head):
    x, labels = torch.randn(3, 2, requires_grad=True), torch.randn(3, 2)
    forces = (slope(f(x.sin(), labels), x) for f in (compiled(HEADS[head]), HEADS[head]))
    assert_close(*(slope(force.square().sum(), x) for force in forces))


def written_in_place(x, y):
    ones = torch.ones(3)
    ones[:2] = y[:2]
    return x * ones


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: x.relu() * (y + 1),
        lambda x, y: 1 / (x + y),
        lambda x, y: (z := x + y) * z,
        lambda x, y: torch.vmap(torch.sin)(x + y),
        lambda x, y: (x + 1j * y).abs(),
        written_in_place,
    ],
)
def test_a_graph_with_a_second_derivative_is_not_taken_for_linear(f):
    x, y = (torch.randn(3, requires_grad=True) for _ in range(2))
    loss = compiled(lambda x, y: f(x, y).sum())(x, y)
    with pytest.raises(RuntimeError, match=r"does not .*support double backward"):
        slope(slope(loss, x).sum() + loss, y)


def test_an_inner_loop_of_gradient_steps():
    net, x = mlp(), torch.randn(4, 3)

    def adapted_loss(x):
        weights = dict(net.named_parameters())
        for _ in range(2):
            loss = functional_call(net, weights, x).square().mean()
            steps = torch.autograd.grad(loss, [*weights.values()], create_graph=True)
            weights = {k: weights[k] - step / 9 for k, step in zip(weights, steps, strict=True)}
        return functional_call(net, weights, x).square().mean()

    losses = (f(x) for f in (compiled(adapted_loss), adapted_loss))
    assert_close(*(torch.autograd.grad(loss, [*net.parameters()]) for loss in losses))


def test_a_training_step_compiles_nothing_of_its_backward_pass():
    w, x = torch.randn(2, 4, requires_grad=True), torch.randn(3, 2)
    step = compiled(lambda: energy(w, x).backward())
    counters.clear()
    step()
    assert_close(w.grad, torch.autograd.grad(energy(w, x), w)[0])
    assert sum(counters["graph_break"].values()) <= 1
