"""Linear algebra under every stack of transforms, against loops of plain reverse autograd."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import linalg
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, vmap

from helpers.linalg_cases import cases, regular
from helpers.oracles import assert_close, loop, operators_of, plain_grad, plain_jacobian, plain_jvp

pytestmark = pytest.mark.filterwarnings("ignore:torch.(lu_solve|cholesky) is deprecated")
CASES = {dtype: cases(dtype) for dtype in (torch.float64, torch.complex128)}
# Stock 2.6 has no forward derivative for these, and only the patch can reach its formula.
ONLY_IN_THE_WHEEL = (
    {"lstsq vectors"}
    if torch.__version__.startswith("2.6") and "batchrules" not in torch.__version__
    else set()
)
every_case = pytest.mark.parametrize(
    "name", [name for name in CASES[torch.float64] if name not in ONLY_IN_THE_WHEEL]
)
both_fields = pytest.mark.parametrize("dtype", CASES, ids=["real", "complex"])
MODES = [
    " ".join(modes) for n in (1, 2, 3) for modes in itertools.product(["vjp", "jvp"], repeat=n)
]


@every_case
@both_fields
def test_every_mix_of_modes_to_third_order(name, dtype):
    for seed, modes in enumerate(MODES):
        CASES[dtype][name].under(f"vmap {modes}" if seed % 2 else modes, seed).check(1e-7)


@every_case
@both_fields
@settings(max_examples=8)
@given(
    st.lists(st.sampled_from(["vmap", "vmap", "vjp", "jvp"]), min_size=1, max_size=4),
    st.integers(0, 999),
)
def test_random_stacks(name, dtype, stack, seed):
    torch.manual_seed(seed)
    CASES[dtype][name].under(" ".join(stack), seed).check(1e-7)


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(-1, 0).contiguous().transpose(-1, 0),
    "column-major": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.stack([x, x + 1], 1).flatten(0, 1)[::2],
    "expanded": lambda x: x[:1].expand_as(x),
}


@every_case
@both_fields
@pytest.mark.parametrize("stack", ["", "vjp", "jvp"])
def test_layouts_and_empty_batches(name, dtype, stack):
    case = CASES[dtype][name].under(stack)
    args = [torch.stack([make() for _ in range(5)]) for make in case.makers]
    for lay_out in LAYOUTS.values():
        laid = [lay_out(x) if x.dim() > 1 else x for x in args]
        want = loop(case.oracle)(*laid)
        assert_close(vmap(case.tested)(*laid), want)
    assert_close(vmap(case.tested)(*(x[:0] for x in args)), tuple(y[:0] for y in want))


@every_case
def test_operator_count_does_not_grow_with_the_batch(name):
    case = CASES[torch.float64][name].under("jvp vjp")
    sample = case.arguments()
    counts = {
        len(operators_of(vmap(case.tested), *(torch.stack([x] * n) for x in sample)))
        for n in (5, 11)
    }
    assert len(counts) == 1


def test_the_gradient_of_logabsdet_is_the_inverse():
    A = regular(4, 3, 3)()
    assert_close(vmap(jacfwd(lambda a: linalg.slogdet(a)[1]))(A), A.inverse().mT)


SCALARS = {
    "det": lambda A: linalg.det(A).abs(),
    "slogdet": lambda A: linalg.slogdet(A).logabsdet,
    "solve": lambda A: linalg.solve(A, A.new_ones(len(A))).sin().sum(),
}


@pytest.mark.parametrize("f", SCALARS.values(), ids=SCALARS)
@pytest.mark.parametrize("order", [3, 17], ids=["small", "large"])
def test_second_derivatives_with_grad_mode_off(f, order):
    A, v = regular(2, order, order)() / 2, torch.randn(order, order).double()

    def along(A):
        return lambda t: f(A + t * v)

    zero = torch.zeros((), dtype=A.dtype)
    want = loop(lambda A: plain_jacobian(plain_jacobian(along(A)))(zero))(A)
    with torch.no_grad():
        assert_close(vmap(lambda A: hessian(along(A))(zero))(A), want, 1e-7)


@pytest.mark.parametrize("f", SCALARS.values(), ids=SCALARS)
def test_eager_forward_ad_mixed_with_backward(f):
    A, v = regular(3, 3)().requires_grad_(), torch.randn(3, 3).double()
    (want,) = plain_jvp(lambda A: (plain_grad(f)(A),), (A,), (v,))
    with forward_ad.dual_level():
        y = f(forward_ad.make_dual(A, v))
        (over_forward,) = torch.autograd.grad(
            forward_ad.unpack_dual(y).tangent, A, retain_graph=True
        )
        over_reverse = forward_ad.unpack_dual(torch.autograd.grad(y, A)[0]).tangent
    assert_close((over_forward, over_reverse), (want, want))


@pytest.mark.parametrize("order", [3, 17], ids=["small", "large"])
@both_fields
def test_a_singular_sample(order, dtype):
    A, b = regular(6, order, order, dtype=dtype)(), torch.randn(6, order, dtype=dtype)
    A[2, 1] = 0
    others = [0, 1, 3, 4, 5]
    for f, args in [(linalg.solve, (A, b)), (linalg.inv, (A,)), (linalg.lu_factor, (A,))]:
        with pytest.raises(RuntimeError) as eager:
            f(*args)
        with pytest.raises(eager.type) as mapped:
            vmap(f)(*args)
        # The singular sample fails in a run of its own, which the note names.
        assert str(mapped.value) == str(eager.value).replace("Batch element 2", "Batch element 0")
        assert "samples [2]" in mapped.value.__notes__[0]
    for f, args in [(linalg.solve_ex, (A, b)), (linalg.inv_ex, (A,)), (linalg.lu_factor_ex, (A,))]:
        got, want = vmap(f)(*args), loop(f)(*args)
        assert got.info[2] > 0 and torch.equal(got.info, want.info)
        assert_close(got[0][others], want[0][others])
    for f in (SCALARS["slogdet"], lambda A: linalg.solve_ex(A, b[0]).result.abs().sum()):
        got = vmap(grad(f))(A)
        assert not got[2].isfinite().all()
        assert_close(got[others], loop(plain_grad(f))(A[others]))


@pytest.mark.parametrize("order", [3, 17], ids=["small", "large"])
@pytest.mark.parametrize("left", [True, False])
def test_a_shared_matrix_is_factored_once(order, left):
    A, B = regular(order, order)(), torch.randn(50, order, order).double()
    with torch.profiler.profile(record_shapes=True) as profile:
        got = vmap(lambda B: linalg.solve(A, B, left=left))(B)
    factored = [
        e.input_shapes[0] for e in profile.events() if e.name == "aten::linalg_lu_factor_ex"
    ]
    assert [torch.Size(shape).numel() for shape in factored] == [order * order]
    assert_close(A @ got if left else got @ A, B)


@both_fields
@pytest.mark.parametrize(
    "factor,solve", [(linalg.lu_factor, linalg.lu_solve), (linalg.ldl_factor, linalg.ldl_solve)]
)
def test_solving_with_factors(dtype, factor, solve):
    A = regular(4, 3, 3, dtype=dtype)() + 5 * torch.eye(3)
    A, B = A + A.mT, torch.randn(4, 3, 2, dtype=dtype)
    factors, pivots = factor(A)
    want = A.inverse()[:, None] @ B
    assert_close(solve(factors[:, None], pivots[:, None], B), want)
    assert_close(solve(factors[:, None], pivots[:, None], B, out=B.new_empty(0)), want)
    assert_close(vmap(vmap(solve, (None, None, 0)), (0, 0, None))(factors, pivots, B), want)
    assert_close(vmap(vmap(solve, (0, 0, None)), (None, None, 0), 1)(factors, pivots, B), want)
    assert_close(vmap(lambda A, B: solve(*factor(A), B))(A, B), A.inverse() @ B)
    assert_close(vmap(lambda A, B: solve(*factor(A), B))(A[:0], B[:0]), B[:0])


@pytest.mark.parametrize("driver", ["gels", "gelsy", "gelsd", "gelss"])
@pytest.mark.parametrize("shapes", [[(5, 2), (5,)], [(2, 5), (2, 3)], [(3, 5, 2), (3, 5, 2)]])
def test_every_result_of_lstsq(driver, shapes):
    args = [torch.randn(3, *shape).double() for shape in shapes]

    def f(A, B):
        return tuple(linalg.lstsq(A, B, driver=driver))

    assert_close(vmap(f)(*args), loop(f)(*args))


@pytest.mark.parametrize("keep", ["tril", "triu"])
def test_keeping_a_triangle_in_place(keep):
    A = torch.randn(3, 4, 5)
    want = getattr(A.movedim(2, 0), keep)(-1)
    assert_close(vmap(lambda a: getattr(a, keep + "_")(-1), 2)(A), want)
    assert_close(A.movedim(2, 0), want)


def test_factors_that_were_not_asked_for():
    def f(A):
        return tuple(torch.lu_unpack(*linalg.lu_factor(A), unpack_pivots=False))

    A = regular(4, 3, 3)()
    assert_close(vmap(f)(A), loop(f)(A))


@pytest.mark.parametrize(
    "f,shapes",
    [
        (linalg.det, [(3,)]),
        (linalg.slogdet, [(2, 3)]),
        (linalg.inv, [(3,)]),
        (linalg.inv, [(2, 3)]),
        (linalg.solve, [(3,), (3,)]),
        (linalg.solve, [(2, 3), (2,)]),
        (linalg.solve, [(3, 3), ()]),
        (linalg.solve, [(3, 3), (2,)]),
        (linalg.solve, [(3, 3), (2, 3)]),
        (lambda A, b: linalg.solve(A, b, left=False), [(1, 1), (1,)]),
        (lambda A, b: linalg.solve(A, b.double()), [(3, 3), (3,)]),
        (linalg.lstsq, [(3,), (3,)]),
        (linalg.lstsq, [(3, 2), (2, 3, 2)]),
    ],
)
def test_bad_shapes_raise_eagers_error(f, shapes):
    args = [torch.randn(3, *shape) for shape in shapes]
    with pytest.raises(RuntimeError) as eager:
        f(*(x[0] for x in args))
    with pytest.raises(RuntimeError) as mapped:
        vmap(f)(*args)
    assert str(mapped.value) == str(eager.value)


def test_autocast_still_solves_in_float32():
    A, b = regular(5, 3, 3)().bfloat16(), torch.randn(5, 3)
    with torch.autocast("cpu"):
        got, want = vmap(linalg.solve)(A, b), loop(linalg.solve)(A, b)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("f", SCALARS.values(), ids=SCALARS)
def test_compile(f):
    torch.compiler.reset()
    compiled = torch.compile(vmap(grad(f)), backend="aot_eager", fullgraph=True, dynamic=True)
    for A in (regular(5, 3, 3)(), regular(6, 4, 4)()):
        assert_close(compiled(A), loop(plain_grad(f))(A))
