"""Whatever a sample holds, adding it moves clipped_grad's result by at most the bound."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

from helpers.clipping import clipped_by_loop, norm_of
from helpers.oracles import assert_close, widen
from torch_batchrules import clipped_grad


def bilinear(w, x, cotangent, tokens):
    """The sample sets both factors of the matrix's gradient, and a row of the tied table's."""
    return ((x @ w["matrix"] + w["bias"] + w["matrix"][tokens]) * cotangent).sum()


def problem(dtype, samples=3):
    weights = {"matrix": torch.randn(24, 20).to(dtype), "bias": torch.randn(20).to(dtype)}
    batch = [torch.randn(samples, 4, n).to(dtype) for n in (24, 20)]
    return weights, [*batch, torch.randint(24, (samples, 4))]


def cancel(x, cotangent, size):
    x[:, 0] += size
    cotangent[1::2] = -cotangent[::2]


def scale_both(x, cotangent, size):
    x *= size
    cotangent *= size


def unbalance(x, cotangent, size):
    x *= size
    cotangent /= size


def spoil(value):
    return lambda x, cotangent, size: x[1, 2].fill_(value)


@settings(max_examples=150)
@given(
    st.sampled_from([cancel, scale_both, unbalance, spoil(torch.nan), spoil(torch.inf)]),
    st.integers(-25, 25),
    st.sampled_from([1e-25, 1e-4, 1.0, 1e3]),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from([None, 2]),
)
def test_adding_a_sample(change, exponent, bound, dtype, chunk_size):
    weights, batch = problem(dtype, 4)
    change(batch[0][-1], batch[1][-1], 10.0**exponent)
    step = clipped_grad(bilinear, bound, chunk_size=chunk_size)
    without, total = step(weights, *(x[:-1] for x in batch)), step(weights, *batch)
    assert all(x.isfinite().all() and x.element_size() >= 4 for x in total.values())
    assert norm_of(tree_map(torch.sub, widen(total), widen(without))) <= bound * (1 + 1e-5)


@pytest.mark.parametrize(
    ("change", "size"), [(cancel, 1e3), (scale_both, 1e15), (scale_both, 1e-12), (unbalance, 1e22)]
)
def test_a_hard_sample_is_clipped_and_not_dropped(change, size):
    weights, batch = problem(torch.float32, 1)
    change(batch[0][0], batch[1][0], size)
    total, details = clipped_grad(bilinear, 1e-30, return_details=True)(weights, *batch)
    want, norms = clipped_by_loop(bilinear, 1e-30, widen(weights), *widen(batch))
    assert_close(*(tree_map(lambda x: x.double() * 1e30, tree) for tree in (total, want)), 1e-4)
    assert_close(details.norms / norms, torch.ones(1), 1e-4)


@pytest.mark.parametrize("max_norm", [1.0, {"matrix": 1.0, "bias": 1.0}])
def test_samples_that_are_not_finite_add_nothing_and_are_counted(max_norm):
    weights, batch = problem(torch.float32, 5)
    batch[0][0, 0, 0], batch[1][3, 1, 1] = torch.nan, torch.inf
    step = clipped_grad(bilinear, max_norm, return_details=True)
    total, details = step(weights, *batch)
    assert_close(total, step(weights, *(x[[1, 2, 4]] for x in batch))[0], 1e-6)
    assert details.not_finite == 2
    is_finite = torch.stack(tree_leaves(details.norms)).isfinite().all(0)
    assert is_finite.tolist() == [False, True, True, False, True]


def test_a_lowered_precision_of_products_is_lifted_and_restored():
    weights, batch = problem(torch.float32)
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, f, types, args=(), kwargs=None):
            if f is torch.Tensor.addmm_:
                seen.append(torch.get_float32_matmul_precision())
            return f(*args, **kwargs or {})

    torch.set_float32_matmul_precision("medium")
    try:
        with Watching():
            clipped_grad(bilinear, 1.0)(weights, *batch)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {"highest"}
