"""A compiled autograd.Function under a transform follows whatever its backward reads."""

import enum
import functools
import math
import operator
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.func import grad, jacfwd, jacrev, jvp, vmap

from helpers import compiling
from helpers.oracles import assert_close


class Way(enum.Enum):
    UP, DOWN = 2, 3


class PerThread(threading.local):
    slope = 2


class Settings:
    shared = 2

    def __init__(self):
        self.slope, self.way, self.flags, self.table, self.log = 2, Way.UP, {"a"}, {"a": 2}, []
        self.array, self.tensor, self.shape = np.array([2.0]), torch.tensor(2.0), torch.sin
        self.partial, self.layer = functools.partial(torch.mul, other=2), torch.nn.LeakyReLU(2)
        self.local, self.rows, self.scalar = PerThread(), [[1, 2, 3]], np.float64(2)
        self.scripted = torch.jit.CompilationUnit("def f(g):\n  return 2 * g\n").f

    @property
    def computed(self):
        return self.slope

    def method(self, g):
        return g * self.slope


def with_backward(rule):
    class Step(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x.sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])

        @staticmethod
        def backward(ctx, g):
            return rule(g) * ctx.saved_tensors[0].cos()

    return Step


def compiled(f, **options):
    torch._dynamo.reset()
    return torch.compile(f, backend="aot_eager", **options)


def setting(name, value):
    return lambda s: setattr(s, name, value)


#: A backward that reads the settings, and a change to them.
GUARDED = {
    "attribute": (lambda s: lambda g: g * math.sqrt(s.slope), setting("slope", 3)),
    "class attribute": (lambda s: lambda g: g * s.shared, setting("shared", 3)),
    "enum": (lambda s: lambda g: g * s.way.value, setting("way", Way.DOWN)),
    "set": (lambda s: lambda g: -g if "b" in s.flags else g, lambda s: s.flags.add("b")),
    "key": (
        lambda s: lambda g: g * s.table.get("b", 1),
        lambda s: s.table.update(b=s.table.pop("a")),
    ),
    "value": (lambda s: lambda g: g * s.table["a"], lambda s: s.table.update(a=3)),
    "function": (lambda s: lambda g: s.shape(g), setting("shape", F.softsign)),
    "method": (lambda s: s.method, setting("slope", 3)),
    "partial": (lambda s: s.partial, lambda s: s.partial.keywords.update(other=3)),
    "thread": (lambda s: lambda g: g * s.local.slope, lambda s: setattr(s.local, "slope", 3)),
    "list": (lambda s: lambda g: g * torch.tensor(s.rows).sum(0), lambda s: s.rows[0].reverse()),
    "scripted": (lambda s: lambda g: s.scripted(g), setting("scripted", torch.neg)),
}
UNGUARDED = {
    "array": (lambda s: lambda g: g * float(s.array[0]), lambda s: s.array.fill(3)),
    "array's method": (lambda s: lambda g: g * s.array.mean(), lambda s: s.array.fill(3)),
    "scalar's method": (lambda s: lambda g: g * s.scalar.item(), setting("scalar", np.float64(3))),
    "tensor": (lambda s: lambda g: g * s.tensor, setting("tensor", torch.tensor(3.0))),
    "property": (lambda s: lambda g: g * s.computed, setting("slope", 3)),
    "getattr": (lambda s: lambda g: g * getattr(s, "slope", 1), setting("slope", 3)),
    "module": (lambda s: lambda g: s.layer(-g), lambda s: setattr(s.layer, "negative_slope", 3)),
}


@pytest.mark.parametrize("case", GUARDED | UNGUARDED)
def test_a_change_is_followed(case):
    (make, change), settings = (GUARDED | UNGUARDED)[case], Settings()
    rule, x = make(settings), torch.randn(3)
    step = with_backward(rule)
    f = compiled(grad(lambda x: step.apply(x).sum()), fullgraph=case in GUARDED)
    before = f(x)
    change(settings)
    assert not torch.equal(f(x), before)
    assert_close(f(x), rule(torch.ones(3)) * x.cos())


def test_nothing_is_compiled_again_without_a_change():
    step = with_backward(Settings().method)
    step.backward = staticmethod(once_differentiable(step.backward))
    f, x = compiled(vmap(grad(lambda x: step.apply(x))), fullgraph=True), torch.randn(3)
    f(x)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_close(f(x), 2 * x.cos())


def test_a_backward_that_is_replaced():
    step, x = with_backward(torch.neg), torch.randn(3)
    f = compiled(vmap(grad(lambda x: step.apply(x))), fullgraph=True)
    f(x)
    step.backward = staticmethod(lambda ctx, g: 5 * g)
    assert_close(f(x), torch.full((3,), 5.0))


def test_a_backward_with_a_side_effect_runs_each_time_or_is_refused():
    state = types.SimpleNamespace(log=[])
    step, x = with_backward(lambda g: state.log.append(1) or g), torch.randn(3)
    slope = grad(lambda x: step.apply(x).sum())
    with pytest.raises(RuntimeError, match=r"Step cannot be compiled .* `state\.log`"):
        compiled(slope, fullgraph=True)(x)
    f = compiled(slope)
    f(x), f(x)
    assert state.log == [1, 1]


def by_alias(log):
    log += [1]


def by_slice(log):
    log[:0] = [1]


@pytest.mark.parametrize(
    "write", [by_alias, by_slice, lambda log: log.append(1), lambda log: operator.iadd(log, [1])]
)
def test_a_list_that_is_passed_on_is_written_once_for_each_call(write):
    log = []
    step = with_backward(lambda g: (write(log), g)[1])
    f = compiled(grad(lambda x: step.apply(x).sum()))
    f(torch.randn(3)), f(torch.randn(3))
    assert log == [1, 1]


GLOBAL = Settings()


def by_global(g):
    return g * GLOBAL.tensor * GLOBAL.slope


def test_a_captured_tensor_is_followed_in_one_graph():
    step, x = with_backward(by_global), torch.randn(3)
    f = compiled(grad(lambda x: step.apply(x + 0).sum()), fullgraph=True)
    for GLOBAL.slope, GLOBAL.tensor in (2, torch.tensor(2.0)), (3, torch.tensor(4.0)):
        assert_close(f(x), by_global(x.cos()))


def test_the_gradient_through_a_captured_tensor_is_differentiated_or_refused():
    step, x = with_backward(by_global), torch.randn(3, requires_grad=True)
    slope = grad(lambda x: (step.apply(x + 0) + x**3).sum())
    assert_close(torch.autograd.grad(compiled(slope)(x).sum(), x)[0], 6 * x - by_global(x.sin()))
    found = compiled(slope, fullgraph=True)(x)
    assert_close(found, slope(x))
    with pytest.raises(RuntimeError, match="Step cannot be differentiated again"):
        found.sum().backward()


SLOPE = [3.0]


class Rounded(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return SLOPE[0] * g

    @staticmethod
    def jvp(ctx, t):
        return SLOPE[0] * t


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: vmap(grad(f)),
        lambda f: lambda x: jvp(f, (x,), (torch.ones_like(x),))[1],
        lambda f: lambda x: jacfwd(f)(x).sum(0),
        lambda f: lambda x: jacrev(f)(x).sum(0),
    ],
)
def test_a_function_keeps_its_own_derivatives(transform):
    f, x = compiling.compiled(transform(lambda x: Rounded.apply(x))), torch.randn(3)
    for SLOPE[0] in 2.0, 3.0:
        assert_close(f(x), torch.full((3,), SLOPE[0]))


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


@torch.library.custom_op("compiled_forward_mode::cubed", mutates_args=())
def cubed(x: torch.Tensor) -> torch.Tensor:
    return x**3


cubed.register_fake(torch.empty_like)
cubed.register_vmap(lambda info, dims, x: (cubed(x), dims[0]))
cubed.register_autograd(
    Cubed.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def slope(f):
    return lambda x: jvp(f, (x,), (torch.ones_like(x),))[1]


#: Derivatives of an elementwise function, each with its order.
FORWARD = {
    "jvp": (slope, 1),
    "vmap jvp": (lambda f: vmap(slope(f)), 1),
    "jacfwd": (lambda f: lambda x: jacfwd(f)(x).diag(), 1),
    "hessian": (lambda f: lambda x: torch.func.hessian(lambda x: f(x).sum())(x).diag(), 2),
    "jvp jvp": (lambda f: slope(slope(f)), 2),
    "grad jvp": (lambda f: grad(lambda x: slope(f)(x).sum()), 2),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("cube", [lambda x: Cubed.apply(x), cubed], ids=["Function", "operator"])
@pytest.mark.parametrize(("transform", "order"), FORWARD.values(), ids=FORWARD)
def test_forward_mode_from_a_backward_alone(transform, order, cube, backend):
    x = torch.randn(3)
    got = compiling.compiled(transform(lambda x: cube(x) + x.exp()), backend=backend)(x)
    assert_close(got, (3 * x**2 if order == 1 else 6 * x) + x.exp())


def test_an_operator_in_a_compiled_dual_level():
    def f(x):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(x, torch.ones_like(x))
            return forward_ad.unpack_dual(cubed(x) + x.exp()).tangent

    x = torch.randn(3)
    assert_close(compiling.compiled(f)(x), 3 * x**2 + x.exp())


def test_an_operator_in_an_exported_jvp():
    class Slope(torch.nn.Module):
        def forward(self, x):
            return slope(lambda x: cubed(x) + x.exp())(x)

    program, x = torch.export.export(Slope(), (torch.randn(3),), strict=True), torch.randn(3)
    assert_close(program.module()(x), 3 * x**2 + x.exp())
