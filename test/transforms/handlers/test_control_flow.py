"""cond, while_loop, scan and flex_attention."""

import pytest
import torch
from torch._higher_order_ops.scan import scan
from torch.func import grad, vmap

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
