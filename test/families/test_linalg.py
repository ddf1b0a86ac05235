"""Linear algebra. test/linalg has more on det, the solvers and small matrices."""

import itertools

import pytest
import torch
from torch import linalg
from torch.func import hessian, jacfwd, jacrev, vmap

from helpers.inputs import f64
from helpers.oracles import Case, assert_close, loop, normal, plain_jacobian
from helpers.table import every_order, gradients, large_and_shared, table


def ldl_solve(a, b):
    return (
        linalg.ldl_solve(*linalg.ldl_factor(a.detach() @ a.detach().T + 99 * torch.eye(150)), b)
        * a[0, 0]
    )


test_table = table(
    gradients("vander", lambda x: torch.vander(x.detach(), 4) * x[:, None], normal(3)),
    gradients("chain_matmul", torch.chain_matmul, normal(2, 3), normal(3, 4), normal(4, 2)),
    every_order(
        "triangular_solve",
        lambda a, b: torch.triangular_solve(b, a, transpose=True, unitriangular=True)[0],
        *(normal(3, 3), normal(3, 2)),
        oracle=lambda a, b: torch.linalg.inv(a.triu(1).T + torch.eye(3)) @ b,
    ),
    every_order("eigh", lambda a: torch.linalg.eigh(a + a.T)[1].square(), normal(3, 3)),
    every_order("eig", lambda a: torch.linalg.eig(a)[1].abs().pow(4).sum(), normal(3, 3)),
    large_and_shared("ldl_solve", ldl_solve, normal(150, 150), normal(150, 2)),
    large_and_shared(
        "ormqr",
        lambda v, c: torch.ormqr(v.detach() / 12, v[0].detach(), c) * v[0, 0],
        normal(150, 150),
        normal(150, 2),
    ),
    large_and_shared(
        "lstsq",
        lambda a, b: linalg.lstsq(a, b, driver="gelsd").solution,
        normal(160, 150),
        normal(160),
    ),
)


def check_spectral_hessian(f, oracle, a):
    want = plain_jacobian(plain_jacobian(oracle))(a)
    for outer, inner in itertools.product((jacfwd, jacrev), repeat=2):
        assert_close(outer(inner(f))(a), want, 1e-5)
    both = torch.stack([a, a + torch.randn_like(a)])
    assert_close(vmap(hessian(f))(both)[0], want, 1e-5)
    assert_close(hessian(lambda a: vmap(f)(a[None])[0])(a), want, 1e-5)


def with_values(values, rows, symmetric=False):
    U, V = (linalg.qr(normal(n, len(values))()).Q for n in (rows, len(values)))
    return U * f64(*values) @ (U if symmetric else V).T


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


def test_lstsq_keeps_an_infinite_sample_from_the_others():
    a, b = normal(5, 3)(), normal(3, 5, 2)()
    b[1, 0, 0] = torch.inf

    def f(b):
        return tuple(linalg.lstsq(a, b, driver="gelsd"))

    assert_close([t[::2] for t in vmap(f)(b)], list(loop(f)(b[::2])))
