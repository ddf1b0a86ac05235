"""Every run of a vmap's function finishes, so that its state ends as it should."""

import copy
import functools
import random
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from helpers.oracles import assert_close, loop, plain_grad
from helpers.programs import Counted, fallback_on


def of_both_signs(*shape):
    signs = torch.tensor([1.0, -1, -1, 1, -1, -1, -1]).view(-1, *[1] * len(shape))
    return (torch.rand(7, *shape) + 0.1) * signs


def either(x):
    return x.sin() if x.sum() > 0 else x.cos()


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("derive", [lambda f: f, grad], ids=["value", "grad"])
def test_each_start_has_its_end(derive, chunk_size):
    events = []

    def f(x):
        events.append("start")
        table = torch.zeros(2)
        table[1] = x.sum()
        y = either(table).sum()
        events.append("end")
        return y

    vmap(derive(f), chunk_size=chunk_size)(of_both_signs(3))
    assert events == ["start", "end"] * (2 if chunk_size is None else 3)


def test_a_function_with_numpy_inside_finishes_too(loops):
    depth = []

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            depth.append(1)
            y = torch.tensor(x.cpu().numpy()).sin() * len(depth)
            depth.pop()
            return y

    xs = torch.randn(3, 2)
    assert_close(vmap(Sine.apply)(xs), xs.sin())
    assert not depth


@pytest.mark.parametrize("late", [False, True])
def test_a_table_that_is_filled_once_stays_filled(late):
    table, filled = torch.zeros(3), []

    def f(x):
        y = either(x) if late else x
        if not filled:
            filled.append(table.copy_(torch.arange(3.0)))
        return either(y) + table

    xs = of_both_signs(3)
    got = vmap(f)(xs)
    assert table.tolist() == [0, 1, 2]
    assert_close(got, loop(f)(xs))


def test_a_check_that_is_made_once_does_not_confuse_later_runs():
    checked = []

    def f(x):
        if not checked:
            checked.append(bool(x.isfinite().all()))
        return either(x)

    xs = of_both_signs(3)
    assert_close(vmap(f)(xs), loop(f)(xs))


COUNTS = {
    "add": lambda counts, k: counts[k].add_(1),
    "assign": lambda counts, k: counts.__setitem__(k, counts[k] + 1),
    "index_add": lambda counts, k: counts.index_add_(0, torch.tensor([k]), torch.ones(1)),
}


@pytest.mark.parametrize("count", COUNTS.values(), ids=COUNTS)
def test_counting_after_the_samples_have_parted_raises(count):
    counts = torch.zeros(2)

    def f(x):
        count(counts, int(x > 0))
        return x

    with pytest.raises(RuntimeError, match="count each group of samples once"):
        vmap(f)(of_both_signs())


def test_spectral_norm_takes_one_step_for_all_runs():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
    layer.parametrizations.weight.original.data.normal_()
    twin, xs = copy.deepcopy(layer), of_both_signs(3)
    assert_close(vmap(lambda x: layer(either(x)))(xs), twin(loop(either)(xs)))
    assert_close(layer.state_dict(), twin.state_dict())


def test_a_coin_that_cannot_be_replayed_raises():
    coins = random.Random(0)
    toss = vmap(lambda p: p * 0 + 1 if coins.random() < p else p * 0)
    with pytest.raises(RuntimeError, match=r"did not repeat itself.*NumPy"):
        for _ in range(50):
            toss(torch.tensor([0.1, 0.5, 0.9]))


def test_rounding_that_depends_on_the_batch_is_no_such_coin():
    def f(x):
        rounds_up = torch._C._functorch.get_unwrapped(x).numel() == 4
        return x + 1 if x + 1e-12 * rounds_up > 0 else x - 1

    xs = torch.tensor([0.0, -1, -2, -3])
    assert vmap(f)(xs).tolist() == [1, -2, -3, -4]
    assert grad(lambda xs: vmap(f)(xs).sum())(xs).tolist() == [1] * 4


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_backward_after_a_branch_adds_each_sample_once(chunk_size):
    def f(w, x):
        root = (w * x.clamp(min=0)).sqrt()
        (w * x).sum().backward()
        (root if x.sum() > 0 else w.square() * x).sum().backward()
        return x

    xs, (w, twin) = of_both_signs(3), (torch.ones(3, requires_grad=True) for _ in range(2))
    vmap(functools.partial(f, w), chunk_size=chunk_size)(xs)
    loop(functools.partial(f, twin))(xs)
    assert_close(w.grad, twin.grad)


def test_a_sample_that_has_left_adds_no_nan_to_an_outer_gradient():
    def loss(w, over):
        def f(x):
            root = (w * x.clamp(max=0).neg()).sqrt()
            return root if x < 0 else w * x

        return over(f)(xs).sum()

    xs, w = of_both_signs(), torch.tensor(2.0)
    assert_close(grad(loss)(w, vmap), plain_grad(loss)(w, loop))


@pytest.mark.parametrize("mapped", [False, True], ids=["shared", "mapped"])
def test_an_outer_gradient_after_batch_norm(mapped):
    norm, xs = nn.BatchNorm1d(2), of_both_signs(4, 2)

    def run(over):
        buffers = {k: b.expand(7, *b.shape).clone() for k, b in norm.named_buffers()}
        buffers = buffers if mapped else {k: b[0] for k, b in buffers.items()}
        leaf = xs.clone().requires_grad_()
        f = lambda b, x: functional_call(norm, b, x).sin() * either(x)  # noqa: E731
        if over is vmap:
            ys = vmap(f, (0 if mapped else None, 0))(buffers, leaf)
        else:
            own = [{k: b[i].data if mapped else b for k, b in buffers.items()} for i in range(7)]
            ys = torch.stack(list(map(f, own, leaf)))
        return torch.autograd.grad(ys.sum(), leaf), buffers

    assert_close(run(vmap), run(loop))


def test_samples_that_have_left_cannot_raise_or_hang():
    def f(x, n):
        if n < 3:
            x = x * torch.arange(1.0, 4)[n]
            while x.sum() < 9:
                x = x * 2
        return x

    xs, ns = torch.tensor([[1.0], [0], [2], [-1], [3]]), torch.tensor([0, 7, 1, 9, 2])
    with fallback_on():
        assert_close(vmap(f)(xs, ns), loop(f)(xs, ns))


def test_peeling_off_one_group_at_a_time_takes_one_run_for_each():
    def f(n):
        return torch.tensor(next(k for k in range(20) if n == k))

    ns, counted = torch.arange(60) % 20, Counted(f)
    assert torch.equal(vmap(counted)(ns), ns) and counted.calls == 20


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed")
def test_a_collective_in_a_call_that_splits_raises(tmp_path):
    program = f"""
        import pytest, torch, torch_batchrules
        import torch.distributed as dist
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        def total(x):
            dist.all_reduce(y := torch.ones(()))
            return x * y
        either, xs = lambda x: x if x > 0 else -x, torch.tensor([1.0, -1, 2])
        assert torch.equal(torch.vmap(total)(xs), xs)
        for f in (lambda x: either(total(x)), lambda x: total(either(x))):
            with pytest.raises(RuntimeError, match="collective"):
                torch.vmap(f)(xs)
        assert torch.equal(torch.vmap(either)(xs), xs.abs())
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


def shift_and_back(w, x):
    w.add_(1)
    y = either(x) * w
    w.sub_(1)
    return y


def swap_and_back(w, x):
    old = w.clone()
    w.copy_(torch.ones(3))
    y = either(x) * w
    w.copy_(old)
    return y


def clamp_late(w, x):
    return either(x) * w.clamp_(max=1)


@pytest.mark.parametrize("f", [shift_and_back, swap_and_back, clamp_late])
def test_writes_into_a_shared_tensor_that_every_sample_leaves_alike(f):
    xs, (w, twin) = of_both_signs(3), torch.tensor([[0.5, 1.5, 2]] * 2).unbind()
    assert_close((vmap(f, (None, 0))(w, xs), w), (loop(f, (None, 0))(twin, xs), twin))


def test_a_counter_that_is_read_first_has_one_value_in_all_runs():
    def f(x):
        y = x * step
        step.add_(1)
        return either(y)

    step, xs = torch.ones(()), of_both_signs(3)
    assert_close(vmap(f)(xs), loop(either)(xs))
    assert step == 2


def test_a_flag_that_some_set_and_others_have_read_raises():
    scale = torch.ones(())
    with pytest.raises(RuntimeError, match="a tensor that they share"):
        vmap(lambda x: x * (scale.fill_(2) if x > 0 else scale))(of_both_signs())


def test_a_one_time_check_may_part_the_samples():
    seen = []

    def f(x):
        if not seen:
            seen.append(bool(x > 0))
        return x * 2

    xs = of_both_signs()
    assert_close(vmap(f)(xs), xs * 2)


def test_a_coin_that_guards_a_branch_raises():
    coins = random.Random(0)
    with pytest.raises(RuntimeError, match="did not repeat itself"):
        for _ in range(50):
            vmap(lambda x: either(x) if coins.random() < 0.5 else x)(of_both_signs())


def test_a_number_that_rounds_differently_is_proved_so_once():
    sizes = []

    def f(x):
        sizes.append(torch._C._functorch.get_unwrapped(x).numel())
        return x + 1e-30 * (x * sizes[-1]).item()

    xs = torch.rand(15)
    with fallback_on():
        assert_close(vmap(f)(xs), xs)
    assert sum(sizes) <= 4 * 15


def test_a_later_run_has_the_strides_of_the_arguments():
    xs = of_both_signs(2, 3).mT
    assert_close(vmap(lambda x: either(x.T.view(-1)))(xs), loop(either)(xs.mT.flatten(1)))


def test_a_function_with_effects_is_not_run_twice():
    class Adding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            state["total"] += x
            return x * x.sum().item()

    def f(x):
        return Adding.apply(x, state := {"total": torch.zeros(3)}), state["total"]

    xs = of_both_signs(3)
    with fallback_on():
        assert_close(vmap(f)(xs), loop(f)(xs))
