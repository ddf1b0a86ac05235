"""What the tests of whole programs share."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call

from helpers.oracles import Case

FIRST = ["vmap", "vjp", "jvp", "vmap vjp", "vjp vmap", "vmap jvp", "jvp vmap", "vmap vmap vjp"]
SECOND = [
    "vjp vjp",
    "jvp vjp",
    "vjp jvp",
    "jvp jvp",
    "vmap jvp vjp",
    "vjp vmap vjp",
    "jvp vmap jvp",
]

first_order = pytest.mark.parametrize("stack", FIRST)
two_orders = pytest.mark.parametrize("stack", FIRST + SECOND)


def check(stack, f, *makers, oracle=None, tol=1e-9):
    """Against loops of plain autograd, with three choices of what is mapped and differentiated."""
    for seed in range(3):
        Case.of(f, *makers, oracle=oracle).under(stack, seed).check(tol)


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def with_weights(net):
    """The net as a function of an input and its parameters, and a maker for each of those."""
    params = dict(net.named_parameters())

    def f(x, *values):
        return functional_call(net, dict(zip(params, values, strict=True)), (x,))

    return f, [lambda p=p: torch.randn_like(p) for p in params.values()]


def is_plain(tensor):
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


class Counted:
    def __init__(self, f):
        self.f, self.calls = f, 0

    def __call__(self, *args):
        self.calls += 1
        return self.f(*args)


@contextlib.contextmanager
def fallback_on(quiet=True):
    """With so few samples, a split is nearly a loop. A missing rule is still an error."""
    torch._C._functorch._set_vmap_fallback_enabled(True)
    try:
        with warnings.catch_warnings():
            if quiet:
                warnings.filterwarnings("ignore", "There is a performance drop .* run apart")
            yield
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(False)
