"""laplacian as a transform: its arguments, its place among the others, and Python's features."""

import copy
import logging
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from helpers.compiling import compiled
from helpers.laplacians import check, dense_laplacian
from helpers.oracles import loop
from torch_batchrules import laplacian, laplacian_grad_and_value


def network(w, x):
    """Layers on each particle and on each pair, a pooling and a determinant."""
    apart = x[:, None] - x[None]
    pairs = (apart.square().sum(-1, keepdim=True) + 1).sqrt().mean(1)
    return torch.linalg.slogdet((x @ w + pairs).tanh()).logabsdet


def weight_and_walkers(count=4):
    return torch.randn(2, 3), torch.randn(count, 3, 2)


def test_a_closed_form():
    x = torch.randn(3)
    trace, gradient, value = laplacian_grad_and_value(lambda x: (-x @ x).exp())(x)
    assert_close(value, (-x @ x).exp())
    assert_close(gradient, -2 * x * value)
    assert_close(trace, (4 * x @ x - 6) * value)


def test_trees_and_argnums():
    def f(a, scale, b, *, power):
        return {"y": (a["u"] * b).pow(power) * scale, "z": [a["v"].sin().sum() * b[0]]}

    a, b = {"u": torch.randn(2), "v": torch.randn(3, 1)}, torch.randn(2)
    want = dense_laplacian(lambda u, v, b: f({"u": u, "v": v}, 2, b, power=3))(a["u"], a["v"], b)
    trace, gradient, value = laplacian_grad_and_value(f, (0, -1))(a, 2, b, power=3)
    assert_close(trace, want)
    assert_close(gradient, jacrev(lambda a, b: f(a, 2, b, power=3), (0, 1))(a, b))
    assert_close(value, f(a, 2, b, power=3))
    only_b = dense_laplacian(lambda b: f(a, 2, b, power=3))(b)
    assert_close(laplacian(f, 2)(a, 2, b, power=3), only_b)


def test_aux():
    def f(x):
        return x.exp(), {"twice": 2 * x, "name": "exp"}

    x = torch.randn(3)
    trace, aux = laplacian(f, has_aux=True)(x)
    assert_close((trace, aux["twice"]), (x.exp(), 2 * x))
    assert aux["name"] == "exp"
    assert not aux["twice"].requires_grad
    _, _, (value, aux) = laplacian_grad_and_value(f, has_aux=True)(x)
    assert_close((value, aux["twice"]), (x.exp(), 2 * x))


def test_results_that_are_constant_linear_or_empty():
    weight = nn.Parameter(torch.ones(2))
    f = laplacian_grad_and_value(lambda x, e: (weight, x, 3 * x, x[:0], e.exp()), (0, 1))
    x, e = torch.randn(2), torch.randn(0, 2)
    traces, gradients, values = f(x, e)
    assert_close(traces, tuple(map(torch.zeros_like, values)))
    assert_close([g[0] for g in gradients[:3]], [k * torch.eye(2) for k in (0, 1, 3)])
    assert gradients[4][1].shape == (0, 2, 0, 2)
    assert_close(laplacian(lambda e: e.exp().sum())(e), torch.zeros(()))


def test_results_can_be_written_to_and_have_no_history():
    x = torch.randn(3)
    found = laplacian_grad_and_value(lambda x: (y := x.sum().exp().expand(2), y))(x)[:2]
    before = copy.deepcopy(found)
    for y in (*found[0], *found[1]):
        assert not y.requires_grad
        y.add_(1)
    assert_close(found, tuple(tuple(y + 1 for y in part) for part in before))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_narrow_dtype_is_kept(dtype):
    x = torch.rand(())
    found = laplacian(lambda x: (x * 2.5).sin() / 3)(x.to(dtype))
    assert_close(found, (-6.25 * (x * 2.5).sin() / 3).to(dtype), rtol=0.03, atol=0.03)


def test_a_scalar_beyond_the_range_of_float16():
    x = torch.tensor([1e-3, 2e-3], dtype=torch.float16)
    gradient = laplacian_grad_and_value(lambda x: (x * x * 1e5).sum())(x)[1]
    assert_close(gradient, 2e5 * x.float(), rtol=1e-2, atol=0, check_dtype=False)


@pytest.mark.parametrize("first", [lambda x: x * 0.01, lambda x: x.sum() * 0.004])
def test_factors_whose_product_is_beyond_the_range_of_float16(first):
    def f(x):
        return (first(x).sin() * 1e5 * 1e-3).sin().sum()

    x = torch.tensor([[0.3, 0.5]], dtype=torch.float16)
    want = torch.autograd.functional.hessian(f, x[0].double()).trace()
    assert_close(torch.vmap(laplacian(f))(x)[0], want, rtol=2e-2, atol=0, check_dtype=False)


def test_a_sum_in_float16_with_a_term_whose_factor_is_tiny():
    def f(x):
        return ((x * 1e-4 + (x * 3e4).cumsum(0) * 2e-8) * 1e3).sin().sum()

    x = torch.tensor([0.3, 0.5], dtype=torch.float16)
    want = torch.autograd.functional.hessian(f, x.double()).trace()
    assert_close(laplacian(f)(x), want, rtol=2e-2, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x.tanh() * 300).logsumexp(0),
        lambda x: (x * 300).tanh().sum() + x.sin().sum(),
        lambda x: nn.functional.layer_norm(x * 300, (4,))[:3].sum(),
        lambda x: nn.functional.layer_norm(x * 1e-3, (4,))[:3].sum(),
        lambda x: nn.functional.softplus(x * 400).sum() / 400 + x.square().sum(),
        lambda x: (x * 512).sin().var() * 1e-3,
        lambda x: (x * 512).sin().cumprod(0).sum() * 1e-3,
        lambda x: torch.cat([x * 400, x.new_ones(1)]).norm(),
        lambda x: ((x * 400).view(2, 2) @ (x * 0.01).view(2, 2)).sum(),
        lambda x: torch.conv1d(x.view(1, 1, 4) * 400, x[:2].view(1, 1, 2) * 0.01).sum(),
    ],
)
def test_a_jacobian_whose_square_is_beyond_the_range_of_float16(f):
    x = torch.tensor([0.3, -0.7, 0.9, 0.5], dtype=torch.float16)
    trace = torch.autograd.functional.hessian(f, x.double()).trace()
    gradient = torch.autograd.functional.jacobian(f, x.double())
    for got, want in zip(laplacian_grad_and_value(f)(x), (trace, gradient), strict=False):
        assert got.dtype == torch.float16
        assert (got - want).abs().max() <= 0.03 * want.abs().max()


def test_arguments_of_different_dtypes():
    x, y = torch.randn(3), torch.randn(3, dtype=torch.float32)
    check(lambda x, y: ((x * y).sin(), y.cos() * x.float()), x, y, tolerance=1e-5)


@pytest.mark.parametrize(
    "f, args, options, message",
    [
        (torch.sin, (torch.arange(3),), {}, "real floating point tensors, got torch.int64"),
        (torch.sin, (torch.ones(2) * 1j,), {}, "real floating point tensors, got torch.complex"),
        (math.sin, (1.0,), {}, "got <class 'float'>"),
        (torch.sin, ([],), {}, "at least one tensor"),
        (torch.sin, (torch.eye(2, device="cpu").to_sparse(),), {}, "only dense tensors"),
        (torch.argmax, (torch.ones(2),), {}, "the result of func .* got torch.int64"),
        (torch.sin, (torch.ones(2),), {"argnums": 1}, "Got argnum=1"),
        (torch.sin, (torch.ones(2),), {"argnums": (0, -1)}, "must be unique"),
        (torch.sin, (torch.ones(2),), {"argnums": [0]}, "int or a tuple"),
        (torch.sin, (torch.ones(2),), {"has_aux": True}, r"must return \(output, aux\)"),
        (torch.sin_, (torch.ones(2),), {}, "leaf Variable"),
        (lambda x: x.exp().add_(1), (torch.ones(2),), {}, "modified by an inplace operation"),
    ],
)
def test_bad_input(f, args, options, message):
    with pytest.raises(RuntimeError, match=message):
        laplacian(f, **options)(*args)


def test_under_vmap():
    w, xs = weight_and_walkers()
    want = loop(lambda x: dense_laplacian(lambda x: network(w, x))(x))(xs)
    assert_close(vmap(laplacian(network, 1), (None, 0))(w, xs), want)
    assert_close(vmap(laplacian(network, 1), (None, 2), chunk_size=3)(w, xs.movedim(0, 2)), want)
    ws = torch.randn(2, 2, 3)
    want = loop(lambda w: dense_laplacian(lambda x: network(w, x))(xs[0]))(ws)
    assert_close(vmap(laplacian(network, 1), (0, None))(ws, xs[0]), want)


@pytest.mark.parametrize("outer", [grad, jacfwd, jacrev], ids=lambda f: f.__name__)
def test_under_a_derivative(outer):
    w, xs = weight_and_walkers(2)
    w.requires_grad_(), xs.requires_grad_()
    total = sum(dense_laplacian(lambda x: network(w, x))(x).square() for x in xs)
    want = torch.autograd.grad(total, (w, xs))

    def loss(w, xs):
        return vmap(laplacian(network, 1), (None, 0))(w, xs).square().sum()

    assert_close(outer(loss, (0, 1))(w.detach(), xs.detach()), want)
    assert_close(torch.autograd.grad(loss(w, xs), (w, xs)), want)


def test_nested_in_itself():
    w, (x,) = weight_and_walkers(1)
    want = dense_laplacian(dense_laplacian(lambda x: network(w, x)))(x)
    assert_close(laplacian(laplacian(lambda x: network(w, x)))(x), want)
    thrice = laplacian(laplacian(laplacian(lambda x: (x[0] + 2 * x[1]).sin())))
    assert_close(thrice(x[0]), -125 * (x[0, 0] + 2 * x[0, 1]).sin())


INSIDE = {
    "vmap": lambda w, x: vmap(lambda row: (row @ w).tanh().prod())(x),
    "grad": lambda w, x: grad(network, 1)(w, x),
    "jvp": lambda w, x: jvp(lambda x: network(w, x), (x,), (x.cos(),))[1],
    "hessian": lambda w, x: hessian(lambda v: (v @ w).softmax(0)[0])(x[0]),
}


@pytest.mark.parametrize("name", INSIDE)
def test_around_a_transform(name):
    w, (x,) = weight_and_walkers(1)
    check(lambda x: INSIDE[name](w, x), x)


def test_a_module_by_functional_call_and_by_its_own_parameters():
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0, activation="gelu", batch_first=True)
    x = torch.randn(1, 2, 4)
    want = dense_laplacian(lambda x: layer(x).sin().sum())(x)
    names, weights = zip(*layer.named_parameters(), strict=True)
    want = dict(zip(names, torch.autograd.grad(want, weights), strict=True))

    def trace(weights):
        return laplacian(lambda x: functional_call(layer, weights, x).sin().sum())(x)

    assert_close(grad(trace)({k: p.detach() for k, p in layer.named_parameters()}), want)
    laplacian(lambda x: layer(x).sin().sum())(x).backward()
    assert_close({k: p.grad for k, p in layer.named_parameters()}, want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_outside(mode):
    w, xs = weight_and_walkers()
    f = vmap(laplacian(lambda x: network(w.requires_grad_(), x) + x.cumprod(0).sum().erf()))
    want = f(xs).detach()
    with mode():
        found = f(xs)
    assert not found.requires_grad
    assert_close(found, want)


def test_autocast_does_not_narrow_what_the_function_kept_wide():
    w, (x,) = (t.float() for t in weight_and_walkers(1))

    def f(x):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).sin().sum()

    with torch.autocast("cpu"):
        found = laplacian(f)(x)
    assert_close(found, laplacian(f)(x))


def test_branches_and_captured_values_may_change_between_calls():
    scale, index = torch.ones(()), torch.tensor([0, 1])

    def f(x):
        y = (x[index] * x[:2] * scale).sin()
        return y.prod() if x[0] > 0 else y.sum().exp()

    transformed = laplacian(f)
    for sign, indices in (1, [0, 1]), (-1, [2, 2]), (1, [1, 0]):
        x = sign * torch.rand(3)
        scale.add_(1), index.copy_(torch.tensor(indices))
        assert_close(transformed(x), dense_laplacian(f)(x))
    xs = torch.randn(6, 3)
    assert_close(vmap(transformed)(xs), loop(dense_laplacian(f))(xs))


def test_indices_that_differ_between_samples():
    def f(x, index):
        return (x[index] * x[:2]).sin().sum() * x.sort().values[0] * x.gather(0, index).prod()

    xs, indices = torch.randn(5, 4), torch.randint(4, (5, 2))
    want = loop(lambda x, i: dense_laplacian(lambda x: f(x, i))(x))(xs, indices)
    assert_close(vmap(laplacian(f))(xs, indices), want)


def written_to(x):
    y = torch.zeros(2, 3)
    y[0] = x.sin()
    y[1, 1:] += x[:2] * x[1:]
    row = y[1]
    y.T.mul_(2)
    return row.exp() + y.clone().tanh_().sum()


def partly_constant(x):
    with torch.no_grad():
        constant = x.exp()
    return (constant * x * x.detach()).sin()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x**3 * y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return 3 * x**2 * y * g, x**3 * g


def with_backward(change):
    class Changed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, g):
            return change(g)

    return lambda x: (3 * Changed.apply(x.sin()) * x).sum().cos()


def hooked(x):
    y = x.sin()
    y.register_hook(lambda g: 2 * g)
    return y.exp().prod()


def with_captured(x):
    slope = x.cos()

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * slope

    return Sine.apply(x + 0).prod()


def with_module_hook(x):
    layer = nn.Softmax(0)
    layer.register_full_backward_hook(lambda _, given, __: (2 * given[0],))
    return layer(x.sin()).exp().prod()


MATRIX = torch.tensor([[1, 0, 2], [0, 0, 3]], dtype=torch.float64)
PROGRAMS = {
    "writes": written_to,
    "no_grad": partly_constant,
    "function": lambda x: Cube.apply(y := x.sin(), y.flip(0).exp()).cos(),
    "straight through": with_backward(lambda g: g),
    "reversed gradient": with_backward(lambda g: -g),
    "captured by a backward": with_captured,
    "checkpoint": lambda x: checkpoint(lambda y: y.sin().cumsum(0), x * x, use_reentrant=False),
    "own leaf": lambda x: (x * x.detach().requires_grad_()).sin(),
    "infinity that is masked": lambda x: (-x.masked_fill(x < 0, math.inf).square()).exp(),
    "poles at zeros": lambda x: (
        (y := x.relu()).xlogy(y) + y ** (1.5 + x.sigmoid()) + (y + 0j).sqrt().real
    ),
    "deviation of zeros": lambda x: (x.relu()[:, None] * torch.arange(3)).std(1).square(),
    "constant sparse matrix": lambda x: (MATRIX.to_sparse() @ x.sin()).tanh(),
    "argument from another": lambda x: (y := x.view(1, 1, 3, 1)).atan2(
        F.scaled_dot_product_attention(y, y, y)
    ),
    "root of zeros": lambda x: F.pad(x.relu(), (1, 0)).pow(1.5) + (x - x.flip(0)).norm(),
}
#: Their gradients are not linear in the cotangent, so a weighted sum of results would not do.
SCALAR_PROGRAMS = {
    "hook": hooked,
    "module hook": with_module_hook,
    "clipped gradient": with_backward(lambda g: g.clamp(-0.5, 0.5)),
    "gradient clipped when large": lambda x: 1e5 * with_backward(lambda g: g.clamp(-2e3, 2e3))(x),
    "gradient flushed when small": lambda x: (
        1e-4 * with_backward(lambda g: g * (g.abs() > 1e-4))(x)
    ),
    "centered gradient": with_backward(lambda g: g - g.mean().detach()),
    "detached gradient": with_backward(lambda g: g.detach()),
}


@pytest.mark.parametrize("name", PROGRAMS | SCALAR_PROGRAMS)
def test_a_program_has_the_derivatives_of_plain_autograd(name):
    f, xs = (PROGRAMS | SCALAR_PROGRAMS)[name], torch.randn(3, 3)
    want = loop(dense_laplacian(f))(xs)
    assert_close(laplacian(f)(xs[0]), want[0])
    assert_close(vmap(laplacian(f))(xs), want)
    assert_close(
        laplacian_grad_and_value(f)(xs[0])[1], torch.autograd.functional.jacobian(f, xs[0])
    )


def test_a_sparse_tensor_that_depends_on_the_inputs_is_refused():
    with pytest.raises(RuntimeError, match="laplacian does not support SparseCoo"):
        laplacian(lambda x: torch.sparse_coo_tensor([[0, 2]], x.sin()).to_dense())(torch.randn(2))


@pytest.mark.parametrize(
    "f",
    [
        lambda r: 1 / (1 + (22 * r).exp()),
        lambda r: 1 / (22 * r).cosh(),
        lambda r: (-14 * r * r).exp().sqrt(),
        lambda r: torch.stack([(-10 * r * r).exp(), (-11 * r * r).exp()]).sum().log(),
        lambda r: (torch.stack([(-10 * r * r).exp()] * 2).sum() * 1e22).sin(),
        lambda r: (-10 * r * r).exp() / torch.stack([(r - 10 * r * r).exp()] * 2).sum(),
    ],
)
def test_values_near_the_ends_of_the_range_of_float32(f):
    r = torch.tensor(2.3)
    assert_close(laplacian(f)(r.float()).double(), dense_laplacian(f)(r), rtol=1e-2, atol=0)


def test_a_function_that_is_differentiable_once_is_refused():
    class Once(Cube):
        backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))

    with pytest.raises(RuntimeError, match="once_differentiable"):
        laplacian(lambda x: Once.apply(x, x))(torch.randn(2))


@pytest.mark.parametrize("values", [torch.linalg.eigvalsh, torch.linalg.svdvals])
def test_repeated_values_are_refused(values):
    with pytest.raises(RuntimeError, match=r"repeated .* torch\.func\.hessian"):
        laplacian(lambda x: values(x + x.T).square().sum())(torch.eye(2))


def test_the_function_runs_once_and_draws_as_it_would_alone():
    calls = []

    def f(x):
        calls.append(None)
        return (F.dropout(x.sin(), 0.5) + torch.randn(8)).exp()

    x = torch.randn(8)
    torch.manual_seed(1)
    found, after = laplacian(f)(x), torch.rand(())
    assert len(calls) == 1
    torch.manual_seed(1)
    assert_close((found, after), (dense_laplacian(f)(x), torch.rand(())))


def test_the_log_names_the_line_where_the_jacobian_becomes_dense(caplog):
    def f(x):
        y = x.sin()
        pooled = y.mean()
        return torch.kron(pooled.exp(), y).renorm(2, 0, 1)

    with caplog.at_level(logging.INFO, "torch.func.laplacian"):
        logger = logging.getLogger("torch.func.laplacian")
        logger.addHandler(caplog.handler)
        try:
            laplacian(f)(torch.randn(3, 2))
        finally:
            logger.removeHandler(caplog.handler)
    first = f.__code__.co_firstlineno
    assert f"dense in MeanBackward0 at {__file__}:{first + 2}: it grows from 1 to" in caplog.text
    assert f"RenormBackward0 at {__file__}:{first + 3} gets the generic rule" in caplog.text
    assert not torch.is_anomaly_enabled()


def local_energies(w, xs):
    def energy(x):
        trace, gradient, _ = laplacian_grad_and_value(network, 1)(w, x)
        return trace + gradient.square().sum()

    return vmap(energy)(xs)


def scanned(x):
    last, states = scan(lambda h, row: ((h * row).sin() + row, h.clone()), x[0].cos(), x)
    return last * states.sum()


COMPILED = {
    "vmap": local_energies,
    "grad": grad(lambda w, xs: local_energies(w, xs).sum()),
    "nested": lambda w, xs: laplacian(laplacian(lambda x: (x @ w).tanh().sum()))(xs[0]),
    "trees": lambda w, xs: laplacian(
        lambda p: ({"y": (p[0] @ p[1]).cumprod(0).erf()}, p[0]), has_aux=True
    )([xs[0], w]),
    "function": lambda w, xs: laplacian(lambda x: Cube.apply(x, x.sin()) @ w)(xs[0]),
    "scan": lambda w, xs: laplacian(scanned)(xs[0]),
    "cond": lambda w, xs: vmap(
        laplacian(lambda x: torch.cond(x.sum() > 0, lambda: x.sin(), lambda: x.exp()))
    )(xs),
    "mask": lambda w, xs: laplacian(lambda x: x[x > -1].sin().sum().exp())(xs[0]),
    "writes": lambda w, xs: vmap(laplacian(written_to))(xs[..., 0]),
}


@pytest.mark.parametrize("name", COMPILED)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_compiled(name):
    if name == "mask" and torch.__version__ < "2.13":
        pytest.skip("there Dynamo fails on a size that depends on data, under any transform")
    if name in ("scan", "cond") and torch.__version__ < "2.13":
        pytest.skip("older releases refuse a compiled loop under a transform")
    f = compiled(COMPILED[name])
    for args in weight_and_walkers(), weight_and_walkers():
        assert_close(f(*args), COMPILED[name](*args))


def test_compiled_with_captured_indices_that_change():
    index = torch.tensor([0, 1])
    eager = laplacian(lambda x: (x[index] * x[:2]).sin())
    f, x = compiled(eager), torch.randn(3)
    for indices in [0, 1], [2, 0]:
        index.copy_(torch.tensor(indices))
        assert_close(f(x), eager(x))


def test_compiled_with_numbers_that_change():
    eager = laplacian(lambda x, t, n: (x.relu() / t * n * 0.5).sin().sum() / len(x))
    f = compiled(eager)
    for args in (torch.randn(2), 1.5, 2), (torch.randn(3), 2.5, 3):
        assert_close(f(*args), eager(*args))


def test_exported():
    class Energy(nn.Module):
        def forward(self, w, x):
            return laplacian(lambda x: (x * x.roll(1, 0) @ w).sum(1).exp())(x)

    w, xs = weight_and_walkers()
    assert_close(torch.export.export(Energy(), (w, xs[0])).module()(w, xs[1]), Energy()(w, xs[1]))


def test_compiled_once_for_all_batch_sizes():
    f = compiled(local_energies)
    w, xs = weight_and_walkers(5)
    torch._dynamo.mark_dynamic(xs, 0)
    f(w, xs)
    with torch._dynamo.config.patch(error_on_recompile=True):
        xs = weight_and_walkers(7)[1]
        assert_close(f(w, xs), local_energies(w, xs))


def test_compiled_and_then_trained_by_backward():
    w, xs = weight_and_walkers()
    w.requires_grad_()
    found = torch.autograd.grad(compiled(local_energies)(w, xs).sum(), w)
    assert_close(found, torch.autograd.grad(local_energies(w, xs).sum(), w))


def test_compiled_around_a_graph_break():
    def f(x):
        return x.sin().prod() if x.sum() > 0 else x.exp().prod()

    transformed = compiled(lambda x: 2 * laplacian(f)(x), fullgraph=False)
    for x in torch.rand(3), -torch.rand(3):
        assert_close(transformed(x), 2 * dense_laplacian(f)(x))


def test_compiled_with_a_backward_that_is_not_linear_is_refused():
    with pytest.raises(RuntimeError, match="not linear in the incoming gradient"):
        compiled(laplacian(SCALAR_PROGRAMS["clipped gradient"]))(torch.randn(3))


def test_compiled_by_inductor():
    f, x = laplacian(lambda x: (x[:, None] - x).cos().sum(0).exp()), torch.randn(4)
    assert_close(compiled(f, "inductor")(x), f(x))


def test_the_examples_in_the_docs_run():
    page = (Path(__file__).parents[3] / "docs/reference/laplacian.md").read_text()
    logger, names = logging.getLogger("torch.func"), {}
    level = logger.level
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    logger.setLevel(level)
    assert names["orbitals"][0].weight.grad.isfinite().all()
