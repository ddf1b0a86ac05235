"""cond, while_loop, scan and flex_attention."""

import functools

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.func import functional_call, grad, stack_module_state, vmap

from helpers.loops import PYTHON, TORCH
from helpers.oracles import assert_close, loop, normal, plain_grad
from helpers.programs import Counted, check, two_orders

while_loop = torch._higher_order_ops.while_loop


def python_cond(pred, true_fn, false_fn, operands):
    return (true_fn if pred else false_fn)(*operands)


def python_while(cond_fn, body_fn, state):
    while cond_fn(*state):
        state = body_fn(*state)
    return state


def python_scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def roots(cond):
    """Each way is NaN for the samples of the other, in its operand and in what it captures."""

    def f(x, w):
        h = x @ w
        return (
            cond(h > 0, lambda h: h.sqrt() * w, lambda h: (-h).log() + (-x @ w).sqrt() * w, (h,)),
        )

    return f


def shrink(repeat):
    def f(x, w):
        step = lambda x, n: ((x.norm() - 1).sqrt() * x * w.sigmoid() / x.norm(), n + 1)  # noqa: E731
        x, n = repeat(lambda x, n: x.norm() > 1, step, (4 * x, torch.tensor(0)))
        return (x * n,)

    return f


def recur(over):
    def f(x, w):
        return over(lambda h, x: ((h * w + x).tanh(), h * x), w * 2, x)

    return f


@two_orders
@pytest.mark.parametrize(
    "make,ours,plain",
    [
        (roots, torch.cond, python_cond),
        (shrink, while_loop, python_while),
        (recur, scan, python_scan),
    ],
    ids=["cond", "while_loop", "scan"],
)
def test_under_each_transform(stack, make, ours, plain):
    check(stack, make(ours), normal(3), normal(3), oracle=make(plain), tol=1e-7)


@pytest.mark.parametrize("make,ours", [(roots, torch.cond), (shrink, while_loop)])
def test_the_batch_is_not_split(make, ours):
    loss = Counted(lambda w, x: make(ours)(x, w)[0].sum())
    assert vmap(grad(loss), (None, 0))(torch.randn(3), torch.randn(32, 3)).isfinite().all()
    assert loss.calls == 1


def test_a_way_that_others_cannot_take():
    def f(x, n, cond):
        return cond(n < 3, lambda: x[n] * 1, lambda: x.sum(), ())

    xs, ns = torch.randn(6, 3), torch.arange(6)
    assert_close(vmap(f)(xs, ns, cond=torch.cond), loop(f, (0, 0, None))(xs, ns, python_cond))


def test_a_large_captured_weight_is_not_copied():
    def loss(w, cond, over):
        return over(lambda x: cond(x[0] > 0, lambda: (w @ x).sum(), lambda: x.sum(), ()))(xs).sum()

    xs, w = torch.randn(6, 200), torch.randn(200, 200)
    assert_close(grad(loss)(w, torch.cond, vmap), plain_grad(loss)(w, python_cond, loop))


def test_scan_along_another_dimension_in_reverse():
    def f(xs):
        return scan(lambda c, x: (c + x, c * x), torch.ones(2), xs, dim=1, reverse=True)

    xs = torch.randn(2, 2, 3)
    assert_close(vmap(f)(xs), loop(f)(xs))


def test_a_compiled_cond_keeps_both_ways():
    f = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))  # noqa: E731
    compiled, x = torch.compile(f, backend="eager", fullgraph=True), torch.rand(3)
    assert_close((compiled(x), compiled(-x)), (x.sin(), x.cos()))


@pytest.mark.parametrize("stack", ["vmap", "vjp", "jvp", "vmap vjp", "jvp vjp"])
def test_flex_attention(stack):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(
        lambda b, h, i, j: i >= j, None, None, 4, 4, device=torch.get_default_device()
    )
    distance = torch.arange(4)[:, None] - torch.arange(4)

    def f(q, k, slopes):
        bias = lambda score, b, h, i, j: score - slopes[h] * (i - j)  # noqa: E731
        return (flex_attention(q, k, k, bias, mask, enable_gqa=True),)

    def plain(q, k, slopes):
        scores = q @ k.mT / 2 - slopes[:, None, None] * distance
        return (scores.masked_fill(distance < 0, -torch.inf).softmax(-1) @ k,)

    check(stack, f, normal(1, 2, 4, 4), normal(1, 1, 4, 4), normal(2), oracle=plain)


@pytest.mark.parametrize("derive", [grad, plain_grad])
def test_a_function_in_a_way_keeps_its_gradient(derive):
    class Log(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.log()

        backward = staticmethod(lambda ctx, g: g / ctx.saved_tensors[0])

    def f(x):
        return torch.cond(x > 0, lambda x: 2 * Log.apply(x), lambda x: 3 * x, (x,))

    x = torch.tensor([0.0, 4, -1])
    assert_close(derive(lambda x: vmap(f)(x).sum())(x), torch.tensor([3, 0.5, 3]))


def test_an_inner_grad_keeps_its_outer_derivative():
    def f(w, x):
        def slope(x):
            return grad(lambda z: (z * w).sin().sum())(x)

        return torch.cond(x[0] > 0, slope, lambda x: x * w, (x,))

    def plain(w, x):
        return w * (x * w).cos() if x[0] > 0 else x * w

    w, xs = torch.randn(3), torch.randn(6, 3)
    got = plain_grad(lambda w: vmap(f, (None, 0))(w, xs).sum())(w)
    assert_close(got, plain_grad(lambda w: loop(plain, (None, 0))(w, xs).sum())(w))


def test_a_write_into_the_result_of_an_inner_vmap():
    def way(x):
        (y := vmap(torch.sin)(x)).add_(1)
        return y

    xs = torch.randn(6, 3, requires_grad=True)
    got = vmap(lambda x: torch.cond(x[0] > 0, way, torch.cos, (x,)))(xs)
    assert_close(got, (xs.sin() + 1).where(xs[:, :1] > 0, xs.cos()))


def test_a_loop_in_a_way_ends_though_it_would_not_for_the_others():
    def f(x):
        doubled = lambda: while_loop(lambda v: v < 1, lambda v: (2 * v,), (x,))[0]  # noqa: E731
        return torch.cond(x > 0, doubled, x.clone, ())

    xs = torch.tensor([[0.1, 0, 0.3], [0, -1, 0]])
    assert_close(vmap(vmap(f))(xs), torch.tensor([[1.6, 0, 1.2], [0, -1, 0]]))


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_statistics_count_only_the_samples_that_take_the_way(shape):
    def f(norm, cond, repeat, x):
        x = cond(x.sum() > 0, norm, torch.clone, (x,))
        steps = (x[0, 0] > 0) + (x[0, 1] > 0).long()
        return repeat(lambda i, x: i < steps, lambda i, x: (i + 1, norm(x)), (steps * 0, x))[1]

    norm, twin, xs = nn.BatchNorm1d(2), nn.BatchNorm1d(2), torch.randn(6, 4, 2)
    mapped = functools.partial(f, norm, torch.cond, while_loop)
    for _ in shape:
        mapped = vmap(mapped)
    want = loop(functools.partial(f, twin, python_cond, python_while))(xs)
    assert_close(mapped(xs.view(*shape, 4, 2)).view_as(xs), want)
    assert_close(norm.state_dict(), twin.state_dict())


def test_an_ensembles_statistics_too():
    def f(cond, buffers, x):
        return cond(x.sum() > 0, lambda: functional_call(norm, buffers, x), x.clone, ())

    norm, xs = nn.BatchNorm1d(2), torch.randn(6, 4, 2)
    ours, theirs = (stack_module_state([norm] * 6)[1] for _ in range(2))
    vmap(functools.partial(f, torch.cond))(ours, xs)
    for i, x in enumerate(xs):
        f(python_cond, {name: buffer[i] for name, buffer in theirs.items()}, x)
    assert_close(ours, theirs)


@pytest.mark.parametrize("inside", [False, True])
def test_no_nan_comes_through_an_inner_transform(inside):
    def f(cond, grad, w, x):
        h = x @ w
        slope = lambda: grad(lambda w: (w.sum() * h.log()).sin())(w)  # noqa: E731
        return cond(h > 0, slope, lambda: x * w, ()).square().sum()

    ours, plain = (
        functools.partial(f, torch.cond, grad),
        functools.partial(f, python_cond, plain_grad),
    )
    w, xs = torch.randn(3), torch.randn(8, 3)
    want = loop(plain_grad(plain), (None, 0))(w, xs)
    if inside:
        assert_close(vmap(grad(ours), (None, 0))(w, xs), want)
    else:
        assert_close(grad(lambda w: vmap(ours, (None, 0))(w, xs).sum())(w), want.sum(0))


def test_one_samples_infinite_gradient_stays_its_own():
    f = lambda w, x: torch.cond(x >= 0, lambda: (w + x).sqrt(), lambda: w * x, ())  # noqa: E731
    got = vmap(grad(f), (None, 0))(torch.zeros(()), torch.tensor([0.0, -2, 4]))
    assert got.tolist() == [torch.inf, -2, 0.25]


def test_only_those_who_take_a_way_see_its_exception():
    def refuse(x):
        raise KeyError

    def f(x):
        try:
            return torch.cond(x > 0, refuse, torch.cos, (x,))
        except KeyError:
            return x

    for xs in torch.tensor([[1.0, -1, -2], [1, -1, 2]]):
        assert_close(vmap(f)(xs), xs.where(xs > 0, xs.cos()))


def test_a_draw_in_a_way_is_kept_for_a_later_branch():
    def f(x):
        u = torch.cond(x > 0, lambda: torch.rand(()), lambda: -torch.rand(()), ())
        return u, torch.tensor(int(u.abs() > 0.5) + 2 * int(x > 0))

    u, kinds = vmap(f, randomness="different")(torch.randn(200))
    assert torch.equal(kinds, (u.abs() > 0.5) + 2 * (u > 0)) and len(u.abs().unique()) == 200


def test_no_nan_comes_through_a_write_into_a_lookup():
    def total(cond, over, xs):
        way = lambda x: x[torch.tensor([0, 1])].log_()  # noqa: E731
        return over(lambda x: cond(x.min() > 0, way, torch.sin, (x,)))(xs).sum()

    xs = torch.tensor([[1.0, 2], [0, -1], [3, 4]])
    want = plain_grad(functools.partial(total, python_cond, loop))(xs)
    assert_close(grad(functools.partial(total, torch.cond, vmap))(xs), want)


def test_riders_keep_the_leaders_values_after_a_write_at_a_mapped_index():
    def way(h, i):
        out = h.clone()
        out[i] += 10
        return out[out > 0].square().sum()

    def f(x, i, cond=torch.cond):
        return cond(x[0] > 0, lambda h: way(h, i), lambda h: h.sum(), (x,))

    x = torch.tensor([[-1.0, 5, 2], [1, -2, -3], [-1, 1, 1]], dtype=torch.float64)
    i = torch.tensor([2, 1, 2])
    assert_close(vmap(grad(f))(x, i), loop(plain_grad(lambda x, i: f(x, i, python_cond)))(x, i))


@pytest.mark.parametrize("stack", ["vjp", "vmap vjp", "jvp vjp"])
def test_map(stack):
    def over(map_rows):
        return lambda xs, w: map_rows(lambda x, w: {"y": (x[0] * w).sin() * x[1]}, (xs, xs + 1), w)

    check(stack, over(TORCH.map), normal(2, 3), normal(3), oracle=over(PYTHON.map))


def test_nested_branches_under_functionalize():
    def f(cond, x):
        def inner(x):
            return cond(x.sum() > 1, lambda x: x.sin().add_(1), lambda x: x.cos(), (x,))

        return cond(x.sum() > 0, inner, lambda x: x.exp(), (x,))

    x = torch.ones(3)
    assert_close(torch.func.functionalize(f)(torch.cond, x), f(python_cond, x))
