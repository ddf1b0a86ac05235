"""A sparse matrix times dense features."""

import pytest
import torch
from torch.func import grad, vmap

from helpers.oracles import assert_close, loop, normal, operators_of, plain_grad
from helpers.programs import check, two_orders

WRAPPERS_ARE_SPARSE = torch._C._functorch._add_batch_dim(
    torch.eye(2, device="cpu").to_sparse(), 0, 1
).is_sparse
pytestmark = [
    pytest.mark.filterwarnings("ignore:Sparse"),
    pytest.mark.skipif(not WRAPPERS_ARE_SPARSE, reason="this torch's wrappers hide the layout"),
]
PRODUCTS = {
    "matmul": torch.matmul,
    "mm": torch.mm,
    "sparse.mm": torch.sparse.mm,
    "mv": lambda a, x: a @ x[:, 0],
    "addmm": lambda a, x: torch.addmm(x[:4], a, x, beta=0.5, alpha=2),
    "sparse.addmm": lambda a, x: torch.sparse.addmm(x[:4], a, x, beta=0.5, alpha=2),
}
INDICES = torch.tensor([[0, 0, 1, 3, 3, 2], [4, 1, 1, 0, 2, 2]])


def matrix(values):
    return torch.sparse_coo_tensor(INDICES, values, (4, 5))


@two_orders
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_derivatives_in_the_features(stack, layout, name):
    dense, product = matrix(torch.randn(6)).to_dense(), PRODUCTS[name]
    a, same = dense.to_sparse(layout=layout), PRODUCTS[name.removeprefix("sparse.")]
    check(
        stack, lambda x: product(a, x).tanh(), normal(5, 2), oracle=lambda x: same(dense, x).tanh()
    )


@pytest.mark.parametrize("name", PRODUCTS)
def test_it_is_one_product(name):
    a = matrix(torch.randn(6)).coalesce()
    f = vmap(grad(lambda x: PRODUCTS[name](a, x).tanh().sum()))
    assert operators_of(f, torch.randn(2, 5, 2)) == operators_of(f, torch.randn(7, 5, 2))


@pytest.mark.parametrize("stack", ["vjp", "vmap vjp", "vjp vmap", "vmap", "vmap vmap vjp"])
@pytest.mark.parametrize("coalesce", [False, True])
@pytest.mark.parametrize("name", ["matmul", "sparse.mm"])
def test_derivatives_in_the_values(stack, coalesce, name):
    def f(values, x):
        a = matrix(values)
        return PRODUCTS[name](a.coalesce() if coalesce else a, x).tanh()

    def oracle(values, x):
        return (torch.zeros(4, 5).index_put(tuple(INDICES), values) @ x).tanh()

    check(stack, f, normal(6), normal(5, 2), oracle=oracle)


@pytest.mark.parametrize("places", [INDICES, INDICES % 2], ids=["distinct", "repeated"])
@pytest.mark.parametrize("use", [torch.matmul, lambda a, x: a.to_dense() * x[:, 0]])
def test_second_derivatives_in_the_values(places, use):
    def f(values, x):
        return use(torch.sparse_coo_tensor(places, values, (4, 5)), x).tanh()

    def oracle(values, x):
        return use(torch.zeros(4, 5).index_put(tuple(places), values, accumulate=True), x).tanh()

    check("vjp vjp", f, normal(6), normal(5, 2), oracle=oracle)


def test_samples_with_their_own_patterns_loop(loops):
    dense, x = torch.randn(2, 3, 3).relu(), torch.randn(2, 3, 2)
    assert_close(vmap(torch.sparse.mm)(dense.to_sparse(), x), dense @ x)
    assert_close(vmap(torch.Tensor.to_dense)(dense.to_sparse()), dense)


def test_forward_mode_in_the_values_is_refused():
    with pytest.raises(NotImplementedError, match="Use reverse mode"):
        torch.func.jvp(lambda values: matrix(values).to_dense(), *[(torch.ones(6),)] * 2)


def test_the_gradient_of_a_sparse_argument():
    a, x = matrix(torch.randn(6)).coalesce(), torch.randn(3, 5, 2)

    def loss(a, over):
        return over(lambda x: torch.sparse.mm(a, x).tanh())(x).sum()

    assert_close(grad(loss)(a, vmap).to_dense(), plain_grad(loss)(a, loop).to_dense())


def rows_of(a):
    return torch.repeat_interleave(a.crow_indices().diff())


#: Each takes a CSR matrix, its dense form and features. The second of each pair uses no CSR.
WITH_CSR = {
    "t": (lambda a, x: a.t() @ x[:4], lambda d, x: d.T @ x[:4]),
    "mT": (lambda a, x: a.mT @ (a @ x), lambda d, x: d.T @ (d @ x)),
    "transpose": (lambda a, x: x.T @ a.transpose(0, 1), lambda d, x: x.T @ d.T),
    "sum": (lambda a, x: (2 * a + a) @ x, lambda d, x: 3 * d @ x),
    "dense": (lambda a, x: a.to_dense().mul_(x[:, 0]), lambda d, x: d * x[:, 0]),
    "addmv": (
        lambda a, x: torch.addmv(x[:4, 0], a, x[:, 1], beta=2),
        lambda d, x: 2 * x[:4, 0] + d @ x[:, 1],
    ),
    "coo": (lambda a, x: a.to_sparse_coo() @ x, lambda d, x: d @ x),
    "parts": (
        lambda a, x: a.values() * x[a.col_indices(), 0] * x[rows_of(a), 1],
        lambda d, x: (d * x[:, 0] * x[:4, 1:])[d != 0],
    ),
}


@pytest.mark.parametrize("stack", ["vjp", "vmap vjp", "jvp vjp"])
@pytest.mark.parametrize("name", WITH_CSR)
def test_operations_on_a_captured_csr_matrix(stack, name):
    dense, (f, oracle) = matrix(torch.randn(6)).to_dense(), WITH_CSR[name]
    a = dense.to_sparse_csr()
    check(stack, lambda x: f(a, x).tanh(), normal(5, 2), oracle=lambda x: oracle(dense, x).tanh())


STARTS, COLUMNS = torch.tensor([[0, 2, 3, 4, 6, 0], [1, 4, 1, 2, 0, 2]])
PLACES = torch.tensor([[0, 0, 1, 2, 3, 3], COLUMNS.tolist()])
ASSEMBLIES = {
    "from COO": lambda v: torch.sparse_coo_tensor(
        PLACES.flip(1), v.flip(0), (4, 5)
    ).to_sparse_csr(),
    "by layout": lambda v: torch.sparse_coo_tensor(PLACES, v).to_sparse(layout=torch.sparse_csr),
    "from parts": lambda v: torch.sparse_csr_tensor(STARTS[:5], COLUMNS, v, (4, 5)),
    "without a size": lambda v: torch.sparse_csr_tensor(STARTS[:5], COLUMNS, v),
}


@pytest.mark.parametrize("stack", ["vjp", "vmap vjp"])
@pytest.mark.parametrize("use", ["t", "parts", "coo"])
@pytest.mark.parametrize("name", ASSEMBLIES)
def test_derivatives_in_the_values_of_a_csr_matrix(stack, use, name):
    def oracle(values, x):
        return WITH_CSR[use][1](torch.zeros(4, 5).index_put(tuple(PLACES), values), x).tanh()

    def f(values, x):
        return WITH_CSR[use][0](ASSEMBLIES[name](values), x).tanh()

    check(stack, f, normal(6), normal(5, 2), oracle=oracle)


def test_a_csr_matrix_whose_indices_do_not_fit_is_refused():
    def loss(values):
        return torch.sparse_csr_tensor(STARTS[:5], COLUMNS, values, (4, 3)).values().sum()

    with pytest.raises(RuntimeError, match="do not fit"):
        grad(loss)(torch.ones(6))


def test_a_csr_matrix_with_unsorted_columns_is_refused():
    def loss(values):
        return torch.sparse_csr_tensor(STARTS[:2], COLUMNS[:2].flip(0), values).values()[0]

    with pytest.raises(RuntimeError, match="must be sorted"):
        grad(loss)(torch.ones(2))
