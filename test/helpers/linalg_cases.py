"""Linear algebra operators as cases for the oracles."""

import itertools

import torch
from torch import linalg

from helpers.oracles import Case, normal

# torch.cholesky is an operator of its own, until 2.14 drops it.
cholesky = torch.cholesky if hasattr(torch.ops.aten, "cholesky") else linalg.cholesky


def regular(*shape, dtype=torch.float64):
    """Well conditioned, of either sign, and in need of pivoting."""

    def make():
        n = shape[-1]
        A = 0.3 * torch.randn(shape, dtype=dtype) / n**0.5 + 2 * torch.eye(*shape[-2:])
        return A[..., torch.randperm(shape[-2]), :]

    return make


def leibniz(A):
    """det as the polynomial that it is, so that autograd is exact at every matrix."""
    total = 0
    for permutation in itertools.permutations(range(len(A))):
        term = (-1) ** sum(i > j for i, j in itertools.combinations(permutation, 2))
        for row, column in enumerate(permutation):
            term = term * A[row, column]
        total = total + term
    return total


def positive_definite(A):
    return A @ A.mH


def lower(A):
    return (A @ A.mH).tril()


def reflect(V, tau):
    """The full Q of geqrf's reflectors."""
    Q = identity = torch.eye(len(V), dtype=V.dtype)
    for v, t in zip((V.tril(-1) + identity[:, : V.shape[1]]).mT, tau, strict=False):
        Q = Q @ (identity - t * torch.outer(v, v.conj()))
    return Q


def ormqr_case(left, transpose, dtype):
    def oracle(V, tau, C):
        Q = reflect(V, tau).mH if transpose else reflect(V, tau)
        return Q @ C if left else C @ Q

    return Case.of(
        lambda V, tau, C: torch.ormqr(V, tau, C, left, transpose),
        *(normal(*s, dtype=dtype, scale=0.5) for s in [(3, 2), (2,), (3, 2) if left else (2, 3)]),
        oracle=oracle,
    )


def lstsq(A, B):
    # The default driver does not give the same bits twice.
    return linalg.lstsq(A, B, driver="gelsd").solution


def normal_equations(A, B):
    return linalg.inv(A.mH @ A) @ A.mH @ B


def cases(dtype):
    """Orders and widths are 2 and 3, like the vmap sizes, so that they often coincide."""

    def case(f, *shapes, oracle=None):
        first, *rest = shapes
        makers = regular(*first, dtype=dtype), *(normal(*s, dtype=dtype) for s in rest)
        return Case.of(f, *makers, oracle=oracle)

    def sign_and_log(A):
        det = leibniz(A)
        return det.sgn(), det.abs().log()

    square = (3, 3)
    return {
        "det": case(torch.det, square, oracle=leibniz),
        "linalg.det": case(
            linalg.det, (2, 2, 2), oracle=lambda A: torch.stack([leibniz(a) for a in A])
        ),
        "slogdet": case(torch.slogdet, square, oracle=sign_and_log),
        "linalg.slogdet": case(linalg.slogdet, square, oracle=sign_and_log),
        "logdet": case(lambda A: torch.logdet(positive_definite(A)), square),
        "inv": case(linalg.inv, square),
        "inv_ex": case(lambda A: linalg.inv_ex(A, check_errors=True).inverse, (2, 3, 3)),
        "solve vector": case(linalg.solve, square, (3,)),
        "solve matrix": case(linalg.solve, square, (3, 2)),
        "solve vectors": case(linalg.solve, (2, 3, 3), (2, 3)),
        "solve one vector for a stack": case(linalg.solve, (3, 3, 3), (3,)),
        "solve one matrix for a stack": case(linalg.solve, (2, 3, 3), (3, 3)),
        "solve a stack with one matrix": case(linalg.solve, square, (2, 3, 3)),
        "solve broadcast": case(linalg.solve, (2, 1, 2, 2), (3, 2, 1)),
        "solve right": case(lambda A, B: linalg.solve(A, B, left=False), square, (2, 3)),
        "solve right broadcast": case(
            lambda A, B: linalg.solve(A, B, left=False), (2, 3, 3), (1, 3)
        ),
        "solve_ex": case(
            lambda A, B: linalg.solve_ex(A, B, check_errors=True).result, square, (3, 2)
        ),
        "tensorsolve": case(lambda A, B: linalg.tensorsolve(A.reshape(2, 2, 4), B), (4, 4), (2, 2)),
        "lu": case(lambda A: linalg.lu(A)[1:], square),
        "lu wide": case(lambda A: linalg.lu(A)[1:], (2, 3)),
        "lu_factor": case(lambda A: linalg.lu_factor(A).LU, square),
        "lu_factor tall": case(lambda A: linalg.lu_factor(A).LU, (3, 2)),
        "lu_unpack": case(lambda A: torch.lu_unpack(*linalg.lu_factor(A))[1:], square),
        "lu_solve": case(lambda A, B: torch.lu_solve(B, *linalg.lu_factor(A)), square, (3, 2)),
        **{
            f"linalg.lu_solve left={left} adjoint={adjoint}": case(
                lambda A, B, left=left, adjoint=adjoint: linalg.lu_solve(
                    *linalg.lu_factor(A), B, left=left, adjoint=adjoint
                ),
                square,
                (2, 3, 3),
            )
            for left, adjoint in itertools.product([True, False], repeat=2)
        },
        "lstsq vector": case(lambda A, b: lstsq(A, b), (3, 2), (3,), oracle=normal_equations),
        "lstsq matrix": case(lambda A, B: lstsq(A, B), (3, 2), (3, 3), oracle=normal_equations),
        "lstsq vectors": case(
            lambda A, b: lstsq(A, b),
            (2, 3, 2),
            (2, 3),
            oracle=lambda A, b: normal_equations(A, b[..., None])[..., 0],
        ),
        "householder_product": Case.of(
            linalg.householder_product,
            normal(3, 2, dtype=dtype, scale=0.5),
            normal(2, dtype=dtype, scale=0.5),
            oracle=lambda V, tau: reflect(V, tau)[:, :2],
        ),
        **{
            f"ormqr left={left} transpose={transpose}": ormqr_case(left, transpose, dtype)
            for left, transpose in itertools.product([True, False], repeat=2)
        },
        "matrix_exp": case(lambda A: torch.matrix_exp(A / 4), square),
        "linalg.cholesky": case(lambda A: linalg.cholesky(positive_definite(A)), square),
        "cholesky upper": case(lambda A: cholesky(positive_definite(A), upper=True), square),
        "cholesky_inverse": case(lambda A: torch.cholesky_inverse(lower(A)), square),
        "cholesky_inverse upper": case(lambda A: torch.cholesky_inverse(lower(A).mH, True), square),
        "cholesky_solve": case(lambda A, B: torch.cholesky_solve(B, lower(A)), square, (2, 3, 2)),
        "cholesky_solve upper": case(
            lambda A, B: torch.cholesky_solve(B, lower(A).mH, True), square, (3, 2)
        ),
    }
