"""Functions that read mapped values: they answer where the samples agree, and else split."""

import contextlib
import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch.func import grad, jvp, vmap

from helpers.oracles import assert_close, loop, normal, plain_grad, plain_jvp
from helpers.programs import Counted, check, fallback_on, two_orders

READS = {
    "bool": lambda n: bool(n.sum() > 0),
    "truth of a number": lambda n: bool(n[0] * 3.5),
    "item": lambda n: n[0].item(),
    "int": lambda n: int(n[0]),
    "float": lambda n: float(n[0] / 2),
    "list index": lambda n: [5, 6, 7][n[0]],
    "range": lambda n: sum(range(n[0] + 2)),
    "tolist": lambda n: sum(n.tolist()),
    "equal": lambda n: torch.equal(n, n.flip(0)),
    "allclose": lambda n: torch.allclose(n.double(), n.flip(0).double()),
    "slice bound": lambda n: torch.arange(5.0)[: n[0] + 1].sum(),
    "format": lambda n: len(f"{n[0] * 10:d}"),
    "in": lambda n: 0 in n,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("groups,runs", [(1, 1), (2, 2)])
def test_reads(read, groups, runs):
    ns = torch.tensor([[0, 0], [2, 1]])[torch.arange(12) % groups]
    xs, loss = torch.randn(12, 3), Counted(lambda x, n: (x * (1 + read(n))).sin().sum())
    got = vmap(grad(loss))(xs, ns)
    assert loss.calls == runs
    assert_close(got, loop(plain_grad(loss))(xs, ns))


def test_only_the_truth_of_a_number_must_agree():
    f = Counted(lambda x: x.sum() if x.sum() else x.prod())
    vmap(grad(f))(torch.randn(8, 2))
    assert f.calls == 1


def test_nans_agree():
    f = Counted(lambda x: x + x.item())
    assert vmap(f)(torch.full((8,), torch.nan)).isnan().all() and f.calls == 1


def huber(x, w):
    error = (x @ w).abs()
    return (error.square() / 2 if error < 1 else error - 0.5,)


@two_orders
def test_a_branch_under_each_transform(stack):
    with fallback_on():
        check(stack, huber, normal(3), normal(3))


def test_one_samples_exception_is_raised():
    xs = torch.rand(6, 2)
    xs[4, 1] = -1
    with pytest.raises(ValueError, match="scale"):
        vmap(lambda x: D.Normal(0.0, x, validate_args=True).entropy())(xs)


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_the_function_cannot_swallow_a_split(caught):
    def f(x):
        with contextlib.suppress(caught):
            if x > 0:
                return x.exp()
        return x

    xs = torch.randn(9)
    assert_close(vmap(f)(xs), loop(f)(xs))


def test_nearly_a_loop_warns_once_at_the_users_line():
    def f(x):
        return x / x.item()

    with pytest.raises(RuntimeError, match=r"test_branches.py:\d+ .* fallback is off"):
        vmap(f)(torch.randn(8))
    with fallback_on(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert_close(vmap(f, chunk_size=8)(torch.randn(24)), torch.ones(24))
    assert [(w.filename, w.lineno) for w in seen] == [(__file__, f.__code__.co_firstlineno + 1)]


def test_numpy_gets_each_sample(loops):
    xs = torch.randn(4, 3)
    assert_close(vmap(lambda x: x + float(x.numpy().max()))(xs), xs + xs.amax(1, True))


@pytest.mark.parametrize(
    "f,cause",
    [
        (lambda x: x[x > 0], "nonzero has a dynamic shape"),
        (lambda x: x if x[0] > 0 else x[1:], "a value was read"),
        (lambda x: (x,) if x[0] > 0 else {"x": x}, "a value was read"),
        (lambda x: x[: int(x[0].tolist())], "a value was read"),
    ],
)
def test_results_that_do_not_fit_name_the_line_that_split_them(f, cause):
    line = f.__code__.co_firstlineno
    with pytest.raises(RuntimeError, match=rf"test_branches.py:{line}: .*{cause}"):
        vmap(f)(torch.tensor([[2.0, -1], [1, 1], [-1, 1]]))


def test_results_that_cannot_be_stacked():
    xs = torch.tensor([[1.0, -1], [1, 1], [-1, 1]])
    with pytest.raises(RuntimeError, match=r"shapes differ: \(1,\), \(2,\)"):
        vmap(lambda x: x[x > 0])(xs)
    with pytest.raises(RuntimeError, match="differ in structure"):
        vmap(lambda x: (x,) if x[0] > 0 else {"x": x})(xs)
    with pytest.raises(ValueError, match="out_dim is None, differs"):
        vmap(lambda x: (x, bool(x[0] > 0)), out_dims=(0, None))(xs)
    assert vmap(lambda x: (x if x[0] > 0 else -x, "same"), out_dims=(0, None))(xs)[1] == "same"


def test_with_no_values_it_raises_unless_there_are_no_samples():
    assert vmap(lambda x: x * x.item())(torch.ones(0)).shape == (0,)
    with pytest.raises(RuntimeError, match="vmap"):
        vmap(lambda x: x * x.item())(torch.ones(3, device="meta"))


@pytest.mark.parametrize("out_dims", [0, -1])
def test_large_results_of_a_large_group(out_dims):
    """That group leaves room for the others, which must overwrite nothing that is not its own."""
    table = torch.randn(1 << 15)

    def f(x):
        y = table * x if x > 0 else table + x
        return y, y if x > 0 else -y, table if x > 0 else 2 * table, x, y * 2

    xs, before = torch.tensor([1.0, -2, 3, 4, 5, -6, 7, 8]), table.clone()
    want = [y.movedim(0, out_dims) for y in loop(f)(xs)]
    assert_close(list(vmap(f, out_dims=out_dims)(xs)), want)
    assert torch.equal(table, before)


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


MASKED = {
    "sum": lambda x: x[x > 0].square().sum(),
    "rows": lambda x: x[x[:, 0] > 0].sum(0),
    "columns": lambda x: x[:, x[0] > 0].sum(1),
    "beside an index": lambda x: x[x[:, 0] > 0, 1].sum(),
    "shared tensor": lambda x: (torch.arange(6.0).view(3, 2)[x > 0] * x[0, 0]).sum(),
    "masked_select": lambda x: x.masked_select(x[0] > 0).exp().sum(),
    "nonzero": lambda x: x.sum() * (x > 0).nonzero().sum(0),
    "where": lambda x: x[torch.where(x > 0)].sum(),
    "argwhere": lambda x: x.sum() * (x > 0).argwhere().sum(0),
    "put": lambda x: put(x, x > 0, x[x > 0].sin()),
    "put rows": lambda x: put(x, x[:, 0] > 0, x[x[:, 0] > 0].cos()),
    "unique": lambda x: x * sum(t.sum() for t in x.detach().round().unique(True, True, True)),
    "consecutive": lambda x: x * (x > 0).long().unique_consecutive(False, True)[1].square().sum(),
    "unique rows": lambda x: x * len((x > 0).long().unique(dim=0)),
    "bincount": lambda x: x * (x > 0).long().flatten().bincount()[-1],
    "repeat": lambda x: x[0].repeat_interleave((x[1] > 0).long() + 1).sum(),
    "one_hot": lambda x: x * F.one_hot((x[0] > 0).long()).shape[1],
}


@pytest.mark.parametrize("f", MASKED.values(), ids=MASKED)
@pytest.mark.parametrize("stack", ["vmap", "vmap vjp", "vjp vmap", "vmap jvp", "vmap vmap"])
def test_shapes_that_depend_on_values(f, stack):
    with fallback_on():
        check(stack, lambda x: (f(x),), normal(3, 2))


def test_a_pullback_does_not_see_the_masks_of_another_group():
    def squares(x):
        selected, pull_back = torch.func.vjp(lambda x: x.masked_select(x > 0), x)
        return pull_back(selected)[0]

    x = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    assert_close(vmap(squares)(x), x.relu())


def test_a_way_writes_into_a_tensor_that_was_kept_from_a_grad():
    def f(x):
        kept = []
        torch.func.grad(lambda x: kept.append(x.detach() * 2) or x.sum())(x)
        torch.cond(x.sum() > 0, lambda: kept[0].add_(1) * 1, lambda: kept[0] * 1)
        return kept[0] * 1

    x = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    assert_close(vmap(f)(x), 2 * x + torch.tensor([[0.0], [1.0]]))


UNSPLIT = {
    "scalar under a mask": lambda x, n: put(x, x > 0, 2.0),
    "tensor under a mask": lambda x, n: put(x, x > 0, x.sum()),
    "row under a mask": lambda x, n: put(x, x[:, 0] > 0, x[:1].sin()),
    "column under a mask": lambda x, n: put(x, (slice(None), x[0] > 0), x[0, 0]),
    "one_hot": lambda x, n: F.one_hot(n, 3) * x,
    "index": lambda x, n: x[n],
    "two indices": lambda x, n: x[n, 2 - n],
    "after an ellipsis": lambda x, n: x[None, ..., n - 3],
    "beside a list": lambda x, n: x[[0, 2], n],
    "chained": lambda x, n: x[n][n],
    "of a shared table": lambda x, n: x * torch.arange(9.0).view(3, 3)[n, 1:].sum(),
    "assignment": lambda x, n: put(x, n, x[0].cos()),
    "assignment of a part": lambda x, n: put(x, (slice(1, None), n), 4.0),
}


def add_at(x, n):
    x = x.clone()
    x[n] += x[0, 0].clone()
    return x


@pytest.mark.parametrize("f", [*UNSPLIT.values(), add_at], ids=[*UNSPLIT, "augmented"])
def test_what_needs_no_split(f):
    xs, ns = torch.randn(9, 3, 3), torch.arange(9) % 3
    for transform, plain in (lambda f: f,) * 2, (grad, plain_grad):
        loss = Counted(lambda x, n: f(x, n).sin().sum())
        got = vmap(transform(loss))(xs, ns)
        assert loss.calls == 1
        assert_close(got, loop(plain(loss))(xs, ns))


def write_through(x, n):
    x = x.clone()
    x[n][1] = 5.0
    return x


def read_after_a_write(x, n):
    x = x.clone()
    row = x[n]
    x *= 2
    return row


def halve_the_largest(x, n):
    x = x.flatten() * 1
    for _ in range(3):
        x[x.argmax()].mul_(0.5)
    return x


def write_through_two(x, n):
    table = torch.zeros(3, 3)
    row, position = table[n], n.clone()
    column = table.T[position]
    position.zero_()
    row[2 - n].add_(x[0, 0])
    return table + row + column[:, None] * x


def write_without_history(x, n):
    x = x * 2
    x[n].data.clamp_(-1, 1)
    return x


@pytest.mark.parametrize(
    "f",
    [
        write_through,
        read_after_a_write,
        halve_the_largest,
        write_through_two,
        write_without_history,
    ],
)
def test_a_mapped_index_still_gives_a_view(f):
    xs, ns = torch.randn(9, 3, 3), torch.arange(9) % 3
    counted = Counted(f)
    assert_close(vmap(counted)(xs, ns), loop(f)(xs, ns))
    assert counted.calls == 1
    nested = vmap(vmap(f, (0, None)), (None, 0))(xs, ns)
    assert_close(nested, loop(loop(f, (0, None)), (None, 0))(xs, ns))
    loss = lambda x, n: f(x, n).sin().sum()  # noqa: E731
    want = loop(plain_grad(loss))(xs, ns)
    assert_close(vmap(grad(loss))(xs, ns), want)
    assert_close(grad(lambda xs: vmap(loss)(xs, ns).sum())(xs), want)


def test_bad_indices_raise():
    xs = torch.randn(2, 3)
    with pytest.raises(IndexError, match="out of bounds"):
        vmap(lambda x, n: x[n])(xs, torch.tensor([0, 3]))
    with pytest.raises(IndexError, match="shape of the mask"):
        vmap(lambda x: x[x[:2] > 0])(xs)
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        vmap(lambda n: F.one_hot(n, 3))(torch.tensor([0, 3]))


def test_lengths_of_packed_sequences():
    def f(x, lengths):
        return torch.nn.utils.rnn.pack_padded_sequence(x, lengths).data.sum()

    xs, lengths = torch.randn(4, 3, 2, 2), torch.tensor([[3, 1], [2, 2]] * 2, device="cpu")
    assert_close(vmap(f)(xs, lengths), loop(f)(xs, lengths))


def fill(x, w):
    out = torch.zeros(3)
    out[:2] = x[1:]
    out[2] = w[0] * x[0]
    return out


def halve(x, w):
    while x.abs().max() > 1:
        x = x / 2
    return x


STEPS = [
    lambda x, w: (x * w).tanh(),
    lambda x, w: x.sin() if x[0] > 0 else x * w,
    lambda x, w: x + w if w[1] > 0 else x.cos(),
    lambda x, w: x + x[x > 0].sum(),
    lambda x, w: put(x, x < 0, w[2]),
    lambda x, w: x * w[x.argmax()],
    lambda x, w: put(w, x.argmin(), x[0]),
    lambda x, w: x * (1 + int((x > 0).sum())),
    fill,
    halve,
]


def stacked_along(dim, f):
    return lambda *args: f(*args).movedim(0, dim)


def random_call(seed):
    """A program under two vmaps, with random dimensions and chunks, and its loop."""
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=4)

    def f(x, w):
        for step in steps:
            x = step(x, w)
        return x.square().sum()

    ours, plain = rng.choice([(f, f), (grad(f), plain_grad(f))])
    args = [torch.randn(3, generator=torch.Generator().manual_seed(seed + i)) for i in (0, 999)]
    for size in rng.sample([1, 3, 5], rng.randint(1, 2)):
        dims = [rng.choice([None, 0, -1, x.dim()]) for x in args]
        dims[0] = 0 if dims == [None, None] else dims[0]
        args = [
            x if d is None else torch.stack([x * rng.gauss(0, 1) for _ in range(size)], d)
            for x, d in zip(args, dims, strict=True)
        ]
        out = rng.choice([0, -1])
        ours = vmap(ours, tuple(dims), out, chunk_size=rng.choice([None, None, 2]))
        plain = stacked_along(out, loop(plain, tuple(dims)))
    return ours, plain, args


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    ours, plain, args = random_call(seed)
    tangents = [torch.randn_like(x) for x in args]
    with fallback_on():
        assert_close(ours(*args), plain(*args))
        if seed % 2:
            want = plain_jvp(lambda *xs: (plain(*xs),), args, tangents)[0]
            assert_close(jvp(ours, tuple(args), tuple(tangents))[1], want)
        else:
            want = plain_grad(lambda *xs: plain(*xs).sin().sum())(*args)
            assert_close(grad(lambda *xs: ours(*xs).sin().sum())(*args), want)


def test_several_threads():
    calls, results = [random_call(seed) for seed in range(100, 104)], {}
    threads = [
        threading.Thread(target=lambda i=i, f=f, xs=xs: results.update({i: f(*xs)}))
        for i, (f, _, xs) in enumerate(calls)
    ]
    with fallback_on():
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert_close(results, {i: plain(*xs) for i, (_, plain, xs) in enumerate(calls)})
