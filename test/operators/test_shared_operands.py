"""Rules take other routes when an operand is large: by sample, by group, or joined in one call."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.func import vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from oracles import assert_close, loop, normal

SAMPLES = 24


class LargestResult(TorchDispatchMode):
    """The most bytes that any operator has allocated for a result."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def storages(tree):
            return [t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, torch.Tensor)]

        result = op(*args, **(kwargs or {}))
        known = {s.data_ptr() for s in storages(args)}
        self.bytes = max(
            [self.bytes, *(s.nbytes() for s in storages(result) if s.data_ptr() not in known)]
        )
        return result


def ids(high, *shape):
    return lambda: torch.randint(high, shape)


def attention(**options):
    return lambda k, q, *mask: F.scaled_dot_product_attention(q, k, k.flip(-1), *mask, **options)


def two_lengths():
    first = torch.randint(1, 9000, ())
    return torch.stack([first, 9000 - first])


def ctc(scores, targets):
    return F.ctc_loss(scores.log_softmax(-1), targets + 1, (6, 6), (2, 2), reduction="none")


def ldl_solve(a, b):
    return (
        linalg.ldl_solve(*linalg.ldl_factor(a.detach() @ a.detach().T + 99 * torch.eye(150)), b)
        * a[0, 0]
    )


# The first operand is shared and large, and the others are mapped.
SHARED = {
    "mm": (torch.mm, normal(150, 160), normal(160, 2)),
    "mm from the right": (lambda w, x: x.T.mm(w), normal(150, 160), normal(150, 17)),
    "addbmm": (lambda w, x: x[0, :1].addbmm(w, x), normal(4, 70, 70), normal(4, 70, 2)),
    "attention": (attention(), normal(2, 2, 700, 8), normal(2, 2, 3, 8)),
    "causal attention": (attention(is_causal=True), normal(2, 2, 700, 8), normal(2, 2, 3, 8)),
    "attention with masks": (
        attention(),
        normal(2, 2, 200, 32),
        normal(2, 2, 2, 32),
        normal(2, 1, 1, 200),
    ),
    "attention under a shared mask": (
        lambda mask, q: F.scaled_dot_product_attention(q, q, q, mask.detach()) * mask[0, 0, 0, 0],
        *(normal(2, 1, 200, 200), normal(2, 1, 200, 2)),
    ),
    "take": (torch.take, normal(150, 160), ids(24000, 5)),
    "masked_scatter": (lambda s, x: x.masked_scatter(x > 0, s), normal(24000), normal(5)),
    "embedding by frequency": (
        lambda w, i: F.embedding(i, w, padding_idx=2, scale_grad_by_freq=True),
        *(normal(3000, 8), ids(4, 2, 3)),
    ),
    "bags by frequency": (
        lambda w, i: F.embedding_bag(i, w, mode="mean", padding_idx=2, scale_grad_by_freq=True),
        *(normal(3000, 8), ids(4, 2, 3)),
    ),
    "long bags": (
        lambda w, i: F.embedding_bag(i, w, mode="sum"),
        normal(100, 240),
        ids(100, 2, 400),
    ),
    "bilinear": (
        lambda w, a, b: F.bilinear(a, b, w),
        normal(15, 40, 40),
        normal(3, 40),
        normal(3, 40),
    ),
    "cdist": (lambda a, b: torch.cdist(a, b, 1), normal(2, 100, 120), normal(2, 120)),
    "cdist by products": (lambda a, b: torch.cdist(b, a), normal(200, 120), normal(2, 120)),
    "segment_reduce": (
        lambda x, n: torch.segment_reduce(x, "max", lengths=n),
        normal(9000, 8),
        two_lengths,
    ),
    "ctc": (ctc, normal(6, 2, 6000), ids(5, 2, 2)),
    "multi_margin": (F.multi_margin_loss, normal(8, 9000), ids(9000, 8)),
    "ldl_solve": (ldl_solve, normal(150, 150), normal(150, 2)),
    "ormqr": (
        lambda v, c: torch.ormqr(v.detach() / 12, v[0].detach(), c) * v[0, 0],
        normal(150, 150),
        normal(150, 2),
    ),
    "lstsq": (
        lambda a, b: linalg.lstsq(a, b, driver="gelsd").solution,
        normal(160, 150),
        normal(160),
    ),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_shared_operand_is_not_copied_for_each_sample(name):
    f, shared, *makers = SHARED[name]
    shared = shared().requires_grad_()
    mapped = [torch.stack([make() for _ in range(SAMPLES)]) for make in makers]

    def run(each):
        y = each(f, (None, *[0] * len(mapped)))(shared, *mapped)
        return y, torch.autograd.grad(y.sin().sum(), shared)

    with LargestResult() as largest:
        got = run(vmap)
    assert_close(got, run(loop), 1e-7)
    assert largest.bytes < SAMPLES // 3 * shared.nbytes


def test_lstsq_keeps_an_infinite_sample_from_the_others():
    a, b = normal(5, 3)(), normal(3, 5, 2)()
    b[1, 0, 0] = torch.inf

    def f(b):
        return tuple(linalg.lstsq(a, b, driver="gelsd"))

    assert_close([t[::2] for t in vmap(f)(b)], list(loop(f)(b[::2])))


UPDATES = {
    "addcmul_": lambda x, i: x.addcmul_(x[0].clone(), i[0]),
    "lerp_": lambda x, i: x.lerp_(x[0].clone(), i[0].double()),
    "cumsum_": lambda x, i: x.cumsum_(0),
    "index_copy_": lambda x, i: x.index_copy_(0, i[:1], x[:1] + 1),
    "index_fill_": lambda x, i: x.index_fill_(1, i - 2, 3),
    "index_fill_ with a tensor": lambda x, i: x.index_fill_(1, i, x[0, 0] + 1),
    "index_reduce_": lambda x, i: x.index_reduce_(0, i, x[:3] + 1, "prod"),
    "scatter_": lambda x, i: x.scatter_(0, i[None], 2.0),
    "put_": lambda x, i: x.T.put_(i - 1, x[0, :3] + 1, accumulate=True),
    "fill_diagonal_": lambda x, i: x.fill_diagonal_(1, wrap=True),
    "addmm_": lambda x, i: x.addmm_(x[:, :2].clone(), x[:2].clone()),
    "masked_fill_": lambda x, i: x.masked_fill_(x[0] > 0, i[0].double()),
    "renorm_": lambda x, i: x.renorm_(2, 1, 1),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_makes_no_copy_of_all_samples(name):
    x, index = normal(SAMPLES, 400, 170)(), torch.randint(4, (SAMPLES, 3))
    want = x.clone()
    loop(UPDATES[name])(want, index)
    with LargestResult() as largest:
        vmap(UPDATES[name])(x, index)
    assert_close(x, want)
    assert largest.bytes < x.nbytes / 8


@pytest.mark.parametrize(("samples", "size"), [(3, 70_000), (45, 50_000)])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.histc(5),
        lambda x: tuple(x.histogram(5)),
        lambda x: x.gt(0).long().bincount(),
        lambda x: x.gt(2).nonzero_static(size=3),
        lambda x: F.soft_margin_loss(x, x.sign()),
        lambda x: x.clone().masked_scatter_(x > 0, x + 1),
    ],
)
def test_samples_in_groups(f, samples, size):
    x = normal(size, samples)()
    assert_close(vmap(f, 1)(x), loop(f, 1)(x))


def test_groups_of_bincount_must_agree_on_the_length():
    x = torch.zeros(2, 70_000, dtype=torch.long)
    x[1, 0] = 1
    with pytest.raises(RuntimeError, match="differs between samples"):
        vmap(torch.bincount)(x)
