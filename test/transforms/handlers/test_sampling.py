"""rsample, and sampling in place, under each randomness."""

import pytest
import torch
from torch import distributions as D
from torch.func import grad, jvp, vmap

from helpers.oracles import assert_close
from helpers.programs import is_plain

EYE = torch.eye(2, dtype=torch.float64)
#: Each from a parameter of two positive numbers.
FAMILIES = {
    "Beta": lambda p: D.Beta(p, 2.0),
    "Cauchy": lambda p: D.Cauchy(p, 1.0),
    "Chi2": D.Chi2,
    "ContinuousBernoulli": lambda p: D.ContinuousBernoulli(logits=p),
    "Dirichlet": D.Dirichlet,
    "Exponential": D.Exponential,
    "FisherSnedecor": lambda p: D.FisherSnedecor(p, 5.0),
    "Gamma": lambda p: D.Gamma(p, 2.0),
    "Gumbel": lambda p: D.Gumbel(p, 1.0),
    "HalfCauchy": D.HalfCauchy,
    "HalfNormal": D.HalfNormal,
    "InverseGamma": lambda p: D.InverseGamma(p, 2.0),
    "Kumaraswamy": lambda p: D.Kumaraswamy(p, 2.0),
    "Laplace": lambda p: D.Laplace(p, 1.0),
    "LogNormal": lambda p: D.LogNormal(p, 1.0),
    "LogisticNormal": lambda p: D.LogisticNormal(p, 1.0),
    "LowRankMultivariateNormal": lambda p: D.LowRankMultivariateNormal(p, EYE, p),
    "MultivariateNormal": lambda p: D.MultivariateNormal(p, p.diag()),
    "Normal": lambda p: D.Normal(p, p),
    "Pareto": lambda p: D.Pareto(p, 2.0),
    "RelaxedBernoulli": lambda p: D.RelaxedBernoulli(p[0], logits=p),
    "RelaxedOneHotCategorical": lambda p: D.RelaxedOneHotCategorical(p[0], logits=p),
    "StudentT": D.StudentT,
    "Uniform": lambda p: D.Uniform(-p, p),
    "Weibull": lambda p: D.Weibull(p, 2.0),
}
FROM_GAMMA = {"Beta", "Chi2", "Dirichlet", "FisherSnedecor", "Gamma", "InverseGamma", "StudentT"}
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
COUNT = 2000


@pytest.fixture(autouse=True)
def unvalidated():
    """Some releases validate by branching on the values."""
    D.Distribution.set_default_validate_args(False)
    yield
    D.Distribution.set_default_validate_args(True)


def assert_same_distribution(a, b):
    """By Kolmogorov and Smirnov, at a level of one in a million."""
    a, b = (t.detach().reshape(COUNT, -1)[:, 0].sort()[0] for t in (a, b))
    assert (torch.searchsorted(a, b) - torch.searchsorted(b, b)).abs().max() < 3.8 * COUNT**0.5


@each_family
@pytest.mark.parametrize("mapped", [True, False], ids=["mapped", "shared"])
def test_different_draws_and_their_gradients(family, mapped):
    def draw(p, _=None):
        first = family(p).rsample().flatten()[0]
        return first, first

    p = torch.tensor([1.5, 2.5])
    batch = p.expand(COUNT, 2)
    dims = (0 if mapped else None, 0)
    slopes, values = vmap(grad(draw, has_aux=True), dims, randomness="different")(
        batch if mapped else p, batch
    )
    p.requires_grad_()
    eager = [draw(p)[0] for _ in range(COUNT)]
    assert_same_distribution(values, torch.stack(eager))
    want = torch.stack([torch.autograd.grad(y, p)[0] for y in eager])
    assert_same_distribution(slopes.round(decimals=9), want.round(decimals=9))


@each_family
def test_the_same_draw(family, request):
    if request.node.callspec.id in FROM_GAMMA:
        request.getfixturevalue("loops")
    p = torch.tensor([1.5, 2.5])
    first, second = vmap(lambda p: family(p).rsample((2,)), randomness="same")(p.expand(2, 2))
    assert torch.equal(first, second) and not torch.equal(*first)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(lambda p: family(p).rsample())(p.expand(2, 2))


@each_family
def test_forward_and_reverse_mode_agree(family):
    def draw(p):
        torch.manual_seed(1)
        return family(p).rsample().flatten()[0]

    p, v = torch.tensor([1.5, 2.5]), torch.randn(2)
    assert_close(jvp(draw, (p,), (v,))[1], grad(draw)(p) @ v)


@pytest.mark.parametrize(
    "name,args",
    [
        ("normal_", ()),
        ("uniform_", (1, 3)),
        ("exponential_", ()),
        ("cauchy_", ()),
        ("log_normal_", ()),
        ("geometric_", (0.3,)),
        ("random_", (5,)),
        ("bernoulli_", (0.4,)),
    ],
)
def test_in_place_into_a_new_tensor(name, args):
    def draw(x):
        noise = torch.empty(2)
        getattr(noise, name)(*args)
        return noise + x

    got = vmap(vmap(draw, randomness="different"), randomness="different")(torch.zeros(50, 40))
    assert_same_distribution(got, getattr(torch.empty(COUNT), name)(*args))


def test_a_tensor_from_outside_ends_with_the_last_draw():
    noise = torch.zeros(3)
    address = noise.data_ptr()
    draws = vmap(lambda x: x + noise.normal_(), randomness="different")(torch.zeros(4))
    assert is_plain(noise) and noise.data_ptr() == address and torch.equal(noise, draws[-1])


def test_a_tensor_with_views():
    def draw(x):
        noise = torch.zeros(2, 2)
        noise[0].normal_()
        return noise + x

    noise = vmap(draw, randomness="different")(torch.zeros(3))
    assert len(noise[:, 0].unique()) == 6 and not noise[:, 1].any()


def test_a_draw_in_place_into_a_tensor_that_outlives_two_vmaps():
    kept = []

    def draw(x):
        kept.append(x * 1)
        return kept[-1].normal_()

    inner = vmap(draw, randomness="same")
    y = vmap(lambda _: inner(torch.ones(3)), randomness="different")(torch.ones(2))
    assert y.eq(y[:, :1]).all() and y[0, 0] != y[1, 0]
