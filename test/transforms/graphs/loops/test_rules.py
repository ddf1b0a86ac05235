"""scan, while_loop, cond and map under compiled transforms, up to the generation of code."""

import contextlib
import functools
import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

from helpers.compiling import compiled
from helpers.loops import PYTHON, TORCH, check_compiled, scan, while_loop
from helpers.oracles import assert_close, loop, plain_grad, plain_jacobian, plain_jvp

pytestmark = pytest.mark.usefixtures("loops_in_python")


def recurrence(f, w, v, xs):
    def step(h, x):
        h = (w @ h + x).tanh()
        return h, h

    return f.scan(step, torch.zeros(3), xs * v)


def nested(f, w, v, xs):
    return f.scan(lambda h, x: (recurrence(f, w, h, xs + x)[0], None), v, xs)[0]


def newton(f, w, v, xs):
    def residual(z):
        return z + 0.3 * (w @ z).tanh() - v

    def body(z):
        return (z - torch.linalg.solve(f.jacobian(residual)(z), residual(z)),)

    return f.while_loop(lambda z: residual(z).norm() > 1e-3, body, (xs[0],))


def roots(f, w, v, xs):
    """Each branch is NaN for the samples of the other."""
    h = v @ w[0]
    return f.cond(
        h > 0, lambda: (h.sqrt() * v, {"w": w}), lambda: ((-h).log() * xs[0], {"w": w.T}), ()
    )


def search(f, w, v, xs):
    """A sample that has stopped would read past the end."""

    def body(i, total):
        return i + 1, total * v.sin() + xs[i]

    start = torch.where(v[0] > 0, 2, 0)
    return f.while_loop(lambda i, _: i < 4, body, (start, w[0]))[1]


def counted(f, w, v, xs):
    """A Python int in the state counts in double precision."""

    def body(i, h):
        h = (w @ h).sin() * (0.1 * i) + xs[i]
        h[i % 3] += xs[0, i // 2]
        i += 1
        return i, h

    return f.while_loop(lambda i, h: (i < 4) & (h.sum() < 2), body, (0, v))[1]


def filled(f, w, v, xs):
    def step(h, x):
        new = torch.zeros(3)
        new[1:] = h[:2] * x[1:]
        new[0] += (w @ h).sum()
        return new.tanh(), None

    return f.scan(step, torch.ones(3), xs + v)[0]


class Halved(torch.autograd.Function):
    """Its backward is not its forward's derivative."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sin())
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, g: g * ctx.saved_tensors[0] / 2)


def with_own_derivatives(f, w, v, xs):
    def step(h, x):
        with torch.no_grad():
            scale = h.abs().sum() + 1
        return w @ Halved.apply(h) / scale + x, h

    return f.scan(step, torch.ones(3), xs)


def spectral(f, w, v, xs):
    def step(u, x):
        return torch.fft.irfft(torch.fft.rfft(u + x).conj() * (1j * v[:2]).exp(), 3).sin(), None

    return f.scan(step, w[0], xs)[0]


def with_a_diagnostic(f, w, v, xs):
    """One part of the state has an infinite derivative, but the result does not depend on it."""

    def step(state, x):
        h = (w @ state[0] + x).tanh()
        return (h, state[1] + (h - h).sqrt()), (h - h).sqrt()

    return f.scan(step, (v, v), xs)[0][0]


@pytest.mark.parametrize(
    "program,stack",
    [
        (recurrence, "vjp vjp"),
        (recurrence, "jvp vmap vjp"),
        (newton, ""),
        (newton, "vmap jvp"),
        (roots, "vjp vmap"),
        (roots, "vmap vmap jvp"),
        (search, "vjp vmap"),
        (counted, "vmap jvp"),
        (filled, "vmap vjp"),
        (with_own_derivatives, "vmap vjp"),
        (with_a_diagnostic, "vjp"),
        (spectral, "vmap vjp"),
    ],
)
def test_a_program(program, stack):
    check_compiled(program, stack, seed=5)


@pytest.mark.parametrize(
    "program,stack",
    [(recurrence, "vmap vjp"), (nested, "jvp"), (roots, "vmap"), (with_own_derivatives, "vmap")],
)
def test_a_backward_pass_outside(program, stack):
    check_compiled(program, stack, seed=5, backward=True)


@pytest.fixture(params=[False, True], ids=["", "with a default device"])
def maybe_under_a_mode(request):
    """A default device is a torch function mode, under which Dynamo records other calls."""
    with torch.get_default_device() if request.param else contextlib.nullcontext():
        yield


@pytest.mark.usefixtures("maybe_under_a_mode")
def test_a_counter_is_not_rounded_to_the_default_dtype():
    torch.set_default_dtype(torch.float32)

    def f(repeat, x):
        count, y = repeat(lambda i, h: i < 3, lambda i, h: (i + 1, h + i / 7), (0, x))
        return y * (0.1 * count)

    for dtype, tol in (torch.float64, 1e-14), (torch.float32, 1e-6):
        xs = torch.randn(2, dtype=dtype)
        got = compiled(vmap(lambda x: f(while_loop, x)))(xs)
        torch.testing.assert_close(got, f(PYTHON.while_loop, xs), rtol=tol, atol=tol)


COUNTING = {
    "in a branch": lambda f, i, x: f.cond(
        x.sum() > 0, lambda i: x * (1 - 0.999**i), lambda _: x / i, (i,)
    ),
    "built-in functions": lambda f, i, x: x * min(1.0, i / 3) + 2**-i + math.sqrt(i) + float(i > 2),
    "other dtypes": lambda f, i, x: (x * (0.1j * i)).imag + (x.half() / (4e4 * i)).double() * 1e4,
    "reflected": lambda f, i, x: x * (7 / i + (1 - i) / 3 + 7 // i / 9 + 7 % i / 9 + (i // 2) / 3),
    "a whole quotient": lambda f, i, x: x * (98 / (49 * i) // (2 / i)),
    "as an index": lambda f, i, x: one_hot(i - 1) * x.select(0, i - 1) + x,
}


def one_hot(i):
    zeros = torch.zeros(3, dtype=torch.float64)
    zeros[i] = 1
    return zeros


@pytest.mark.parametrize("name", COUNTING)
@pytest.mark.usefixtures("maybe_under_a_mode")
def test_a_counter_computes_as_an_int_does(name):
    torch.set_default_dtype(torch.float32)

    def f(functions, x):
        body = lambda i, x: (i + 1, COUNTING[name](functions, i, x))  # noqa: E731
        count, y = functions.while_loop(lambda i, x: (i < 4) & (x[0] < 2), body, (1, x))
        return y + y[count % 3]

    xs = torch.randn(4, 3, dtype=torch.float64)
    assert_close(compiled(vmap(lambda x: f(TORCH, x)))(xs), loop(lambda x: f(PYTHON, x))(xs), 1e-12)


def test_a_float_argument_may_change():
    def f(over, dt, xs):
        return over(lambda h, x: (h + dt * (h * x).sin(), None), xs[0], xs)[0]

    ours, xs = (
        compiled(vmap(functools.partial(f, scan), (None, 0)), dynamic=True),
        torch.randn(2, 4),
    )
    for dt in 0.1, 0.2:
        assert_close(ours(dt, xs), loop(functools.partial(f, PYTHON.scan, dt))(xs))


def test_plain_forward_mode():
    def tangent(over, w, direction):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(w, direction)
            return forward_ad.unpack_dual(
                over(lambda xs: recurrence(TORCH, dual, 1, xs)[0])(xs)
            ).tangent

    xs, (w, direction) = torch.randn(2, 4, 3), torch.randn(2, 3, 3)
    (want,) = plain_jvp(
        lambda w: (loop(lambda xs: recurrence(PYTHON, w, 1, xs)[0])(xs),), [w], [direction]
    )
    assert_close(compiled(functools.partial(tangent, vmap))(w, direction), want)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_back_ends(backend):
    check_compiled(search, "vmap jvp" if backend == "aot_eager" else "vmap vjp", 5, backend)


@pytest.mark.parametrize("inner", [vmap, lambda f: grad(lambda *args: f(*args).sum(), 1)])
def test_an_error_in_a_bodys_own_transform_leaves_autograd_working(inner):
    """The state has a tangent only from the second step on, and igamma takes none there."""

    def f(w):
        step = lambda h, x: (inner(torch.igamma)(h, x) * w, None)  # noqa: E731
        return scan(step, torch.ones(3), torch.ones(4, 3))[0]

    w = torch.ones(3)
    with pytest.raises(Exception, match="igamma"):
        compiled(lambda w: jvp(f, (w,), (w,)))(w)
    assert_close(jvp(torch.sin, (w,), (w,))[1], w.cos())
    assert_close(plain_grad(lambda w: checkpoint(torch.sum, w, use_reentrant=False))(w), w)


def test_scan_along_another_dim_in_reverse():
    def f(xs):
        return scan(lambda c, x: (c + x, c * x), torch.ones(2), xs, dim=1, reverse=True)

    xs = torch.randn(4, 2, 3)
    assert_close(compiled(vmap(f))(xs), loop(f)(xs))


def test_a_module_as_the_cell():
    cell = nn.GRUCell(2, 3)

    def loss(f, weights, xs):
        step = lambda h, x: (functional_call(cell, weights, (x, h)),) * 2  # noqa: E731
        return f.scan(step, torch.zeros(3), xs)[1].square().sum()

    weights, xs = dict(cell.named_parameters()), torch.randn(2, 4, 2)
    got = compiled(vmap(grad(lambda *args: loss(TORCH, *args)), (None, 0)))(weights, xs)
    assert_close(got, loop(plain_grad(lambda *args: loss(PYTHON, *args)), (None, 0))(weights, xs))


def test_a_loop_in_a_branch_ends_though_it_would_not_for_the_others():
    def f(x):
        doubled = lambda: while_loop(lambda v: v < 1, lambda v: (2 * v,), (x,))[0]  # noqa: E731
        return torch.cond(x > 0, doubled, lambda: x, ())

    xs = torch.tensor([[0.1, 0, 0.3], [0, -1, 0]])
    assert_close(compiled(vmap(vmap(f)))(xs), torch.tensor([[1.6, 0, 1.2], [0, -1, 0]]))


def noisy_product(w):
    """Its derivative in w is 4 / w times its value, whatever it draws."""

    def step(h, _):
        h = h * w * torch.rand(3).add(1) * nn.functional.dropout(torch.ones(3), 0.1).add(1)
        return h, h

    return scan(step, torch.ones(3), torch.zeros(4))


def test_the_backward_pass_gets_the_forward_passes_draws():
    def both(w):
        jacobian, (value, steps) = jacrev(lambda w: ((y := noisy_product(w))[0], y), has_aux=True)(
            w
        )
        return jacobian.diagonal(), value, steps

    ws, function = torch.rand(2, 3) + 1, compiled(vmap(both, randomness="different"))
    slopes, values, steps = function(ws)
    assert_close(slopes, 4 * values / ws)
    factors = steps[:, 1:] / steps[:, :-1] / ws[:, None]
    assert len(factors.round(decimals=9).unique()) == factors.numel()
    assert not torch.equal(values, function(ws)[1])


def test_draws_in_a_mapped_while_loop_with_a_backward_pass_outside():
    def f(x):
        return while_loop(lambda h: h < 20, lambda h: (h * (torch.rand(()) + 1),), (x,))[0]

    xs = torch.tensor([1.0, 9, 30], requires_grad=True)
    ys = compiled(vmap(f, randomness="different"))(xs)
    assert_close(torch.autograd.grad(ys.sum(), xs)[0], ys / xs)


def test_equal_loops_draw_apart_and_a_checkpoint_repeats_them():
    def chains(w, xs):
        chain = vmap(lambda x: noisy_product(x)[0], randomness="different")
        return (chain(xs) * w).sin(), (chain(xs) * w).sin()

    w = torch.full((2, 3), 0.001, requires_grad=True)
    f = compiled(lambda w, xs: checkpoint(chains, w, xs, use_reentrant=False))
    first, second = f(w, torch.ones(2, 3))
    assert not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.asin().sum(), w)[0], first.asin() / w)


def test_randomness_is_as_vmap_is_told():
    def walk(x):
        return x + scan(lambda h, _: (h + torch.randn(()), None), torch.zeros(()), torch.ones(3))[0]

    xs = torch.zeros(4)
    assert len(compiled(vmap(walk, randomness="different"))(xs).unique()) == 4
    assert len(compiled(vmap(walk, randomness="same"))(xs).unique()) == 1
    with pytest.raises(Exception, match="randomness"):
        compiled(vmap(walk))(xs)


def test_autocast_reaches_the_step_and_its_backward():
    def loss(f, w, xs):
        with torch.autocast("cpu"):
            return f.scan(lambda h, x: ((w @ h).float().tanh() + x, None), xs[0], xs)[0].sum()

    w, xs = torch.randn(3, 3).float(), torch.randn(4, 3).float()
    got = compiled(torch.func.grad_and_value(lambda w: loss(TORCH, w, xs)))(w)
    assert_close(got[1], loss(PYTHON, w, xs), 1e-6)
    assert_close(got[0], plain_grad(lambda w: loss(PYTHON, w, xs))(w), 2e-2)


def test_an_empty_batch():
    f = lambda x: while_loop(lambda v: v < 1, lambda v: (2 * v,), (x,))[0]  # noqa: E731
    assert compiled(vmap(grad(f)))(torch.ones(0)).shape == (0,)


def test_a_last_state_that_nothing_reads_may_be_infinite():
    def f(over, x):
        return over(lambda h, t: (h * x / t, h.sin()), x, torch.tensor([2.0, 1, 0]))[1].sum()

    x = torch.tensor(0.7)
    assert_close(
        compiled(grad(lambda x: f(scan, x)))(x), plain_grad(lambda x: f(PYTHON.scan, x))(x)
    )


def test_a_state_at_which_the_step_has_no_derivative():
    """The first state is a constant, so sqrt's infinite slope there must not be used."""

    def f(over, x):
        return over(lambda h, x: (h.sqrt() + x, None), torch.zeros(()), x)[0]

    x = torch.rand(3) + 1
    got = compiled(lambda x: jvp(lambda x: f(scan, x), (x,), (x,))[1])(x)
    assert_close(got, plain_grad(lambda x: f(PYTHON.scan, x))(x) @ x)
    want = plain_jacobian(plain_grad(lambda x: f(PYTHON.scan, x)))(x)
    assert_close(compiled(torch.func.hessian(lambda x: f(scan, x)))(x), want)


def write_into_a_row(i, h):
    h = h.clone()
    h[i][0] = 1
    return i + 1, h


@pytest.mark.parametrize(
    "message,f",
    [
        ("same shapes", lambda x: scan(lambda h, x: (h + x, None), x[0, 0], x)[0]),
        ("same structure", lambda x: scan(lambda h, x: ((x, x), None), x[0], x)[0]),
        ("same length", lambda x: scan(lambda h, x: (h + x[0], None), x[0], (x, x[1:]))[0]),
        ("same shapes", lambda x: torch.cond(x.sum() > 0, lambda: x, lambda: x[1:], ())),
        ("one element", lambda x: while_loop(lambda h: h < 1, lambda h: (h + 1,), (x,))),
        ("is a copy", lambda x: while_loop(lambda i, h: i < 2, write_into_a_row, (0, x))),
        (
            "cannot be read",
            lambda x: while_loop(
                lambda i, h: i < 2, lambda i, h: (i + 1, h + math.gamma(i + 1)), (0, x)
            ),
        ),
        ("writes into", lambda x: scan(lambda h, y: (h + x.add_(1)[0], None), x[0], x)[0]),
    ],
)
def test_bad_input(message, f):
    with pytest.raises(Exception, match=message):
        compiled(vmap(f))(torch.randn(2, 3, 2))


def test_a_pullback_from_outside_is_refused_and_runs_eagerly():
    def series(x):
        _, pullback = torch.func.vjp(torch.sin, x)
        return scan(lambda v, _: (pullback(v)[0], None), x, x)[0]

    x = torch.randn(2, 3)
    with pytest.raises(Exception, match="pullback of a vjp from outside"):
        compiled(vmap(series))(x)
    assert_close(compiled(vmap(series), fullgraph=False)(x), x * x.cos() ** 3)


@pytest.mark.usefixtures("maybe_under_a_mode")
def test_a_body_that_asks_for_requires_grad_is_refused():
    def step(h, x):
        return (h.sin() if h.requires_grad else h) + x, None

    with pytest.raises(Exception, match="cannot ask for requires_grad"):
        compiled(grad(lambda xs: scan(step, torch.ones(()), xs)[0]))(torch.randn(3))


def test_with_a_transform_only_inside_it_takes_what_torchs_loop_takes():
    def f(x):
        count, y = while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, vmap(torch.sin)(y)), (0, x))
        shorter = torch.cond(x[0] > 0, lambda: vmap(torch.cos)(x)[:2].clone(), lambda: x + 1, ())
        return count, y, shorter

    x = torch.rand(3)
    count, *tensors = compiled(f)(x)
    assert count == 2 and isinstance(count, int)
    assert_close(tensors, [x.sin().sin(), x.cos()[:2]])


@pytest.mark.parametrize("in_place", [False, True])
def test_without_fullgraph_a_refused_loop_runs_eagerly(in_place):
    def f(x):
        if in_place:
            return scan(lambda h, x: (h.add_(x), None), x[0, 0].repeat(2), x)[0]
        return scan(lambda h, x: (h + x, None), x[0, 0], x)[0]

    xs = torch.randn(2, 3, 2)
    assert_close(compiled(vmap(f), fullgraph=False)(xs), xs.sum(1) + xs[:, :1, 0])


def test_a_loop_with_no_transform_is_left_to_torch():
    def backend(module, inputs):
        assert torch.ops.higher_order.cond in [node.target for node in module.graph.nodes]
        return module

    x = torch.rand(3)
    assert_close(
        compiled(lambda x: torch.cond(x[0] > 0, torch.sin, torch.cos, (x,)), backend)(x), x.sin()
    )


def test_an_attribute_that_is_set_again_after_a_loop_has_its_new_value():
    class Settings:
        pass

    def f(xs):
        settings = Settings()
        settings.scale = 1
        total = scan(lambda h, x: (h + x, x.sin()), torch.zeros(3), xs)[0]
        settings.scale = 2
        return total.sum() * settings.scale

    assert_close(compiled(grad(f))(torch.randn(4, 3)), torch.full((4, 3), 2.0))
