"""A shared tensor that some samples overwrite, and others read."""

import itertools

import pytest
import torch
from torch.func import grad, vmap

from helpers.oracles import assert_close, loop
from helpers.programs import Counted, fallback_on

READS = {
    "operand": lambda s: s * 1,
    "list": lambda s: torch.cat([s, s])[:2],
    "cast": lambda s: s.float(),
    "tolist": lambda s: torch.tensor(s.tolist()),
    "numpy": lambda s: torch.tensor(s.numpy(force=True).copy()),
}


def flag(read=READS["operand"]):
    """Samples of kind 1 overwrite a tensor, those of kind 2 read it, and the others do neither."""
    scale = torch.ones(2)

    def f(x, kind):
        if kind == 1:
            return x * scale.fill_(2)
        return x * read(scale) if kind == 2 else x * torch.ones(2)

    return f


def right_or_refused(make, *args):
    """Returns whether vmap has given the loop's result. Otherwise it must have raised."""
    try:
        with fallback_on():
            got = vmap(make())(*args)
    except RuntimeError as error:
        assert "order of the samples" in str(error)
        return False
    assert_close(got, loop(make())(*args))
    return True


@pytest.mark.parametrize("requires_grad", [False, True])
def test_each_order_of_the_samples(requires_grad):
    xs = torch.randn(4, requires_grad=requires_grad)
    orders = itertools.product(range(3), repeat=4)
    right = {kinds for kinds in orders if right_or_refused(flag, xs, torch.tensor(kinds))}
    assert right >= set(itertools.product([0, 1], repeat=4))
    assert (1, 2, 1, 1) in right and (requires_grad or (2, 2, 2, 1) in right)
    assert (2, 1, 1, 1) not in right


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_each_way_to_read(read):
    assert not right_or_refused(lambda: flag(read), torch.randn(4), torch.tensor([2, 1, 1, 1]))


def test_under_grad_and_in_a_nested_vmap():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            return x * (self.scale.fill_(2) if x > 0 else self.scale)

    xs = torch.tensor([-1.0, 1, 2, 3])
    with pytest.raises(RuntimeError, match="order of the samples"):
        vmap(grad(Layer()))(xs)
    with pytest.raises(RuntimeError, match="order of the samples"):
        vmap(vmap(Layer()))(xs.expand(2, 4))


def test_samples_that_read_and_then_overwrite():
    def make():
        scale = torch.ones(())
        return lambda x: (x * scale, scale.fill_(2))[0] if x > 0 else x

    assert not right_or_refused(make, torch.tensor([1.0, -1, 2, 3]))


def test_writing_the_value_that_is_there_needs_no_further_run():
    scale = torch.ones(())
    f = Counted(lambda x: x * (scale.fill_(1) if x > 0 else scale))
    xs = torch.tensor([-1.0, 1, 2, 3])
    assert_close(vmap(f)(xs), xs)
    assert f.calls == 2


def test_nor_does_a_scratch_tensor_that_each_sample_fills():
    scratch = torch.zeros(2)

    def f(x):
        x = x.sin() if x > 0 else x.cos()
        return x * scratch[0].fill_(2) + scratch[1].fill_(3)

    xs, counted = torch.tensor([-1.0, 1, 2, 3]), Counted(f)
    assert_close(vmap(counted)(xs), loop(f)(xs))
    assert counted.calls == 2


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("kinds", [[2, 1, 1, 1, 1], [2, 0, 0, 0, 1], [1, 0, 0, 0, 2]])
def test_a_table_with_a_flag_is_filled_once_for_all(kinds, requires_grad):
    def make():
        table, is_filled = torch.zeros(()), torch.tensor(False)

        def f(x, kind):
            if not (number := int(kind)):
                return x
            if not is_filled:
                table.fill_(3)
                is_filled.fill_(True)
            return x * table + number

        return f

    assert right_or_refused(make, torch.randn(5, requires_grad=requires_grad), torch.tensor(kinds))


def test_the_further_run_has_the_same_draws_and_adds_no_gradient():
    table, filled, w = torch.zeros(()), [], torch.ones((), requires_grad=True)

    def f(x):
        (w * x).backward()
        if x > 0:
            x = x + (torch.rand(()) > 2).item()
        if not filled:
            filled.append(table.fill_(3))
        return x * table

    xs = torch.tensor([-1.0, 1, 2, 3])
    assert_close((vmap(f, randomness="different")(xs), w.grad), (3 * xs, xs.sum()))


def test_an_overwrite_before_the_samples_part_happens_once_for_all_runs():
    def f(x):
        y = x * scale
        scale.fill_(2)
        return y if x > 0 else -y

    scale, xs = torch.ones(()), torch.tensor([-1.0, 1, 2, 3])
    assert_close(vmap(f)(xs), xs.abs())
    assert scale == 2


@pytest.mark.parametrize("remembers", [False, True])
def test_a_table_with_a_row_for_each_key(remembers):
    table, filled = torch.zeros(2), set()

    def f(x):
        if (key := int(x > 0)) not in filled:
            table[key] = key + 3
            if remembers:
                filled.add(key)
        return x * table[key]

    assert_close(vmap(f)(torch.tensor([-1.0, 1, 2, 3])), torch.tensor([-3.0, 4, 8, 12]))


def test_the_further_run_updates_no_running_statistics():
    def make(norm):
        table, filled = torch.zeros(()), []

        def f(x):
            y = norm(x if x.sum() > 0 else -x)
            if not filled:
                filled.append(table.fill_(3))
            return y * table

        return f

    xs = torch.rand(4, 5, 2) * torch.tensor([-1.0, 1, 1, 1]).view(4, 1, 1)
    norm, twin = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    assert_close(vmap(make(norm))(xs), loop(make(twin))(xs))
    assert_close(norm.state_dict(), twin.state_dict())
