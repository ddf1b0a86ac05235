"""Running a function again changes neither what it writes nor what it draws."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.utils.checkpoint import checkpoint

from helpers.oracles import assert_close, loop
from helpers.programs import fallback_on, mlp


def either(x):
    return x.sin() if x.sum() > 0 else x.cos()


def test_an_argument_is_written_once():
    def f(x):
        x += 1
        y = either(x)
        x[0] *= 2
        return y

    xs = torch.randn(3, 8) - 1
    twin = xs.clone()
    assert_close(vmap(f, 1)(xs), loop(f, 1)(twin))
    assert_close(xs, twin)


def test_a_shared_tensor_is_written_once_as_without_a_split():
    count, seen = torch.zeros(()), torch.zeros(2)

    def f(x):
        count.add_(1)
        seen[int(x > 0)] = 1
        return x * count

    xs = torch.randn(8)
    assert_close(vmap(f)(xs), xs)
    assert count == 1 and seen.all()


def test_writes_that_have_no_one_answer_raise():
    xs, shared = torch.tensor([1.0, -1, 2]), torch.zeros(())
    with pytest.raises(RuntimeError, match="different values into a tensor that they share"):
        vmap(lambda x: x + shared.fill_(1 if x > 0 else 2))(xs)
    with pytest.raises(RuntimeError, match="cannot be undone"):
        vmap(lambda x: either(x.mul_(2)))(xs[:, None].repeat(1, 1 << 17))
    with pytest.raises(RuntimeError, match="shares its memory"):
        vmap(lambda x, y: either(x.mul_(2)) + y)(xs, xs.view(3))


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("shape", [(7,), (2, 4)])
@pytest.mark.parametrize("differentiate", [False, True])
def test_running_statistics_take_the_samples_in_order(momentum, shape, differentiate):
    norm, xs = nn.BatchNorm1d(3, momentum=momentum), torch.randn(*shape, 5, 3)
    twin = copy.deepcopy(norm)

    def f(x):
        return (norm(x) * either(x)).sum()

    f = grad(f) if differentiate else f
    for _ in shape:
        f = vmap(f)
    with fallback_on():
        f(xs)
    for x in xs.view(-1, 5, 3):
        twin(x)
    assert_close(norm.state_dict(), twin.state_dict())


def test_an_ensembles_own_buffers():
    nets, x = [mlp(nn.BatchNorm1d(4)) for _ in range(6)], torch.randn(5, 3)
    state = stack_module_state(nets)
    got = vmap(lambda s: either(functional_call(nets[0], s, x)))(state)
    assert_close(got, torch.stack([either(net(x)) for net in nets]))
    assert_close(state[1], stack_module_state(nets)[1])


def test_backward_adds_each_sample_once():
    w, xs = torch.ones(3, requires_grad=True), torch.randn(8, 3)

    def f(x):
        (w * x).sum().backward()
        return either(x)

    vmap(f)(xs)
    assert_close(w.grad, xs.sum(0))


DRAWS = {
    "rand": lambda x, g: torch.rand(()),
    "generator": lambda x, g: torch.rand((), generator=g),
    "in place": lambda x, g: x.clone().uniform_(),
    "dropout": lambda x, g: F.dropout(x.expand(20) + 1, 0.5).eq(0)[3] * 1.0,
    "bernoulli": lambda x, g: torch.bernoulli(x + 0.5),
    "gamma": lambda x, g: (-torch._standard_gamma(x + 1)).exp(),
    "rrelu": lambda x, g: -F.rrelu(x - 1, 0, 1, training=True),
    "multinomial": lambda x, g: torch.multinomial(x.expand(2) + 1, 1)[0] * 1.0,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_sample_keeps_the_draw_that_chose_its_branch(draw):
    def f(x):
        u = draw(x, generator)
        return u, u + 1 if u > 0.5 else u - 1

    xs, generator = torch.zeros(64), torch.Generator()
    for seed in range(2):
        torch.manual_seed(seed), generator.manual_seed(seed)
        want = vmap(lambda x: draw(x, generator), randomness="different")(xs)
        torch.manual_seed(seed), generator.manual_seed(seed)
        u, y = vmap(f, randomness="different")(xs)
        assert torch.allclose(u, want, 0, 1e-15) and torch.equal(y > u, u > 0.5)


@pytest.mark.parametrize("shape", [(4000,), (2, 2000)])
def test_later_draws_are_new_and_a_stopping_time_is_geometric(shape):
    def f(x):
        count = 0
        while count < 4 and torch.rand(()) < 0.5:
            count += 1
        return x + count, torch.rand(count + 1)[-1]

    for _ in shape:
        f = vmap(f, randomness="different")
    counts, later = f(torch.zeros(shape))
    shares = counts.long().flatten().bincount() / 4000
    assert_close(shares, torch.tensor([8, 4, 2, 1, 1]) / 16, 0.025)
    assert len(torch.cat([later.flatten(), torch.rand(4000)]).unique()) == 8000


def test_the_same_draws_in_every_group():
    ys = vmap(lambda x: (torch.rand(2), either(x), torch.rand(2)), randomness="same")(
        torch.randn(8)
    )
    assert (ys[0] == ys[0][0]).all() and (ys[2] == ys[2][0]).all() and (ys[0] != ys[2]).all()


@pytest.mark.parametrize("around", [lambda f, x: f(x), checkpoint], ids=["plain", "checkpoint"])
def test_dropouts_gradient_has_the_mask_of_its_result(around):
    def loss(x):
        y = around(lambda x: F.dropout(x, 0.5), x)
        z = around(lambda x: F.dropout(x, 0.5), y) * (1 if y.sum() > 0 else -1)
        return z.sum(), z

    xs = torch.randn(12, 6)
    gradients, zs = vmap(grad(loss, has_aux=True), randomness="different")(xs)
    assert_close(gradients * xs, zs)


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_no_number_comes_twice_in_any_thread(randomness, chunk_size):
    others = []

    def f(x):
        first = torch.rand(())
        if chunk_size is None:
            (thread := threading.Thread(target=lambda: others.append(torch.rand(())))).start()
            thread.join()
        return first, torch.rand(3)[2] if x > 0 else first

    mapped = vmap(f, randomness=randomness, chunk_size=chunk_size)
    calls = [torch.cat(mapped(torch.tensor([1.0, -1, 1, -1, -1, -1]))) for _ in range(3)]
    numbers = [*torch.cat([y.unique() for y in calls]).tolist(), *map(float, others)]
    numbers += torch.rand(50).tolist()
    assert len(set(numbers)) == len(numbers)
    assert len(calls[0].unique()) == (2 if randomness == "same" else 8)


def test_the_same_stream_for_parameters_that_differ_by_group():
    def f(x):
        mean = torch.full((3,), 5.0 if x > 0 else -5.0)
        return torch.normal(mean, 1.0) - mean

    ys = vmap(f, randomness="same")(torch.tensor([1.0, -1, -1]))
    assert_close(ys, ys[:1].expand(3, 3))


def test_a_draw_that_is_changed_in_place_or_made_inside_attention():
    def f(x):
        u = torch.rand(()).sub_(0.5)
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).sum()
        return u, y, torch.tensor([float(bool(u > 0)), float(bool(y > 3))])

    u, y, flags = vmap(f, randomness="different")(torch.ones(64, 1, 1, 3, 1))
    assert torch.equal(flags > 0, torch.stack([u > 0, y > 3], 1)) and u.min() > -0.5


def test_the_gradient_of_a_gamma_is_that_of_the_number_it_keeps():
    def total(a):
        ys = vmap(
            lambda a: (y := torch._standard_gamma(a)) * (1 if y > 2 else -1), 0, 0, "different"
        )(a)
        return ys.abs().sum(), ys.abs()

    a = torch.full((32,), 2.3)
    slopes, ys = grad(total, has_aux=True)(a)
    assert_close(slopes, torch._standard_gamma_grad(a, ys))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_a_seed_for_each_sample(randomness):
    def f(seed):
        return torch.rand(3, generator=torch.Generator().manual_seed(int(seed)))

    seeds = torch.tensor([1, 2, 3])
    assert_close(vmap(f, randomness=randomness)(seeds), loop(f)(seeds))


def test_wishart():
    scales = torch.eye(2).expand(2000, 2, 2)
    draws = vmap(lambda s: D.Wishart(torch.tensor(5.0), s).rsample(), randomness="different")(
        scales
    )
    assert_close(draws.mean(0), 5 * torch.eye(2), 0.2)


def test_a_function_that_branches_under_two_vmaps_before_another_read(loops):
    class Forked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin() if x[0] > 0 else x.tanh()

    def cell(x):
        h = Forked.apply(x)
        return h[h > 0].sum()

    for seed in range(20):
        torch.manual_seed(seed)
        x = torch.randn(3, 3, 3).double()
        assert_close(vmap(vmap(cell))(x), loop(loop(cell))(x))


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_an_inner_vmap_shares_numbers_that_an_outer_one_maps(draw):
    inner = vmap(lambda x: draw(()) + x, randomness="same")
    first, second = vmap(inner, randomness="different")(torch.zeros(3, 2)).T
    assert torch.equal(first, second) and len(first.unique()) == 3
