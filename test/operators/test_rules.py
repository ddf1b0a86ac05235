"""What the OpInfo database does not reach: other overloads, nesting, and graphs from outside."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.nn.utils.rnn import pad_sequence

from oracles import Case, assert_close, loop, normal

aten = torch.ops.aten


def integers(high, *shape):
    return lambda: torch.randint(high, shape)


def positive(*shape):
    return lambda: torch.rand(shape).double() + 0.1


def lengths(total, count):
    return lambda: torch.bincount(torch.randint(count, (total,)), minlength=count)


def offsets(total, count):
    return lambda: F.pad(lengths(total, count)().cumsum(0), (1, -1))


def updated(method, *options, **named):
    return lambda x, *rest: getattr(x.clone(), method)(*options, *rest, **named)


def bag(**options):
    return lambda w, ids, starts, *weights: F.embedding_bag(
        ids, w, starts, per_sample_weights=next(iter(weights), None), **options
    )


def ctc(scores, targets, steps, sizes):
    return F.ctc_loss(scores.log_softmax(-1), targets + 1, steps + 5, sizes, reduction="none")


BAG = (normal(5, 3), integers(5, 7), offsets(7, 3))
DIFFERENTIABLE = {
    "embedding": (lambda w, i: F.embedding(i, w, 1), normal(4, 3), integers(4, 2, 3)),
    "embedding by frequency": (
        lambda w, i: F.embedding(i, w, scale_grad_by_freq=True),
        *(normal(4, 3), integers(4, 6)),
    ),
    "bag sum": (bag(mode="sum", padding_idx=2), *BAG, normal(7)),
    "bag mean": (bag(mode="mean", padding_idx=0, scale_grad_by_freq=True), *BAG),
    "bag max": (bag(mode="max", padding_idx=1), *BAG),
    "ctc": (ctc, normal(7, 2, 4), integers(3, 2, 3), integers(3, 2), integers(4, 2)),
    "ctc concatenated": (ctc, normal(7, 2, 4), integers(3, 3), integers(3, 2), lengths(3, 2)),
    "ctc with lengths in tuples": (
        lambda x, y: F.ctc_loss(x.log_softmax(-1), y + 1, (7, 6), (3, 2), reduction="sum"),
        *(normal(7, 2, 4), integers(3, 2, 3)),
    ),
    "multi_margin": (
        lambda x, y: F.multi_margin_loss(x, y, 2, weight=torch.arange(4.0).double()),
        *(normal(3, 4), integers(4, 3)),
    ),
    "multilabel_margin": (F.multilabel_margin_loss, normal(3, 4), lambda: integers(5, 3, 4)() - 1),
    "pdist": (lambda x: F.pdist(x, 3), normal(4, 3)),
    "cdist": (torch.cdist, normal(3, 2), normal(2, 4, 2)),
    "take": (torch.take, normal(2, 3), lambda: integers(12, 2, 2)() - 6),
    "index_add": (
        lambda x, i, s: x.index_add(1, i, s, alpha=2),
        normal(2, 4),
        integers(4, 3),
        normal(2, 3),
    ),
    "index_fill": (lambda x, i, v: x.index_fill(-1, i, v), normal(2, 4), integers(4, 3), normal()),
    "index_reduce": (
        lambda x, i, s: x.index_reduce(0, i, s, "prod"),
        *(normal(3, 2), integers(3, 4), normal(4, 2)),
    ),
    "masked_scatter": (
        lambda x, m, s: x.masked_scatter(m > 0, s),
        normal(2, 3),
        normal(3),
        normal(7),
    ),
    "repeat_interleave": (
        lambda x, n: x.repeat_interleave(n, output_size=5),
        normal(3),
        lengths(5, 3),
    ),
    "repeat_interleave, equal sums": (torch.repeat_interleave, normal(3), lengths(5, 3)),
    "segment_reduce": (
        lambda x, n: torch.segment_reduce(x, "sum", lengths=n),
        *(normal(6, 2), lengths(6, 3)),
    ),
    "slice_scatter": (lambda x, s: x.slice_scatter(s, 0, -3, 99, 2), normal(5), normal(2)),
    "cov": (lambda x, w: torch.cov(x, aweights=w.detach()), normal(2, 5), positive(5)),
    "quantile": (lambda x, q: x.quantile(q.detach() / 1.2), normal(6), positive(2)),
    "affine_grid": (lambda t: F.affine_grid(t, (2, 1, 3, 4), False), normal(2, 2, 3)),
    "grid_sample": (
        lambda x, g: F.grid_sample(x, g, align_corners=True),
        normal(2, 2, 3, 3),
        normal(2, 2, 4, 2),
    ),
    "fractional_max_pool3d": (
        lambda x, u: F.fractional_max_pool3d(x, 2, (2, 3, 2), _random_samples=u.detach() / 1.2),
        *(normal(2, 2, 4, 5, 4), positive(2, 2, 3)),
    ),
    "conv_tbc": (
        lambda *args: torch.conv_tbc(*(x.contiguous() for x in args), 1),
        normal(5, 2, 3),
        normal(2, 3, 4),
        normal(4),
    ),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), normal(3, 4), normal(3, 1)),
    "pad_sequence": (lambda *s: pad_sequence(s, padding_value=2), normal(3, 2), normal(1, 2)),
    "vander": (lambda x: torch.vander(x.detach(), 4) * x[:, None], normal(3)),
    "norm with dtype": (lambda x: aten.norm(x, 3, [0], True, dtype=torch.float64), normal(3, 2)),
    "select_copy": (lambda x: torch.select_copy(x, 1, -1), normal(3, 2)),
    "split_copy": (lambda x: torch.split_copy(x, 2), normal(3, 2)),
    "mm of few rows": (torch.mm, normal(2, 3), normal(3, 1)),
    "mm of many rows": (torch.mm, normal(17, 3), normal(3, 2)),
    "bmm of a row": (torch.bmm, normal(2, 1, 5), normal(2, 5, 4)),
    "bmm of a column": (torch.bmm, normal(2, 4, 5), normal(2, 5, 1)),
    "chain_matmul": (torch.chain_matmul, normal(2, 3), normal(3, 4), normal(4, 2)),
}
OTHERS = {
    "argwhere": (lambda x: torch.argwhere(x > x.median()), normal(3, 3)),
    "argwhere of a scalar": (torch.argwhere, normal()),
    "bincount": (lambda x, w: x.bincount(w, 6), integers(5, 7), normal(7)),
    "bincount, equal maxima": (lambda x: F.pad(x, (0, 1), value=5).bincount(), integers(5, 7)),
    "histc on the edges": (lambda x: x.double().histc(7), integers(22, 30)),
    "histogram on the edges": (lambda x: tuple((x.double() / 10).histogram(7)), integers(22, 30)),
    "isin": (lambda x, pool: torch.isin(x, pool, invert=True), integers(6, 2, 3), integers(6, 4)),
    "isin with NaN": (
        lambda x, pool: torch.isin(x.log(), pool.log()),
        *[lambda: integers(5, 4)() - 2.0] * 2,
    ),
    "isin scalars": (lambda x: (torch.isin(x, 2.0), torch.isin(2, x)), integers(4, 3)),
    "searchsorted": (lambda x: torch.searchsorted(x.sort()[0], 1.5), integers(4, 5)),
    "nonzero_static": (lambda x: x.nonzero_static(size=4), integers(2, 2, 3)),
    "view dtype": (
        lambda x: x.clone(memory_format=torch.contiguous_format).view(torch.int16),
        integers(9, 2, 3),
    ),
    "polynomial of a 0-D degree": (torch.special.hermite_polynomial_h, normal(3), integers(4)),
    "gamma gradient": (torch._standard_gamma_grad, positive(3), positive(3)),
    "channel_shuffle": (lambda x: F.native_channel_shuffle(x, 2), normal(1, 4, 2, 2)),
    "roll of 0-D": (lambda x: x.roll(1), normal()),
    "fill_diagonal_": (updated("fill_diagonal_", 2), normal(3, 3, 3)),
    "fill_diagonal_ wrapped": (updated("fill_diagonal_", 2, wrap=True), normal(8, 3)),
    "clip_": (updated("clip_", 0), normal(3)),
    "greater_": (updated("greater_", 0), normal(3)),
    "polygamma_": (updated("polygamma_", 2), positive(3)),
    "renorm of rows in use": (
        lambda w, i: F.embedding(i, w + i.sum() * 0, max_norm=1),
        *(normal(4, 3), integers(4, 2)),
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("stack", ["vmap", "vmap vmap"])
@pytest.mark.parametrize("name", DIFFERENTIABLE | OTHERS)
def test_values(name, stack):
    for seed in range(6):
        Case.of(*(DIFFERENTIABLE | OTHERS)[name]).under(stack, seed).check()


@pytest.mark.parametrize("stack", ["vmap vjp", "vjp vmap", "vmap vmap vjp"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name, stack):
    for seed in range(4):
        Case.of(*DIFFERENTIABLE[name]).under(stack, seed).check()


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_graph_recorded_outside(name):
    case = Case.of(*DIFFERENTIABLE[name])
    args = [x.requires_grad_(x.is_floating_point()) for x in case.arguments()]
    y = case.tested(*args)[0]

    def pull_back(g):
        wanted = [x for x in args if x.requires_grad]
        grads = torch.autograd.grad(y, wanted, g, retain_graph=True, allow_unused=True)
        return [g for g in grads if g is not None]

    cotangents = normal(3, *y.shape)()
    assert_close(vmap(pull_back)(cotangents), loop(pull_back)(cotangents))


@pytest.mark.parametrize("name", ["take", "index_add", "bag sum", "bincount", "isin", "pdist"])
def test_an_empty_batch(name):
    case = Case.of(*(DIFFERENTIABLE | OTHERS)[name])
    args = case.arguments()
    got = vmap(case.tested)(*(x.expand(0, *x.shape) for x in args))
    assert [y.shape for y in got] == [(0, *y.shape) for y in case.tested(*args)]


def test_a_shared_table_is_renormalised_for_all_samples():
    weight, ids = normal(5, 3, scale=9)(), torch.tensor([[0, 1], [1, 3]])
    want = weight.clone()
    assert_close(
        vmap(lambda i: F.embedding(i, weight, max_norm=1))(ids), F.embedding(ids, want, max_norm=1)
    )
    assert_close(weight, want)


@pytest.mark.parametrize("dim", [0, 1])
def test_running_statistics_are_updated_along_any_axis(dim):
    x, got = (
        normal(3, 5, 4)(),
        [torch.ones(3, 4).double().movedim(0, dim).contiguous() for _ in "mv"],
    )
    want = [t.clone() for t in got]

    def f(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    assert_close(vmap(f, (0, dim, dim))(x, *got), loop(f, (0, dim, dim))(x, *want))
    assert_close(got, want)


def test_what_a_rule_cannot_take_loops_with_a_warning():
    x, weight, bias = normal(3, 1, 2, 3)(), normal(3, 3, 4)(), normal(4)()

    def f(x):
        return torch.conv_tbc(x, weight[:2], bias, 0)

    with pytest.raises(RuntimeError):
        vmap(f)(x)
    torch._C._functorch._set_vmap_fallback_enabled(True)
    try:
        with pytest.warns(UserWarning, match="performance drop"):
            assert_close(vmap(f)(x), loop(f)(x))
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(False)


def test_in_place_updates_can_be_differentiated_afterwards():
    x = normal(3, 4)()
    assert_close(
        grad(lambda x: vmap(updated("cumprod_", 0))(x).sum())(x),
        grad(lambda x: x.cumprod(1).sum())(x),
    )


@pytest.mark.parametrize("dim", [0, 2, 4])
@pytest.mark.parametrize("make", [torch.clone, torch.zeros_like, torch.Tensor.double])
def test_a_memory_format_describes_each_sample(make, dim):
    x = torch.randn(2, 3, 4, 5, 6)
    got = vmap(lambda s: make(s, memory_format=torch.channels_last), dim)(x)
    assert_close(got, loop(make, dim)(x))
    assert got[1].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.skipif("batchrules" not in torch.__version__, reason="beyond an overlay's reach")
def test_contiguous_in_channels_last():
    x = torch.randn(2, 3, 4, 5, 6)
    got = vmap(lambda s: s.contiguous(memory_format=torch.channels_last))(x)
    assert got.equal(x) and got[1].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_honours_randomness(inplace):
    x = -torch.ones(3, 50)

    def f(s):
        return F.rrelu(s.clone(), 0.1, 0.2, training=True, inplace=inplace)

    with pytest.raises(RuntimeError, match="randomness error mode"):
        vmap(f)(x)
    same, different = (vmap(f, randomness=mode)(x) for mode in ("same", "different"))
    assert same[0].equal(same[1]) and not different[0].equal(different[1])
    assert different.min() >= -0.2 and different.max() <= -0.1
    slopes, y = vmap(grad(lambda s: ((y := f(s)).sum(), y), has_aux=True), randomness="different")(
        x
    )
    assert_close(slopes, -y)
