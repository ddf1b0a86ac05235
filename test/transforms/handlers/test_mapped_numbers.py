"""Windows at a mapped start, and tensors made of mapped numbers. Neither splits the vmap."""

import pytest
import torch
from torch.func import grad, vmap

from helpers.oracles import assert_close, loop, plain_grad
from helpers.programs import Counted, fallback_on


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def add_in_window(x, i):
    out = torch.zeros(6, 6)
    out[i : i + 2] += x[:2]
    return out


WINDOWS = {
    "rows": lambda x, i: x[i : i + 2],
    "from the end": lambda x, i: x[i - 6 : i - 4],
    "with a step": lambda x, i: x[..., i : i + 3 : 2],
    "two": lambda x, i: x[i : i + 2, 3 - i : 6 - i],
    "after a number": lambda x, i: x[None, i, i : i + 2],
    "before a list": lambda x, i: x[i : i + 2, [0, 3]],
    "empty": lambda x, i: x[i + 1 : i] + x.sum(),
    "of a shared table": lambda x, i: x[0, :3] * torch.arange(9.0)[i : i + 3],
    "narrow": lambda x, i: x.narrow(-1, i, 3),
    "narrow from the end": lambda x, i: torch.narrow(x, 0, i - 6, 2),
    "assignment": lambda x, i: put(x, (slice(1, None), slice(i, i + 2)), x[0, :2]),
    "augmented": add_in_window,
}


@pytest.mark.parametrize("f", WINDOWS.values(), ids=WINDOWS)
def test_a_window_is_a_gather(f):
    xs, starts = torch.randn(8, 6, 6), torch.arange(8) % 4
    assert_close(vmap(f)(xs, starts), loop(f)(xs, starts))
    loss = Counted(lambda x, i: f(x, i).sin().sum())
    got = vmap(grad(loss))(xs, starts)
    assert loss.calls == 1
    assert_close(got, loop(plain_grad(loss))(xs, starts))


def write_through(x, i):
    x = x.clone()
    x[i : i + 2].zero_()
    x.narrow(0, i, 1).add_(3)
    return x


@pytest.mark.parametrize("f", [lambda x, i: x[i : i + 3].sum(), write_through])
def test_a_window_that_is_cut_short_or_written_through(f):
    xs, starts = torch.randn(8, 4), torch.arange(8) % 4
    assert_close(vmap(f)(xs, starts), loop(f)(xs, starts))


def test_narrow_out_of_range_has_eagers_error():
    with fallback_on(), pytest.raises(RuntimeError, match="exceeds dimension size"):
        vmap(lambda x, i: x.narrow(0, i, 2))(torch.randn(3, 4), torch.tensor([0, 3, 1]))


LISTS = {
    "matrix": lambda x, n: torch.tensor([[x[0].cos(), -1e-9], (0, x[1])]),
    "integers": lambda x, n: torch.tensor([n, 2, n > 1]),
    "dtype": lambda x, n: torch.tensor(data=[x[0] * 9, n], dtype=torch.float16),
    "one element each": lambda x, n: torch.as_tensor([x[:1].float(), x[1:].float()]),
    "complex": lambda x, n: torch.asarray([x[0], 1j]),
    "new_tensor": lambda x, n: x.new_tensor([n * 9, 1]),
}


@pytest.mark.parametrize("f", LISTS.values(), ids=LISTS)
def test_a_list_of_mapped_numbers(f):
    xs, ns, counted = torch.randn(5, 2), torch.arange(5), Counted(f)
    assert_close(vmap(counted)(xs, ns), loop(f)(xs, ns))
    assert counted.calls == 1


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_as_in_eager_no_gradient_flows_through_a_list():
    f = lambda x: (torch.tensor([x[1], 1.0]) * x).sum()  # noqa: E731
    xs = torch.randn(4, 2)
    assert_close(vmap(grad(f))(xs), loop(plain_grad(f))(xs))


def test_a_list_of_mapped_vectors_has_eagers_error():
    with pytest.raises((ValueError, TypeError), match=r"one element|single element"):
        vmap(lambda x: torch.tensor([x, x]))(torch.ones(3, 2))


def doubling_two_rows(x, i):
    x = x.clone()
    torch._foreach_mul_([x[i], x[i + 1]], 2.0)
    return x.square().sum()


def advancing_the_index(x, i):
    i, out = i.clone(), torch.zeros_like(x)
    for _ in range(2):
        out[i] = x[i].sin()
        i += 1
    return out.square().sum()


def clearing_a_window(x, i):
    x = x.clone()
    x.unfold(0, 3, 1)[i] = 0
    return x.sum()


@pytest.mark.parametrize("f", [doubling_two_rows, advancing_the_index, clearing_a_window])
def test_writes_at_several_positions(f):
    x, i = torch.randn(3, 5).double(), torch.tensor([0, 2, 0])
    assert_close(vmap(f)(x, i), loop(f)(x, i))
    assert_close(vmap(grad(f))(x, i), loop(plain_grad(f))(x, i))


def test_a_write_through_a_window_of_unfold_has_no_derivative():
    def f(x, i):
        x = x.clone()
        x.unfold(0, 3, 1)[i].mul_(2)
        return x.sum()

    x, i = torch.randn(3, 5).double(), torch.tensor([0, 2, 1])
    assert_close(vmap(f)(x, i), loop(f)(x, i))
    with pytest.raises(RuntimeError, match="elements overlap"):
        vmap(grad(f))(x, i)
