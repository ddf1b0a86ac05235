"""The kernels that factor a batch across vector lanes."""

import math

import pytest
import torch
from torch import linalg
from torch.func import vmap

from helpers.linalg_cases import regular
from helpers.oracles import assert_close, loop, operators_of, rerun_for_instruction_set

aten = torch.ops.aten
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def with_condition(count, n, condition):
    U, V = (linalg.qr(torch.randn(count, n, n).double()).Q for _ in range(2))
    return U * torch.logspace(0, -math.log10(condition), n, dtype=torch.float64) @ V


def hard_matrices(n, dtype):
    digits = -math.log10(torch.finfo(dtype).eps)
    plain = torch.randn(37, n, n).double()
    scales = torch.logspace(-digits / 4, digits / 4, n)[torch.randperm(n)]
    yield from (with_condition(37, n, 10 ** (digits * share)) for share in (0.3, 0.6, 0.8))
    yield from (plain, plain * scales, plain * scales[:, None], plain * 1e-15, plain * 1e15)


def norm(M):
    return M.double().abs().sum(-1).amax(-1)


@both_types
@pytest.mark.parametrize("n", range(1, 17))
def test_backward_errors(n, dtype):
    bound = 4 * n * torch.finfo(dtype).eps
    for A in (M.to(dtype) for M in hard_matrices(n, dtype)):
        B = torch.randn(len(A), n, 9, dtype=dtype)
        for X, right in [(vmap(linalg.solve)(A, B), B), (vmap(linalg.inv)(A), torch.eye(n))]:
            assert (norm(A.double() @ X.double() - right) <= bound * norm(A) * norm(X)).all()
        P, L, U = (M.double() for M in torch.lu_unpack(*vmap(linalg.lu_factor)(A)))
        assert (norm(P @ L @ U - A) <= bound * norm(A)).all()
        assert L.abs().max() <= 1 + bound


@both_types
@pytest.mark.parametrize("n", range(1, 17))
def test_determinants(n, dtype):
    A = torch.stack([regular(n, n)() for _ in range(21)])
    tol = 50 * torch.finfo(dtype).eps
    assert_close(vmap(linalg.det)(A.to(dtype)) / linalg.det(A), torch.ones(21), tol)
    huge = torch.finfo(dtype).max ** 0.7
    for scale in (1, huge, 1 / huge):
        sign, logabsdet = vmap(linalg.slogdet)((A * scale).to(dtype))
        assert_close(sign, linalg.slogdet(A).sign, 0)
        assert_close(logabsdet, linalg.slogdet(A).logabsdet + n * math.log(scale), tol)


@pytest.mark.parametrize("capability", ["default", "avx2", "avx512"])
def test_each_instruction_set(capability):
    rerun_for_instruction_set(capability, __file__, "backward_errors or determinants or neighbours")


@pytest.mark.parametrize(
    "f,operator",
    [
        (linalg.det, "det"),
        (torch.logdet, "slogdet"),
        (linalg.inv, "solve"),
        (linalg.lu_factor, "lu"),
        (lambda A: linalg.solve(A, A[0]), "solve"),
    ],
)
def test_transforms_use_the_kernels_and_eager_does_not(f, operator):
    A = regular(9, 4, 4)()
    assert f"_linalg_small_{operator}" in operators_of(vmap(f), A)
    assert not [name for name in operators_of(lambda: f(A[0])) if "small" in name]


@both_types
@pytest.mark.parametrize("transposed", [False, True])
def test_singular_samples_get_eagers_verdict(dtype, transposed):
    A = torch.randint(-2, 3, (300, 3, 3)).to(dtype) / 3
    A, b = A.mT if transposed else A, torch.randn(300, 3, dtype=dtype)
    for f, args in [(linalg.solve_ex, (A, b)), (linalg.inv_ex, (A,)), (linalg.lu_factor_ex, (A,))]:
        want = loop(f)(*args).info
        assert want.any() and torch.equal(vmap(f)(*args).info, want)
    assert torch.equal(vmap(linalg.slogdet)(A).sign, loop(linalg.slogdet)(A).sign)


@both_types
@pytest.mark.parametrize("poison", [0.0, float("nan"), float("inf"), 1e30])
def test_neighbours_do_not_matter(dtype, poison):
    A = regular(19, 5, 5, dtype=dtype)()
    spoilt, others = A.clone(), torch.arange(19) != 6
    spoilt[6] *= poison
    for f in (linalg.det, lambda A: linalg.slogdet(A)[1], lambda A: linalg.inv_ex(A)[0]):
        assert torch.equal(vmap(f)(spoilt)[others], vmap(f)(A)[others])
        torch.testing.assert_close(vmap(f)(spoilt)[6], f(spoilt[6]), equal_nan=True)


def test_the_operators_check_their_arguments():
    good = torch.randn(5, 3, 3)
    for bad, cause in (
        (good[0, 0], "at least 2 dimensions"),
        (good[:, 1:], "square matrices"),
        (good.half(), "float32 or float64"),
        (good[:, :0, :0], "order 1 to 16"),
        (torch.randn(5, 17, 17), "order 1 to 16"),
    ):
        for op in (aten._linalg_small_det, aten._linalg_small_slogdet, aten._linalg_small_lu):
            with pytest.raises(RuntimeError, match=cause):
                op(bad)
    for bad in (good[1:], good[:, 1:], good[0], good.double(), good.to("meta")):
        with pytest.raises(RuntimeError, match="expected"):
            aten._linalg_small_solve(good, bad)
        with pytest.raises(RuntimeError):
            aten._linalg_cofactor(good[:, None, :2, :2], bad)
