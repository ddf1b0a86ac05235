"""Operators that draw inside their kernels follow vmap's randomness, also with nothing mapped."""

import warnings

import pytest
import torch
from torch.func import vjp, vmap

from helpers.programs import fallback_on

aten = torch.ops.aten


def with_generator(name, *args):
    def draw(x):
        if "generator" not in getattr(aten, name).overloads():
            pytest.skip("this release takes no generator there")
        return getattr(torch, name)(x, *args, generator=torch.Generator())

    return draw


def below_a_tensor(x):
    if "Tensor" not in aten.randint_like.overloads():
        pytest.skip("this release takes no tensor there")
    return aten.randint_like.Tensor(x, torch.tensor(100))


DRAWS = {
    "bernoulli": lambda x: aten.bernoulli.Tensor(x, torch.full(x.shape, 0.5)),
    "cauchy": aten.cauchy.default,
    "exponential": aten.exponential.default,
    "geometric": lambda x: aten.geometric.default(x, 0.1),
    "log_normal": aten.log_normal.default,
    "normal": aten.normal_functional.default,
    "random": aten.random.default,
    "random.from": lambda x: getattr(aten.random, "from")(x, 0, 100),
    "random.to": lambda x: aten.random.to(x, 100),
    "rrelu": lambda x: aten.rrelu_with_noise_functional(-x, torch.zeros(x.shape), training=True)[0],
    "uniform": aten.uniform.default,
    "rand_like": with_generator("rand_like"),
    "randn_like": with_generator("randn_like"),
    "randint_like": with_generator("randint_like", 100),
    "randint_like.low": with_generator("randint_like", 0, 100),
    "randint_like.Tensor": below_a_tensor,
}


def distinct(samples):
    return len(samples.unique(dim=0))


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_operators_made_of_random_parts(name, mapped):
    x = torch.ones(3, 64)

    def f(row):
        return DRAWS[name](row if mapped else x[0])

    assert distinct(vmap(f, randomness="different")(x)) == 3
    assert distinct(vmap(f, randomness="same")(x)) == 1
    assert x.eq(1).all()
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(f)(x)


@pytest.mark.parametrize("outer", ["different", "same"])
@pytest.mark.parametrize("inner", ["different", "same"])
@pytest.mark.parametrize("mapped_by", ["outer", "inner", "neither"])
def test_the_dropout_of_accelerators(mapped_by, inner, outer):
    def f(a, b):
        x = {"outer": a, "inner": b, "neither": torch.ones(64)}[mapped_by]
        y, pull_back, mask = vjp(lambda x: torch.native_dropout(x, 0.5, True), x, has_aux=True)
        return y, mask, pull_back(torch.ones(64))[0]

    both = vmap(vmap(f, (None, 0), randomness=inner), (0, None), randomness=outer)
    y, mask, gradient = both(torch.ones(2, 64), torch.ones(3, 64))
    assert mask.dtype == torch.bool and y.equal(2.0 * mask) and gradient.equal(y)
    assert (distinct(mask), distinct(mask[0])) == (
        2 if outer == "different" else 1,
        3 if inner == "different" else 1,
    )


def test_a_fused_kernel_with_no_rule():
    warnings.filterwarnings("ignore", "There is a performance drop")

    def stand_in(x, p, generator=None):
        kept = torch.rand(x.shape) < p
        return x * kept / p, kept.byte()

    def f(_):
        return aten._fused_dropout(torch.ones(64), 0.5)[0]

    with torch.library._scoped_library("aten", "IMPL") as library, fallback_on():
        library.impl("_fused_dropout", stand_in, "CPU")
        assert distinct(vmap(f, randomness="different")(torch.ones(3))) == 3
        assert distinct(vmap(f, randomness="same")(torch.ones(3))) == 1
        with pytest.raises(RuntimeError, match="randomness"):
            vmap(f)(torch.ones(3))


@pytest.mark.parametrize("inner", ["different", "same"])
def test_bernoulli_in_place_on_a_tensor_that_an_outer_vmap_maps(inner):
    def draw(x):
        fill = torch.func.vmap(lambda s: s * torch.empty_like(x).bernoulli_(0.5), randomness=inner)
        return fill(torch.ones(2))

    masks = torch.func.vmap(draw, randomness="different")(torch.ones(3, 64))
    assert len(masks.flatten(0, 1).unique(dim=0)) == (6 if inner == "different" else 3)
