"""Inside a transform, an operand with many uses gets one product, and the same gradient."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, jvp, vjp, vmap
from torch.utils._pytree import tree_leaves, tree_map

from helpers.clipping import CASES, Doubling, in_a_loop, of_matrix, tokens
from helpers.oracles import assert_close, loop, operators_of, plain_grad, plain_jacobian
from helpers.programs import fallback_on
from torch_batchrules.transforms.autograd import deferred_gradients


def of_parts(take):
    """The parts are taken from a tensor that is no leaf."""

    def f(w, x):
        return sum((k + 1) * part.sin().sum() for k, part in enumerate(take(w * x[0, 0])))

    return lambda: of_matrix(f, (6, 5))


def computed_weight(w, x):
    w = F.normalize(w)
    return sum(F.linear(row * k, w.T).sin() for k in (1, 2) for row in x)


def with_a_writing_backward(w, h):
    return Doubling.apply(h) + (h[None] @ w)[0]


LOOPS = {
    "rows": of_parts(lambda x: [x[t] for t in range(6)]),
    "columns from the end": of_parts(lambda x: [x[:, -t] for t in range(1, 5)]),
    "rows twice": of_parts(lambda x: [x[t // 2] for t in range(8)]),
    "one row often": of_parts(lambda x: [x[2] for _ in range(20)]),
    "windows": of_parts(lambda x: [x[t : t + 3] for t in range(-2, 6)]),
    "elements": of_parts(lambda x: [x[i, j] for i in range(6) for j in range(5)]),
    "of a transpose": of_parts(lambda x: [x.T[t] for t in range(5)] + [x[::2], x[1], x]),
    "of a reshape": of_parts(lambda x: [x.T.reshape(10, 3)[t] for t in range(5)]),
    "lookups": lambda: of_matrix(
        lambda w, ids: sum(k * F.embedding(i, w, 5) + w[i[None]] for k, i in enumerate(ids)),
        sample=(6,),
        make=tokens,
    ),
    "computed weight": lambda: of_matrix(computed_weight),
    "writing backward": lambda: in_a_loop(with_a_writing_backward),
    "detached steps": lambda: in_a_loop(lambda w, h: (h @ w).detach() + h @ w * 0 + w @ h),
}
EVERY = {name: make for name, make in CASES.items() if name != "branches"} | LOOPS


@pytest.mark.parametrize("defers", [True, False])
@pytest.mark.parametrize("name", EVERY)
def test_per_sample_gradients(name, defers, monkeypatch):
    monkeypatch.setattr(deferred_gradients, "enabled", defers)
    loss, weights, batch = EVERY[name]()
    want = loop(plain_grad(loss), (None, 0))(weights, batch)
    assert_close(vmap(grad(loss), (None, 0))(weights, batch), want)
    assert_close(vmap(jacrev(loss), (None, 0))(weights, batch), want) if name != "complex" else 0
    assert_close(grad(loss)(weights, batch[0]), tree_map(lambda g: g[0], want))


@pytest.mark.parametrize("name", ["loop", "loop of linear", "lstm cell", "windows", "lookups"])
def test_second_derivatives(name):
    loss, weights, batch = EVERY[name]()
    along = tree_map(torch.randn_like, weights)

    def slope(differentiate):
        def f(w):
            pairs = zip(
                tree_leaves(differentiate(loss)(w, batch[0])), tree_leaves(along), strict=True
            )
            return sum((g * v).sum() for g, v in pairs)

        return f

    want = plain_grad(slope(plain_grad))(weights)
    assert_close(grad(slope(grad))(weights), want)
    assert_close(jvp(lambda w: grad(loss)(w, batch[0]), (weights,), (along,))[1], want)
    assert_close(plain_grad(slope(grad))(weights), want)


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("loop", "bmm"),
        ("loop of linear", "bmm"),
        ("gru cell", "_rnn_weight_grad"),
        ("rows", "select_backward"),
    ],
)
def test_the_steps_form_no_gradient_of_their_own(name, operator, monkeypatch):
    loss, weights, batch = EVERY[name]()
    counts = []
    for defers in True, False:
        monkeypatch.setattr(deferred_gradients, "enabled", defers)
        counts.append(operators_of(vmap(grad(loss), (None, 0)), weights, batch).count(operator))
    assert counts[0] <= 1 < 5 <= counts[1]


def test_a_gradient_in_a_view_of_the_weight_is_that_views_alone():
    def f(w, xs):
        views = [w.T for _ in xs]
        loss = sum((x @ view).sin().sum() for x, view in zip(xs, views, strict=True))
        own, whole = torch.autograd.grad(loss, (views[2], w), create_graph=True)
        return (own.T * whole).sum()

    w, xs = torch.randn(8, 8), torch.randn(6, 1, 8)
    assert_close(grad(f)(w, xs), plain_grad(f)(w, xs))


def test_a_pass_that_a_hook_starts_over_the_same_nodes():
    def f(w, xs):
        h = sum((x @ w).sin() for x in xs)
        y = h * 1
        y.register_hook(lambda g: g * torch.autograd.grad(h, w, g, retain_graph=True)[0].sum())
        return y.cos().sum()

    w, xs = torch.randn(8, 8), torch.randn(6, 1, 8)
    assert_close(grad(f)(w, xs), plain_grad(f)(w, xs))


def test_a_pullback_works_after_an_error_and_on_several_threads():
    w, xs, failures = torch.randn(8, 8), torch.randn(30, 8), [ValueError("once")]

    def fail(gradient):
        if failures:
            raise failures.pop()

    def f(w):
        h = xs[0]
        for t, x in enumerate(xs):
            h = (h @ w / 3 + x).tanh()
            h.register_hook(fail) if t == 3 else None
        return h

    rows = vmap(vjp(f, w)[1])
    with pytest.raises(ValueError, match="once"):
        rows(torch.eye(8))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for (found,) in pool.map(rows, [torch.eye(8)] * 12):
            assert_close(found, plain_jacobian(f)(w))


def test_samples_that_take_different_numbers_of_steps():
    def loss(w, xs, steps):
        return sum((xs[t] @ w).sin().sum() for t in range(int(steps)))

    args = torch.randn(8, 8), torch.randn(6, 9, 8), torch.tensor([9, 5, 9, 9, 5, 1])
    with fallback_on(quiet=True):
        assert_close(
            vmap(grad(loss), (None, 0, 0))(*args), loop(plain_grad(loss), (None, 0, 0))(*args)
        )


def test_steps_in_float16_are_added_in_the_weights_type():
    def loss(w, xs):
        return sum((x.half() @ w.half()).float().sum() for x in xs)

    xs = torch.full((6, 1, 8), 3e4)
    assert_close(grad(loss)(torch.zeros(8, 8), xs), torch.full((8, 8), 18e4))


def test_steps_that_are_outside_autocast_keep_their_precision():
    loss, weight, batch = (x.float() if torch.is_tensor(x) else x for x in CASES["loop of mv"]())
    with torch.autocast("cpu"):
        got = grad(torch.autocast("cpu", enabled=False)(loss))(weight, batch[0])
    assert_close(got, plain_grad(loss)(weight, batch[0]), 1e-5)


def test_a_convolution_at_many_steps_keeps_its_memory_format():
    def loss(w, x):
        return sum(F.conv2d(k * x, w).sin().sum() for k in range(5))

    w, x = (torch.randn(n, 16, 2, 2).to(memory_format=torch.channels_last) for n in (16, 1))
    assert grad(loss)(w, x).stride() == w.stride()


def test_nodes_that_a_pass_does_not_run_are_not_read():
    def f(w, x):
        index = torch.tensor([0, 1])
        early = F.conv_transpose1d(x, w)[index].sum()
        torch.autograd.grad(early, w)
        index += 1
        scale = w * 1
        return (torch.autograd.grad(early * scale.sum(), scale)[0] * w).sum()

    w, x = torch.randn(8, 8, 2), torch.randn(8, 1)
    assert_close(grad(f)(w, x), plain_grad(f)(w, x))
