import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import grad, vmap

from helpers.oracles import Case, assert_close, loop, normal, operators_of

shapes = st.lists(st.lists(st.integers(0, 3), max_size=2), min_size=1, max_size=4)
stacks = st.lists(st.sampled_from(["vmap", "vmap", "vjp", "jvp"]), min_size=1, max_size=4)


def by_padding(*blocks):
    blocks = [torch.atleast_2d(block) for block in blocks]
    widths = [block.shape[1] for block in blocks]
    return torch.cat(
        [F.pad(b, (sum(widths[:i]), sum(widths[i + 1 :]))) for i, b in enumerate(blocks)]
    )


@settings(max_examples=150)
@given(shapes, stacks, st.integers(0, 999))
def test_any_blocks_under_any_stack(shapes, stack, seed):
    dtypes = [
        torch.complex128 if (seed >> i) % 4 == 0 else torch.float64 for i in range(len(shapes))
    ]
    case = Case.of(
        lambda *blocks: torch.block_diag(*blocks).sin(),
        *(normal(*shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)),
        oracle=lambda *blocks: by_padding(*blocks).sin(),
    )
    case.under(" ".join(stack), seed).check()


TYPES = [
    torch.bool,
    torch.uint8,
    torch.int64,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
]


@pytest.mark.parametrize("first", TYPES, ids=str)
def test_promotion_is_eagers(first):
    for second in TYPES:
        for shape in [(), (2,)]:
            args = (4 * torch.rand(3, *shape)).to(first), (4 * torch.rand(3, 2, 2)).to(second)
            torch.testing.assert_close(vmap(torch.block_diag)(*args), loop(torch.block_diag)(*args))


def test_lazy_conjugates_and_negations():
    z = torch.randn(3, 2, 2, dtype=torch.complex64).conj()
    for block in (z, z.imag):
        assert_close(vmap(torch.block_diag)(block, block.mT), loop(by_padding)(block, block.mT))


def test_an_empty_batch():
    blocks = [torch.randn(0, 2, 2), torch.randn(0, 3)]
    assert vmap(torch.block_diag)(*blocks).shape == (0, 3, 5)
    assert_close(vmap(grad(lambda blocks: torch.block_diag(*blocks).sum()))(blocks), blocks)


def test_an_empty_vector_takes_up_a_row_in_eager_backward_too():
    x, g = torch.randn(3, requires_grad=True), torch.randn(2, 3)
    assert_close(torch.autograd.grad(torch.block_diag(torch.randn(0), x), x, g)[0], g[1])


def test_no_loop_over_samples():
    f = vmap(grad(lambda a: torch.block_diag(a, a[0]).sin().sum()))
    assert operators_of(f, torch.randn(2, 3, 3)) == operators_of(f, torch.randn(9, 3, 3))


def test_dynamic_shapes_compile_once():
    torch.compiler.reset()
    f = vmap(lambda a: torch.block_diag(a, a[0]))
    compiled = torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for A in (torch.randn(4, 3, 2), torch.randn(7, 5, 6)):
            assert_close(compiled(A), loop(lambda a: by_padding(a, a[0]))(A))


def test_bad_blocks_raise_eagers_error():
    with pytest.raises(RuntimeError, match="Input 1 has 3 dimensions"):
        vmap(torch.block_diag)(torch.randn(2, 1), torch.randn(2, 1, 1, 1))
    with pytest.raises(RuntimeError, match="input 1 is on device meta"):
        vmap(torch.block_diag)(torch.randn(2, 1), torch.randn(2, 1, device="meta"))
    for blocks in ([torch.randn(3)], [torch.randn(2, 1, 1), torch.randn(3, 1, 1)]):
        with pytest.raises(RuntimeError, match="expected"):
            torch.ops.aten._block_diag_batched(blocks)
