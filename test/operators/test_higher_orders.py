"""Derivatives that stock torch gets wrong, or makes NaN, in every mix of modes."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from oracles import Case, OperatorLog, assert_close, normal, plain_jacobian, plain_vjp

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


def nested(f, order, modes=(jacfwd, jacrev)):
    """f's derivative of that order, in each mix of the modes and by plain autograd."""
    for stack in [*itertools.product(modes, repeat=order), [plain_jacobian] * order]:
        derivative = f
        for mode in stack:
            derivative = mode(derivative)
        yield derivative


def assert_derivative(f, order, x, want, tol=1e-9):
    for derivative in nested(f, order):
        assert_close(derivative(x), want, tol)
        # Under a dispatch mode, as on a GPU, a formula cannot skip steps for the values it sees.
        with OperatorLog():
            assert_close(derivative(x), want, tol)


def standardise(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt()


MEAN, VARIANCE = f64(0.3, -1), f64(0.5, 2)
ARGUMENTS = (normal(3, 2, 2), normal(2), normal(2))


def by_channel(standardised):
    return lambda x, w, b: standardised(x) * w[:, None] + b[:, None]


NORMS = {
    "layer_norm": Case.of(
        lambda x, w, b: F.layer_norm(x, (3,), w, b),
        *(normal(2, 3), normal(3), normal(3)),
        oracle=lambda x, w, b: standardise(x, 1) * w + b,
    ),
    "native_layer_norm": Case.of(
        lambda x: torch.native_layer_norm(x, (2, 2), None, None, 1e-5)[0],
        normal(2, 2),
        oracle=lambda x: standardise(x, (0, 1)),
    ),
    "batch_norm": Case.of(
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        *ARGUMENTS,
        oracle=by_channel(lambda x: standardise(x, (0, 2))),
    ),
    "batch_norm in evaluation": Case.of(
        lambda x, w, b: F.batch_norm(x, MEAN, VARIANCE, w, b),
        *ARGUMENTS,
        oracle=by_channel(lambda x: (x - MEAN[:, None]) / (VARIANCE[:, None] + 1e-5).sqrt()),
    ),
    "_native_batch_norm_legit": Case.of(
        lambda x, w, b: torch._native_batch_norm_legit(x, w, b, True, 0.1, 1e-5)[0],
        *ARGUMENTS,
        oracle=by_channel(lambda x: standardise(x, (0, 2))),
    ),
    "instance_norm": Case.of(
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        *(normal(2, 2, 3), normal(2), normal(2)),
        oracle=by_channel(lambda x: standardise(x, 2)),
    ),
    "group_norm": Case.of(
        lambda x, w, b: F.group_norm(x.contiguous(), 1, w, b),
        *ARGUMENTS,
        oracle=by_channel(lambda x: standardise(x, (1, 2))),
    ),
    "rms_norm": Case.of(
        lambda x, w: F.rms_norm(x, (3,), w, 1e-5),
        *(normal(2, 3), normal(3)),
        oracle=lambda x, w: x * w / (x.square().mean(1, keepdim=True) + 1e-5).sqrt(),
    ),
    **{
        f"weight_norm along {dim}": Case.of(
            lambda v, g, dim=dim: torch._weight_norm_interface(v.contiguous(), g.contiguous(), dim)[
                0
            ],
            *(normal(2, 3), normal(*shape)),
            oracle=lambda v, g, dim=dim: g * v / v.square().sum(1 - dim, keepdim=True).sqrt(),
        )
        for dim, shape in enumerate([(2, 1), (1, 3)])
    },
}


def of_one_vector(f, args):
    """A scalar function of all the arguments, so that every mixed derivative is compared."""

    def energy(p):
        parts = p.split([a.numel() for a in args])
        (y,) = f(*(part.view_as(a) for part, a in zip(parts, args, strict=True)))
        return (y.flatten() * torch.arange(1, y.numel() + 1) / y.numel()).sin().sum()

    return energy


def along(mode, v):
    """The derivative in the direction v, through that mode's whole Jacobian."""
    return lambda f: lambda p: mode(f)(p) @ v


@pytest.mark.parametrize("name", NORMS)
def test_third_derivatives_of_norms_in_all_arguments(name):
    args = NORMS[name].arguments()
    p = torch.cat([a.flatten() for a in args])
    u, v = torch.randn(2, len(p)).double()
    f, oracle = (of_one_vector(g, args) for g in (NORMS[name].tested, NORMS[name].oracle))
    want = plain_jacobian(along(plain_jacobian, u)(along(plain_jacobian, v)(oracle)))(p)
    stacks = [*itertools.product((jacfwd, jacrev), repeat=3), [plain_jacobian] * 3]
    for outer, middle, inner in [*stacks, (plain_jacobian, jacrev, jacrev)]:
        assert_close(outer(along(middle, u)(along(inner, v)(f)))(p), want, 1e-7)


@pytest.mark.parametrize("name", NORMS)
def test_fourth_derivatives_of_norms_by_plain_autograd(name):
    def fourth(f, args, directions):
        def once(g, v):
            return lambda p: plain_vjp(lambda p: (g(p),), [p], [f64(1)[0]])[0] @ v

        g = of_one_vector(f, args)
        for v in directions:
            g = once(g, v)
        return g(torch.cat([a.flatten() for a in args]))

    args = NORMS[name].arguments()
    directions = torch.randn(4, sum(a.numel() for a in args)).double()
    got, want = (fourth(f, args, directions) for f in (NORMS[name].tested, NORMS[name].oracle))
    assert_close(got, want, 1e-7)


@pytest.mark.parametrize("name", NORMS)
def test_backward_through_per_sample_gradients_of_norms(name):
    args = NORMS[name].arguments()
    samples = torch.randn(2, sum(a.numel() for a in args)).double().requires_grad_()
    f, oracle = (of_one_vector(g, args) for g in (NORMS[name].tested, NORMS[name].oracle))
    got, want = (vmap(grad(g))(samples).square().sum() for g in (f, oracle))
    assert_close(*(torch.autograd.grad(y, samples) for y in (got, want)), 1e-8)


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


def series_derivative(coefficient, order, x):
    terms = (coefficient(n) * math.perm(n, order) * x ** (n - order) for n in range(order, 60))
    return math.fsum(terms)


def sinc_coefficient(n):
    return 0 if n % 2 else (-1) ** (n // 2) * math.pi**n / math.factorial(n + 1)


def i1_coefficient(n):
    return n % 2 / (2**n * math.factorial(n // 2) * math.factorial(n // 2 + 1))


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


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("f", [torch.logaddexp, torch.logaddexp2])
def test_logaddexp_far_apart(f, order):
    assert_derivative(lambda p: f(p[0], p[1]), order, f64(0, 2000), torch.zeros([2] * order))
    for lag in (39.0, 41.0, 57.0, 59.0, 88.0, 127.0):
        x = torch.tensor([0, lag])
        assert_derivative(lambda p: f(p[0], p[1]), order, x, torch.zeros([2] * order), 1e-6)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize(
    "f",
    [F.mish, lambda x: F.gelu(x, approximate="tanh"), F.gelu, F.softplus, F.logsigmoid, F.silu],
)
def test_activations_far_from_their_bend(f, order):
    assert_derivative(
        lambda x: f(x).sum(), order, torch.tensor([-200.0, 200]), torch.zeros([2] * order)
    )


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_near_its_bend(approximate):
    def slope(x):
        return grad(lambda x: F.gelu(x, approximate=approximate).sum())(x)

    x = normal(4)().requires_grad_()
    assert torch.autograd.gradcheck(slope, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(slope, x)


def test_logit_where_it_is_clamped():
    want = f64(0, 0, (2 * 0.25 - 1) / (0.25 * 0.75) ** 2).diag()
    assert_derivative(lambda x: x.logit(1e-3).sum(), 2, f64(0, 1, 0.25), want)


def test_poisson_nll_loss_at_zero_targets():
    def f(p):
        return F.poisson_nll_loss(p[0], p[1], full=True)

    def mapped(p):
        return vmap(f)(p[None])[0]

    for g in (f, mapped):
        assert_derivative(g, 1, f64(1, 0), f64(math.e, -1))
        assert_derivative(g, 2, f64(1, 0), f64([math.e, -1], [-1, 0]))
    assert_close(f(f64(1, 3)), f64(math.e - 6 + 3 * math.log(3) + math.log(6 * math.pi) / 2)[0])


@pytest.mark.parametrize("order", [2, 3])
def test_logcumsumexp_where_a_gradient_is_zero(order):
    x = normal(3)()
    at_minimum = x.logcumsumexp(0)

    def loss(scan):
        return lambda x: (scan(x) - at_minimum).square().sum()

    *_, want = nested(loss(lambda x: x.exp().cumsum(0).log()), order)
    assert_derivative(loss(lambda x: x.logcumsumexp(0)), order, x, want(x))


def with_values(values, rows, symmetric=False):
    U, V = (linalg.qr(normal(n, len(values))()).Q for n in (rows, len(values)))
    return U * f64(*values) @ (U if symmetric else V).T


def check_spectral_hessian(f, oracle, a):
    want = plain_jacobian(plain_jacobian(oracle))(a)
    for outer, inner in itertools.product((jacfwd, jacrev), repeat=2):
        assert_close(outer(inner(f))(a), want, 1e-5)
    both = torch.stack([a, a + torch.randn_like(a)])
    assert_close(vmap(hessian(f))(both)[0], want, 1e-5)
    assert_close(hessian(lambda a: vmap(f)(a[None])[0])(a), want, 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).double(),
        lambda: with_values([2, 1, 1], 3),
        lambda: with_values([1, 1], 3),
        lambda: with_values([1, 1], 3).T,
        lambda: f64(1, 0, 0).diag(),
        lambda: f64([1, 0], [0, 0], [0, 0]),
    ],
)
def test_hessians_at_repeated_singular_values(make):
    check_spectral_hessian(
        lambda a: (linalg.svdvals(a).square() + linalg.svdvals(a).pow(4)).sum(),
        lambda a: a.square().sum() + (a.T @ a).square().sum(),
        make(),
    )


@pytest.mark.parametrize("values", [[1, 1, 1], [-2, -2, 0], [-1, 1, 1]])
def test_hessians_at_repeated_eigenvalues(values):
    check_spectral_hessian(
        lambda a: linalg.eigvalsh((a + a.T) / 2).exp().sum(),
        lambda a: linalg.matrix_exp((a + a.T) / 2).trace(),
        with_values(values, 3, symmetric=True),
    )


def test_hessian_of_the_nuclear_norm_at_the_identity():
    # To second order, only the skew part K of a step counts, and adds |K|^2 / 2.
    same = torch.eye(9).double().view(3, 3, 3, 3)
    got = hessian(lambda a: linalg.matrix_norm(a, "nuc"))(torch.eye(3).double())
    assert_close(got, (same - same.mT) / 2, 1e-6)


def test_repeated_values_keep_the_rank_and_refuse_a_third_derivative():
    a = f64(1, 1, 0, 0).diag()
    for hermitian in (False, True):
        got = hessian(lambda s, h=hermitian: s * s * linalg.matrix_rank(s * a, hermitian=h))
        assert got(f64(1)[0]) == 4
    with pytest.raises(RuntimeError, match="beyond the second"):
        jacfwd(hessian(lambda a: linalg.svdvals(a).sum()))(a)


SOLVERS = {
    "cholesky_solve": lambda L, b: torch.cholesky_solve(b, L),
    "upper cholesky_solve": lambda L, b: torch.cholesky_solve(b, L.mT, upper=True),
    "triangular_solve": lambda L, b: torch.triangular_solve(b, L, upper=False)[0],
    "solve_triangular": lambda L, b: linalg.solve_triangular(L, b, upper=False),
    "lu_solve": lambda L, b: linalg.lu_solve(*linalg.lu_factor(L), b),
    "solve": linalg.solve,
}


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize("name", SOLVERS)
def test_a_square_right_hand_side_beside_a_stack_of_as_many(name):
    case = Case.of(
        lambda a, b: SOLVERS[name](a.tril() + 4 * torch.eye(3), b), normal(3, 3, 3), normal(3, 3)
    )
    for seed in range(3):
        case.under("jvp", seed).check()


def test_ldexp_with_integer_exponents():
    powers = torch.tensor([-3, 0, 2, 70])
    assert_derivative(lambda x: x.ldexp(powers), 1, normal(4)(), f64(0.125, 1, 4, 2.0**70).diag())


X, LABELS = f64([0.2, 0.7], [0.6, 0.1]), torch.tensor([1, 0])
CONSTANTS = {
    "running_mean": lambda c: F.batch_norm(X, c, VARIANCE),
    "running_var": lambda c: F.batch_norm(X, MEAN, c),
    "weight of nll_loss": lambda c: F.nll_loss(X, LABELS, c),
    "weight of nll_loss2d": lambda c: F.nll_loss(X[..., None, None], LABELS[:, None, None], c),
    "weight of binary_cross_entropy": lambda c: F.binary_cross_entropy(X, X, c),
    "pos_weight": lambda c: F.binary_cross_entropy_with_logits(X, X, pos_weight=c),
    "target": lambda c: F.soft_margin_loss(X[0], c),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_tangent_that_would_be_dropped_is_refused(name):
    message = f"not differentiable with respect to argument '{name.split()[0]}'"
    if name != "pos_weight":  # A transform writes that loss out, and differentiates it.
        with pytest.raises(RuntimeError, match=message):
            jvp(CONSTANTS[name], (VARIANCE,), (MEAN,))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=message):
        CONSTANTS[name](forward_ad.make_dual(VARIANCE, MEAN))


def test_training_ignores_tangents_of_the_running_statistics():
    with forward_ad.dual_level():
        mean, variance = (forward_ad.make_dual(t.clone(), t.clone()) for t in (MEAN, VARIANCE))
        assert_close(F.batch_norm(X, mean, variance, training=True), standardise(X, 0))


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
