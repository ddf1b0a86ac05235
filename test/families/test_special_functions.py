"""torch.special, and the gradients of gamma samples."""

import itertools
import math

import pytest
import torch
from torch.func import grad, jvp

from helpers.derivatives import assert_derivative
from helpers.inputs import f64, integers, positive, updated
from helpers.oracles import assert_close, normal
from helpers.table import opinfos, table, values

test_table = table(
    opinfos(
        "polygamma.polygamma_n_1 special.airy_ai special.chebyshev_polynomial_t "
        "special.chebyshev_polynomial_u special.chebyshev_polynomial_v "
        "special.chebyshev_polynomial_w special.hermite_polynomial_h "
        "special.hermite_polynomial_he special.laguerre_polynomial_l "
        "special.legendre_polynomial_p special.log_ndtr "
        "special.shifted_chebyshev_polynomial_t special.shifted_chebyshev_polynomial_u "
        "special.shifted_chebyshev_polynomial_v special.shifted_chebyshev_polynomial_w"
    ),
    values(
        "polynomial of a 0-D degree", torch.special.hermite_polynomial_h, normal(3), integers(4)
    ),
    values("gamma gradient", torch._standard_gamma_grad, positive(3), positive(3)),
    values("polygamma_", updated("polygamma_", 2), positive(3)),
)


def sinc_coefficient(n):
    return 0 if n % 2 else (-1) ** (n // 2) * math.pi**n / math.factorial(n + 1)


def i1_coefficient(n):
    return n % 2 / (2**n * math.factorial(n // 2) * math.factorial(n // 2 + 1))


def series_derivative(coefficient, order, x):
    terms = (coefficient(n) * math.perm(n, order) * x ** (n - order) for n in range(order, 60))
    return math.fsum(terms)


@pytest.mark.parametrize(
    "f,coefficient", [(torch.sinc, sinc_coefficient), (torch.special.i1, i1_coefficient)]
)
def test_functions_whose_slope_is_zero_over_zero(f, coefficient):
    x = f64(0, 1e-300, -1e-9, 1e-5, 1e-3, 0.1, -0.318, 0.319, 0.999, 1.5)
    elementwise = (
        lambda g: lambda x: jvp(g, (x,), (torch.ones_like(x),))[1],
        lambda g: grad(lambda x: g(x).sum()),
    )
    for order in range(1, 5):
        want = f64(*(series_derivative(coefficient, order, value) for value in x.tolist()))
        for stack in itertools.product(elementwise, repeat=order):
            derivative = f
            for mode in stack:
                derivative = mode(derivative)
            assert_close(derivative(x), want, 1e-10)


def test_the_eager_slope_of_sinc_near_zero():
    x = torch.tensor([1e-30, 1e-6, -1e-4, 1e-3], requires_grad=True)
    x.sinc().sum().backward()
    assert_close(x.grad / x, torch.full((4,), -(math.pi**2) / 3), 1e-5)


def test_logit_where_it_is_clamped():
    want = f64(0, 0, (2 * 0.25 - 1) / (0.25 * 0.75) ** 2).diag()
    assert_derivative(lambda x: x.logit(1e-3).sum(), 2, f64(0, 1, 0.25), want)
