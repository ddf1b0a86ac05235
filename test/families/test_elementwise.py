"""Arithmetic and comparisons."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import jacfwd, jvp, vmap

from helpers.derivatives import assert_derivative
from helpers.inputs import f64, fixed, updated
from helpers.oracles import assert_close, normal
from helpers.table import in_place, opinfos, table, values

test_table = table(
    opinfos(
        "addcdiv addcmul clamp conj_physical eq float_power floor_divide fmod ge gt heaviside "
        "hypot igamma igammac isclose ldexp le lerp lt ne nextafter pow remainder square "
        "xlogy"
    ),
    values("clip_", updated("clip_", 0), normal(3)),
    values("greater_", updated("greater_", 0), normal(3)),
    in_place("addcmul_", lambda x, i: x.addcmul_(x[0].clone(), i[0])),
    in_place("lerp_", lambda x, i: x.lerp_(x[0].clone(), i[0].double())),
)


@pytest.mark.parametrize("f", [torch.logaddexp, torch.logaddexp2])
def test_logaddexp_far_from_its_bend(f):
    x = fixed(-2000, 2000)()
    assert_close(jacfwd(jacfwd(lambda v: f(v[0], v[1])))(x), torch.zeros(2, 2))


def test_mixed_partials_of_pow_at_exponent_zero():
    log = math.log(2)
    for power in (torch.pow, torch.float_power, lambda x, e: x.clone().pow_(e)):

        def f(p, power=power):
            return power(p[0], p[1])

        assert_derivative(f, 2, f64(2, 0), f64([0, 0.5], [0.5, log**2]))
    third = f64([[0, -0.25], [-0.25, log]], [[-0.25, log], [log, log**3]])
    assert_derivative(lambda p: p[0] ** p[1], 3, f64(2, 0), third)


@pytest.mark.parametrize("x", [0, -2])
def test_a_polynomial_with_a_tensor_of_exponents(x):
    def f(x):
        return (x ** torch.arange(4.0)).sum()

    for order, want in enumerate([1 + 2 * x + 3 * x * x, 2 + 6 * x, 6], 1):
        assert_derivative(f, order, f64(x)[0], f64(want)[0])


def test_powers_of_zero_are_flat():
    assert_derivative(lambda e: 0**e, 2, f64(3)[0], f64(0)[0])
    assert_derivative(lambda p: p[0] ** p[1], 2, f64(0, 3), torch.zeros(2, 2))


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("f", [torch.logaddexp, torch.logaddexp2])
def test_logaddexp_far_apart(f, order):
    assert_derivative(lambda p: f(p[0], p[1]), order, f64(0, 2000), torch.zeros([2] * order))
    for lag in (39.0, 41.0, 57.0, 59.0, 88.0, 127.0):
        x = torch.tensor([0, lag])
        assert_derivative(lambda p: f(p[0], p[1]), order, x, torch.zeros([2] * order), 1e-6)


@pytest.mark.parametrize("f, log", [(torch.logaddexp, 1), (torch.logaddexp2, math.log(2))])
def test_logaddexp_in_float16_along_a_long_tangent(f, log):
    def product(x):
        gradient = torch.func.grad(lambda x: f(x, torch.zeros_like(x)).sum())
        return torch.func.jvp(gradient, (x,), (torch.full_like(x, 100),))[1]

    x = torch.arange(-16.0, 17)
    got, want = product(x.half()), 100 * log * (log * x).sigmoid() * (-log * x).sigmoid()
    assert got.dtype == torch.float16 and ((got - want).abs() <= 0.01 * want + 1e-6).all()


def test_ldexp_with_integer_exponents():
    powers = torch.tensor([-3, 0, 2, 70])
    assert_derivative(lambda x: x.ldexp(powers), 1, normal(4)(), f64(0.125, 1, 4, 2.0**70).diag())


WITH_NUMBERS = [
    (lambda x: x * 0.25, 0.25),
    (lambda x: x + 0.25, 1),
    (lambda x: x + 1j, 1),
    (lambda x: torch.sub(0.25, x, alpha=2), -2),
    (lambda x: x / 0.25, 4),
    (lambda x: x.div(0.25, rounding_mode=None), 4),
    (lambda x: 2.0 / x, -0.5),
    (lambda x: x**2.0, 4),
    (lambda x: x.clone().mul_(0.25), 0.25),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("f,slope", WITH_NUMBERS)
def test_a_python_number_does_not_widen_a_tangent(f, slope, dtype):
    x, t = torch.tensor([2, 1], dtype=dtype)
    with forward_ad.dual_level():
        eager = forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent
    y, got = jvp(f, (x,), (t,))
    mapped = vmap(lambda t: jvp(f, (x,), (t,))[1])(t[None])
    assert got.dtype == eager.dtype == mapped.dtype == y.dtype
    assert got.item() == eager.item() == mapped.item() == slope


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("f", [lambda a: a * 1.5e5, lambda a: a / 7e4 * 0.3])
def test_a_python_number_is_not_rounded_beside_half_samples_without_dimensions(f, dtype):
    x = torch.linspace(1e-3, 0.4, 24).to(dtype)
    assert torch.func.vmap(f)(x).equal(torch.stack([f(a) for a in x]))
    assert torch.func.vmap(torch.func.vmap(f))(x.view(4, 6)).flatten().equal(f(x))


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("count_dim", [None, 0])
@pytest.mark.parametrize(
    "f",
    [
        *(torch.mul, torch.div, lambda a, n: a.div(n, rounding_mode=None)),
        *(lambda a, n: a.clone().mul_(n), lambda a, n: a.clone().div_(n)),
    ],
)
def test_a_count_beyond_the_range_of_float16(f, count_dim, shape):
    x, counts = torch.rand(4, *shape).half() / 2, torch.arange(100_000, 100_004)
    if not x.is_cpu:
        pytest.skip("eager rounds a scalar that is on a device")
    want = torch.stack([f(x[i], counts[0 if count_dim is None else i]) for i in range(4)])
    got = torch.vmap(f, (0, count_dim))(x, counts[0] if count_dim is None else counts)
    assert got.dtype == torch.float16 and got.equal(want) and want.isfinite().all()


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("count_dim", [None, 0])
@pytest.mark.parametrize("f", [torch.mul, torch.div, lambda a, n: (a + 0 * n).div_(n)])
def test_a_count_that_has_kept_its_dimension(f, count_dim, shape):
    x, counts = torch.rand(4, *shape).half() / 2, torch.arange(100_000, 100_004).view(4, 1)
    if not x.is_cpu:
        pytest.skip("eager rounds a count that is on a device")
    want = torch.stack([f(x[i], counts[0 if count_dim is None else i]) for i in range(4)])
    got = torch.vmap(f, (0, count_dim))(x, counts[0] if count_dim is None else counts)
    assert got.dtype == torch.float16 and got.equal(want) and want.isfinite().all()


WHOLE_QUOTIENTS = [
    torch.floor_divide,
    lambda a, s: a.div(s, rounding_mode="trunc"),
    lambda a, s: a.clone().floor_divide_(s),
    lambda a, s: a.clone().div_(s, rounding_mode="floor"),
]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("f", WHOLE_QUOTIENTS)
def test_a_whole_quotient_by_a_scalar_that_half_precision_would_round(f, dtype):
    x, scales = torch.full((2, 3), 300, dtype=dtype), torch.full((2,), 3.0009)
    if not x.is_cpu:
        pytest.skip("eager rounds a scalar that is on a device")
    assert torch.vmap(f)(x, scales).eq(99).all() and f(x[0], scales[0]).eq(99).all()
    assert torch.vmap(lambda a: f(a, 3.0009))(x[0]).eq(99).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("f", WHOLE_QUOTIENTS)
def test_a_whole_quotient_by_one_element_is_eagers(f, dtype):
    x = torch.arange(2000.0).view(8, 250).to(dtype)
    if not x.is_cpu:
        pytest.skip("eager rounds a scalar that is on a device")
    for divisors in torch.arange(257, 265), torch.linspace(0.1, 3.3, 8).to(dtype):
        want = torch.stack(list(map(f, x, divisors[:, None])))
        assert torch.vmap(f)(x, divisors[:, None]).equal(want)


def test_a_whole_quotient_in_place_of_two_numbers_is_taken_in_the_wider_type():
    def f(a, b):
        return a.clone().div_(b, rounding_mode="floor")

    x, divisors = torch.full((2, 2), 63.0).half(), torch.full((2,), 0.3, dtype=torch.float64)
    want = f(x[0, 0], divisors[0])
    assert torch.vmap(torch.vmap(f, (0, None)))(x, divisors).eq(want).all()
    assert torch.vmap(f, (0, None))(x[0], divisors[0]).eq(want).all()
