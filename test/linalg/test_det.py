"""det's derivatives where det(A) A^-T or an SVD will not give them."""

import itertools
import warnings

import pytest
import torch
from torch import linalg
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vmap

from helpers.linalg_cases import leibniz, regular
from helpers.oracles import Case, assert_close, loop, plain_grad, plain_jacobian


def of_rank(rank, n=4, dtype=torch.float64):
    return torch.randn(n, rank, dtype=dtype) @ torch.randn(rank, n, dtype=dtype)


MATRICES = {
    "identity": lambda: torch.eye(4).double(),
    "rotation": lambda: linalg.qr(torch.randn(4, 4).double()).Q,
    "exactly singular": lambda: torch.tensor([[1.0, 2, 4], [2, 4, 8], [0, 1, 3]]).double(),
    "zero row": lambda: regular(3, 3)() * torch.tensor([[1], [0], [1]]),
    "zero of order 1": lambda: torch.zeros(1, 1).double(),
    "zero of order 2": lambda: torch.zeros(2, 2).double(),
    "nilpotent": lambda: torch.ones(3).double().diag(1),
    "nearly singular": lambda: of_rank(3) + 1e-11 * torch.randn(4, 4).double(),
    **{f"rank {rank}": lambda rank=rank: of_rank(rank) for rank in range(4)},
}
every_matrix = pytest.mark.parametrize("make", MATRICES.values(), ids=MATRICES)


@every_matrix
@pytest.mark.parametrize(
    "dtype,tol", [(torch.float64, 1e-9), (torch.complex128, 1e-9), (torch.float32, 1e-4)]
)
def test_every_mix_of_modes_to_third_order(make, dtype, tol):
    def make_typed():
        A = make().to(dtype)
        return A * torch.randn(len(A), dtype=dtype).sgn() if dtype.is_complex else A

    for order in (1, 2, 3):
        for modes in itertools.product(["vjp", "jvp"], repeat=order):
            Case.of(linalg.det, make_typed, oracle=leibniz).under(" ".join(modes)).check(tol)


@every_matrix
def test_eager(make):
    A = make().requires_grad_()
    first, second = plain_grad(leibniz)(A), plain_jacobian(plain_grad(leibniz))(A)
    assert_close(torch.autograd.grad(linalg.det(A), A)[0], first)
    assert_close(torch.autograd.functional.hessian(linalg.det, A), second)
    v = torch.randn_like(A)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(linalg.det(forward_ad.make_dual(A.detach(), v))).tangent
    assert_close(slope, (first * v).sum())


@every_matrix
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_the_vectorised_hessian_of_plain_autograd(make, strategy):
    A = make().requires_grad_()
    with warnings.catch_warnings(action="ignore"):  # The older vmap loops here.
        got = torch.autograd.functional.hessian(
            linalg.det, A, vectorize=True, outer_jacobian_strategy=strategy
        )
    assert_close(got, plain_jacobian(plain_grad(leibniz))(A))


@pytest.mark.parametrize(
    "second", [hessian, lambda f: jacfwd(jacfwd(f)), lambda f: jacrev(jacrev(f))]
)
def test_a_mixed_batch(second):
    A = torch.stack([make() for make in MATRICES.values() if len(make()) == 4] + [regular(4, 4)()])
    want = loop(plain_jacobian(plain_grad(leibniz)))(A)
    A[1, 0, 0] = float("nan")
    got = vmap(second(linalg.det))(A)
    assert got[1].isnan().any()
    assert_close((got[0], got[2:]), (want[0], want[2:]))


@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("scales", [[1e-100] * 4, [1e90] * 4, [1e12, 1, 1e-6, 1e-12]])
def test_each_cofactor_of_a_badly_scaled_matrix(rank, scales):
    A = of_rank(rank)
    scales = torch.tensor(scales, dtype=A.dtype)
    others = torch.stack([scales[torch.arange(4) != i].prod() for i in range(4)])
    assert_close(grad(linalg.det)(A * scales[:, None]) / others[:, None], plain_grad(leibniz)(A))


def gradient(A):
    A = A.detach().requires_grad_()
    return torch.autograd.grad(linalg.det(A).real.sum(), A)[0]


def tangents(A):
    """Along one entry of each matrix."""
    v = torch.zeros_like(A)
    v[..., 0, 1] = 1
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(linalg.det(forward_ad.make_dual(A, v))).tangent


def with_svd_count(f, A):
    """f(A), and the number of matrices that went through an SVD."""
    with torch.profiler.profile(record_shapes=True) as profile:
        result = f(A)
    shapes = [e.input_shapes[0] for e in profile.events() if e.name == "aten::linalg_svd"]
    return result, sum(shape[0] for shape in shapes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("n", [2, 5, 20])
@pytest.mark.parametrize("end", [-1, 1], ids=["underflow", "overflow"])
def test_cofactors_in_range_need_no_svd_where_det_is_not(dtype, n, end):
    # det is scale^n, just beyond the range, and the cofactors are scale^(n - 1), just within.
    scale = torch.finfo(dtype).max ** (end / (n - 0.5))
    Q = linalg.qr(torch.randn(3, n, n, dtype=torch.promote_types(dtype, torch.float64))).Q
    A, want = (Q * scale).to(dtype), Q * linalg.det(Q).conj()[:, None, None]
    size = linalg.det(A).abs()
    assert not ((size >= torch.finfo(dtype).tiny) & size.isfinite()).any()
    for f, expected in [
        (grad(lambda A: linalg.det(A).real.sum()), want),
        (gradient, want),
        (tangents, want[:, 0, 1].conj()),
    ]:
        got, svds = with_svd_count(f, A)
        assert svds == 0
        assert_close(got.to(want.dtype) / scale ** (n - 1), expected, 1e-4)


@pytest.mark.parametrize("scale", [1e-120, 1e120])
def test_higher_derivatives_where_det_is_out_of_range(scale):
    Q = linalg.qr(torch.randn(3, 3).double()).Q
    f, oracle = grad(linalg.det), plain_grad(leibniz)
    for degree in (1, 0):
        f, oracle = jacfwd(f), plain_jacobian(oracle)
        got, svds = with_svd_count(f, Q * scale)
        assert svds == 0
        assert_close(got / scale**degree, oracle(Q))


def test_only_the_singular_matrix_of_a_batch_needs_an_svd():
    A = torch.randn(4, 4, 4).double()
    A[1] = of_rank(3) + 1e-11 * A[1]
    A[2, 3] = 0
    got, svds = with_svd_count(gradient, A)
    assert svds == 1
    assert_close(got, loop(plain_grad(leibniz))(A))


def test_a_matrix_keeps_its_bits_beside_one_that_is_singular_or_out_of_range():
    A = torch.randn(2, 3, 5, 5)
    mixed = A * torch.tensor([[1, 1e-9, 1], [0, 1, 1e9]])[..., None, None]
    kept = (mixed == A).all(-1).all(-1)
    cofactors = loop(plain_grad(leibniz))(mixed.double().flatten(0, 1)).view(A.shape)
    size = cofactors.abs().amax((-2, -1), keepdim=True).clamp(min=1e-300)
    for f in (gradient, tangents):
        assert torch.equal(f(mixed)[kept], f(A)[kept])
    assert_close(gradient(mixed) / size, cofactors / size, 1e-4)
    assert_close(tangents(mixed) / size[..., 0, 0], (cofactors / size)[..., 0, 1], 1e-4)


def test_a_mixed_batch_is_linear_in_tangents_and_batched_gradients():
    A = torch.stack([MATRICES["zero row"](), regular(3, 3)()])
    want = loop(plain_grad(leibniz))(A)
    v = torch.randn_like(A, requires_grad=True)
    with forward_ad.dual_level():
        slopes = forward_ad.unpack_dual(linalg.det(forward_ad.make_dual(A, v))).tangent
    assert_close(torch.autograd.grad(slopes.sum(), v)[0], want)
    with warnings.catch_warnings(action="ignore"):  # The older vmap loops here.
        jacobian = torch.autograd.functional.jacobian(linalg.det, A, vectorize=True)
    assert_close(jacobian.sum(0), want)


def test_single_precision_columns_of_very_different_scales():
    A = linalg.qr(torch.randn(3, 3)).Q * torch.tensor([1e25, 1e-25, 1])
    got, svds = with_svd_count(grad(linalg.det), A)
    assert svds == 0
    assert_close(got / plain_grad(leibniz)(A.double()), torch.ones(3, 3).double(), 1e-4)


def test_a_large_singular_matrix():
    U, V = (linalg.qr(torch.randn(40, 40).double()).Q for _ in range(2))
    s = torch.cat([torch.linspace(0.5, 2, 39), torch.zeros(1)]).double()
    want = linalg.det(U @ V.T) * s[:-1].prod() * torch.outer(U[:, -1], V[:, -1])
    assert_close(grad(linalg.det)(U * s @ V.T), want)


def test_no_rows():
    assert vmap(grad(linalg.det))(torch.randn(2, 0, 0)).shape == (2, 0, 0)
