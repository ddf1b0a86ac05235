"""Derivatives of embeddings and bags, in both modes, and beside rows that have no part in them."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vmap

from oracles import Case, assert_close, loop, normal, plain_grad

IDS, STARTS = torch.tensor([1, 0, 2, 2, 4, 0, 3]), torch.tensor([0, 3, 3, 6])


def written_out(table, weights, mode):
    """The bags of IDS, with 0 for padding."""
    bags = []
    for places in torch.arange(7).tensor_split(STARTS[1:].tolist()):
        places = places[IDS[places] != 0]
        rows = table[IDS[places]] * (weights[places, None] if mode == "sum" else 1)
        reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[mode]
        bags.append(reduce(rows, 0) if len(places) else rows.sum(0))
    return torch.stack(bags)


@pytest.mark.parametrize(
    "stack", ["jvp", "vjp vjp", "jvp vjp", "vjp jvp", "vmap jvp vjp", "vjp vjp vmap", "jvp vmap"]
)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_in_every_mode(mode, stack):
    def f(table, weights):
        factors = weights if mode == "sum" else None
        y = F.embedding_bag(
            IDS, table, STARTS, mode=mode, per_sample_weights=factors, padding_idx=0
        )
        return (y.sin() * weights[0],)

    def oracle(table, weights):
        return (written_out(table, weights, mode).sin() * weights[0],)

    for seed in range(4):
        Case(f, oracle, (normal(5, 3), normal(7))).under(stack, seed).check()


@pytest.mark.parametrize(
    "stack", ["jvp", "vjp vjp", "jvp vjp", "vjp jvp", "vmap jvp vjp", "vjp vjp vmap"]
)
def test_pdist_in_every_mode(stack):
    first, second = torch.triu_indices(4, 4, 1)

    def oracle(x):
        return ((x[first] - x[second]).abs().pow(3).sum(1).pow(1 / 3),)

    for seed in range(4):
        Case(lambda x: (F.pdist(x, 3),), oracle, (normal(4, 3),)).under(stack, seed).check()


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_padding_has_no_part_in_a_gradient(in_dims):
    tables, weights = normal(2, 5, 3)(), normal(2, 7)()
    tables[:, 0], weights[:, IDS == 0] = torch.nan, torch.inf
    args = [x if d == 0 else x[0] for x, d in zip((tables, weights), in_dims, strict=True)]

    def f(table, weights):
        return (
            F.embedding_bag(
                IDS, table, STARTS, mode="sum", per_sample_weights=weights, padding_idx=0
            )
            .square()
            .sum()
        )

    for g, order in ((f, slice(None)), (lambda w, t: f(t, w), slice(None, None, -1))):
        want = loop(plain_grad(g), in_dims[order])(*args[order])
        assert want.isfinite().all()
        assert_close(vmap(grad(g), in_dims[order])(*args[order]), want)


def test_the_padding_row_has_a_tangent():
    tables, tangents, ids = normal(2, 5, 3)(), normal(2, 5, 3)(), torch.stack([IDS, IDS.flip(0)])

    def f(tables):
        return vmap(lambda t, i: F.embedding(i, t, padding_idx=0))(tables, ids)

    assert_close(jvp(f, (tables,), (tangents,))[1], loop(lambda t, i: t[i])(tangents, ids))
