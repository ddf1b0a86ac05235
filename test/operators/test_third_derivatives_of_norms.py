"""Three derivatives through each norm, in every mix of forward and reverse mode."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp

from helpers.oracles import assert_close, plain_grad

OTHER = torch.tensor([[0.3, -1.2, 0.8], [1.5, 0.4, -0.6]], dtype=torch.float64)
NORMS = {
    **{
        f"order {p}": lambda x, p=p: x.norm(p, dim=1)
        for p in (-1.5, 0.5, 1, 1.5, 2, 3, 4, torch.inf)
    },
    "of all": torch.norm,
    "aten.norm": lambda x: torch.ops.aten.norm(x, 2),
    "linalg.norm": torch.linalg.norm,
    "matrix_norm": torch.linalg.matrix_norm,
    "complex": lambda x: torch.complex(x, x * OTHER).norm(),
    "foreach": lambda x: torch._foreach_norm([x, x[0]])[1],
    "dist": lambda x: torch.dist(OTHER, x, 3),
    "hypot": lambda x: x.hypot(OTHER),
    "renorm": lambda x: x.renorm(2, 0, 0.3),
    "std": lambda x: x.std(1),
    "std of all": lambda x: x.std(False),
    "std_mean": lambda x: torch.mul(*torch.std_mean(x)),
    "normalize": F.normalize,
    "cosine_similarity": lambda x: F.cosine_similarity(x, OTHER),
    "pairwise_distance": lambda x: F.pairwise_distance(x, OTHER),
    "triplet_margin_loss": lambda x: F.triplet_margin_loss(x, OTHER, -OTHER, margin=9),
    "cdist": lambda x: torch.cdist(x, OTHER),
    "weight_norm": lambda x: torch._weight_norm(x, OTHER[:, :1], 0),
}


def derivative(modes, f, v):
    """Takes the slope along `v` in each of the modes, which are named from the outermost in."""
    if not modes:
        return f
    inner = derivative(modes[1:], f, v)
    if modes[0] == "forward":
        return lambda x: jvp(inner, (x,), (v,))[1]
    gradient = grad if modes[0] == "reverse" else plain_grad
    return lambda x: (gradient(inner)(x) * v).sum()


@pytest.mark.parametrize("name", NORMS)
def test_every_mix_of_modes(name):
    def f(x):
        return NORMS[name](x).sin().sum()

    x, v = torch.randn(2, 2, 3, dtype=torch.float64)
    second, step = derivative(["reverse"] * 2, f, v), 1e-6
    want = (second(x + step * v) - second(x - step * v)) / (2 * step)
    both = "forward", "reverse"
    for modes in itertools.product((*both, "plain"), both, both):
        assert_close(derivative(modes, f, v)(x), want, 1e-5)


def test_the_derivatives_at_a_norm_of_zero_are_zero():
    x, v = torch.zeros(3), torch.ones(3)
    assert derivative(["reverse", "forward", "forward"], torch.norm, v)(x) == 0


@pytest.mark.parametrize("order", [0.5, 1.5])
@pytest.mark.parametrize("inner", ["forward", "reverse"])
def test_an_order_below_two_has_a_slope_but_no_curvature_at_zero(order, inner):
    def f(x):
        return torch.linalg.vector_norm(x, order)

    # With a tensor that requires grad, a third derivative is possible.
    x, v = torch.tensor([0.0, 1.0, -2.0], requires_grad=True), torch.ones(3)
    slope, curvature = jvp(derivative([inner], f, v), (x,), (v,))
    assert_close(slope, derivative(["plain"], f, v)(x), 1e-5)
    assert curvature.isnan() and derivative(["plain"] * 2, f, v)(x).isnan()


@pytest.mark.parametrize("scale", [1e-14, 1e-3, 1e3, 1e14])
@pytest.mark.parametrize("name", ["order -1.5", "order 2", "order 4", "std", "std_mean"])
def test_a_hessian_in_float32_at_any_scale(name, scale):
    def f(x):
        return NORMS[name](x).sum()

    x = (OTHER * scale).float().requires_grad_()
    want = torch.autograd.functional.hessian(f, x.detach().double())
    size = want.abs().max()
    assert_close(torch.func.hessian(f)(x) / size, want / size, 1e-5)


@pytest.mark.parametrize("order", [-200, 50, 101, 200])
@pytest.mark.parametrize("scale", [0.999, 1.001])
def test_a_high_order_in_float32(order, scale):
    x, v = torch.tensor([1, 0.99, 0.98]) * scale, torch.tensor([1, -1, 0.5])
    want = derivative(["plain"] * 3, lambda x: x.norm(order), v.double())(x.double())
    got = derivative(["forward"] * 3, lambda x: x.norm(order), v)(x)
    assert_close(got / want, torch.ones(()), 1e-3)


def test_a_bad_dim_gets_eagers_error():
    third = derivative(["reverse", "forward", "forward"], lambda x: x.norm(dim=2), torch.ones(3))
    with pytest.raises(IndexError, match="Dimension out of range"):
        third(torch.ones(3))
