"""Mapped values written into tensors that the function has made."""

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.oracles import assert_close, loop, normal, plain_grad
from helpers.programs import Counted, check, fallback_on, two_orders

MAKERS = {
    "zeros": lambda w: torch.zeros(2, 3),
    "tensor": lambda w: torch.tensor([[1.0, 2, 3], [4, 5, 6]]),
    "zeros_like": lambda w: torch.zeros_like(w),
    "computed": lambda w: w * 2,
    "transposed": lambda w: w.T.contiguous().T.clone(),
    "eye": lambda w: torch.eye(3)[:2],
}
WRITES = {
    "element": lambda t, x: t.__setitem__((0, 1), x[0]),
    "row": lambda t, x: t[1].copy_(x),
    "add": lambda t, x: t.add_(x),
    "fill": lambda t, x: t[:, 0].fill_(x[1]),
    "scatter": lambda t, x: t.scatter_(1, x.argmax().expand(2, 1), 1.0),
    "index_add": lambda t, x: t.index_add_(0, torch.tensor([1]), x[None]),
    "mask": lambda t, x: t.masked_fill_(x > 0, 3),
    "index": lambda t, x: t.__setitem__((slice(None), x.argmin()), 7.0),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_an_earlier_view_sees_the_write(make, write):
    def loss(w, x):
        made = make(w)
        view = made[:, 1:]
        write(made, x)
        return (view * w[:, :2]).sin().sum() + made.sum()

    w, xs = torch.randn(2, 3), torch.randn(4, 3)
    assert_close(vmap(loss, (None, 0))(w, xs), loop(loss, (None, 0))(w, xs))
    assert_close(vmap(grad(loss), (None, 0))(w, xs), loop(plain_grad(loss), (None, 0))(w, xs))


def accumulate(w, x):
    total, scaled = torch.zeros(3), w.clone()
    for i in range(3):
        total += (w * x[i]).tanh()
    scaled[1:] *= x[:2].clone()
    return total, scaled


@two_orders
def test_under_each_transform(stack):
    check(stack, accumulate, normal(3), normal(3))


def test_a_tangent_that_is_not_mapped():
    def f(x, v):
        return jvp(lambda x: (x * 2).mul_(x), (x,), (v,))[1]

    xs, v = torch.randn(4, 3), torch.randn(3)
    assert_close(vmap(f, (0, None))(xs, v), 4 * xs * v)


def test_writes_need_no_second_run():
    f = Counted(lambda x: sum(torch.zeros(n).add_(x).sum() for n in range(1, 60)))
    assert_close(vmap(f)(torch.ones(2)), torch.full((2,), 1770.0))
    assert f.calls == 1


def through_an_alias(w, x):
    h = w * 2
    row = h[:2]
    h.detach().add_(x.detach())
    return (h.sin() + row.sum(),)


def complex_parts(w, x):
    z = torch.complex(w, w * 2)
    mirrored = z.conj()
    z.imag[1:] = x[:2]
    return (torch.view_as_real(mirrored * z.flip(0)),)


def reshaped_in_place(w, x):
    table = torch.ones(2, 3) * w
    table[0] = x
    return (table.t_().unsqueeze_(0) * 1,)


def detached_in_place(w, x):
    table = torch.zeros(3)
    table[:2] = (x * w)[:2]
    return (table.detach_().unsqueeze_(0) * w,)


def read_back(w, x):
    labels = torch.zeros(2, dtype=torch.long)
    labels[0] = x.argmax()
    return (w[labels[0]] * x * (1 + labels.tolist()[0]) * torch.tensor([labels[0]]),)


@pytest.mark.parametrize(
    "f", [through_an_alias, complex_parts, reshaped_in_place, detached_in_place, read_back]
)
@pytest.mark.parametrize("stack", ["vmap", "vmap vjp", "vjp vmap", "jvp vmap", "vmap vjp vmap"])
def test_all_that_refers_to_the_tensor_follows_the_write(f, stack):
    with fallback_on():
        check(stack, f, normal(3), normal(3))


def test_backward_from_a_sum_in_a_new_tensor():
    def f(x):
        x, total = x.clone().requires_grad_(), torch.zeros(())
        for element in x:
            total += element.square()
        total.backward()
        return x.grad

    xs = torch.randn(4, 3)
    assert_close(vmap(f)(xs), 2 * xs)


def test_a_tensor_that_is_kept_has_no_old_values_to_show():
    kept = []
    vmap(lambda x: kept.append(torch.zeros(2).add_(x)) or x)(torch.ones(3, 2))
    with pytest.raises(RuntimeError, match="no one value"):
        kept[0] + 1


def test_a_traced_write():
    f, xs = vmap(lambda x: accumulate(torch.ones(3), x)), torch.randn(4, 3)
    assert_close(make_fx(f)(xs)(xs + 1), f(xs + 1))


def test_other_tensors_stay_unmapped():
    def f(x):
        return torch.zeros(3), torch.zeros(3).add_(x)

    shared, own = vmap(f, out_dims=(None, 0))(torch.ones(2, 3))
    assert shared.shape == (3,) and not shared.any() and own.all()


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_tensor_from_outside_still_raises(borrowed):
    outside = torch.zeros(3)
    array = outside.numpy()
    f = Counted(lambda x: (torch.from_numpy(array) if borrowed else outside[:]).copy_(x))
    with pytest.raises(RuntimeError, match="vmap"):
        vmap(f)(torch.ones(2, 3))
    assert f.calls == 1 and not outside.any()


OUTS = {
    "matmul": lambda x, t: torch.matmul(x, x[0], out=t(2)),
    "add": lambda x, t: torch.add(x, 2, alpha=3, out=t(2, 2)),
    "resized": lambda x, t: torch.sin(x, out=t(0)),
    "cat": lambda x, t: torch.cat([x, x], out=t(4, 2)),
    "sum": lambda x, t: torch.sum(x > 0, 0, out=t(2)),
    "two results": lambda x, t: torch.max(x, 0, out=(t(2), t(2, dtype=torch.long))),
    "view": lambda x, t: torch.mul(x[0], x[1], out=t(2, 2)[1]),
}


@pytest.mark.parametrize("call", OUTS.values(), ids=OUTS)
def test_out_arguments(call):
    def f(x):
        made = []
        call(x, lambda *shape, **kw: made.append(torch.zeros(shape, **kw)) or made[-1])
        return made

    xs = torch.randn(3, 2, 2)
    assert_close(vmap(f)(xs), loop(f)(xs))


def test_out_refuses_a_narrower_type():
    with pytest.raises(RuntimeError, match="can't be cast"):
        vmap(lambda x: torch.sin(x, out=torch.empty(2, dtype=torch.long)))(torch.ones(3, 2))


def straight_through(w, x):
    h = (w * x).tanh()
    h.data = h.data.sign()
    return (h * x + w * h,)


def as_constant(w, x):
    h = w * x
    return (h.square() / h.data.norm(),)


def clamped(w, x):
    h = w + x
    h.data.clamp_(-0.5, 0.5)
    return (h * x,)


@pytest.mark.parametrize("f", [straight_through, as_constant, clamped])
@pytest.mark.parametrize("stack", ["vmap", "vjp", "jvp", "vmap vjp", "vjp vmap", "vjp vjp"])
def test_data(f, stack):
    check(stack, f, normal(3), normal(3))


def test_data_of_a_new_tensor():
    def f(x):
        made = torch.zeros(1)
        made.data = x * 2
        return made

    assert_close(vmap(f)(torch.ones(2, 3)), torch.full((2, 3), 2.0))


def test_as_strided_in_place_leaves_the_batch_its_shape():
    xs = torch.randn(3, 6)
    assert_close(vmap(lambda x: x.as_strided_((4, 3), (1, 1)) * 1)(xs), xs.unfold(1, 3, 1))
    with pytest.raises(RuntimeError, match="dense in memory"):
        vmap(lambda x: x.clone().as_strided_((2,), (1,)), 1)(xs)
    assert xs.shape == (3, 6)


def test_data_that_is_assigned_after_a_use_is_refused():
    def f(w):
        w.data = w.data.clamp(-1, 1)
        first = (2 * w).sum()
        w.data = w.data.clamp(-1, 1)
        return first + w.sum()

    with pytest.raises(RuntimeError, match=r"`\.data`"):
        torch.func.grad(f)(torch.randn(3))


def test_a_hook_that_holds_the_tensor_after_the_vmap():
    def f(x, n):
        mask, y = torch.zeros(3), x * 2
        mask[n] = 1
        y.register_hook(lambda g: g * mask)
        return y.sum()

    xs, ns = torch.randn(3, 3, requires_grad=True), torch.arange(3)
    vmap(f)(xs, ns).sum().backward()
    assert_close(xs.grad, 2 * torch.eye(3))
