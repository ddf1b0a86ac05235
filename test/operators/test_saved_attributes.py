"""A node whose formulas we change keeps stock's Python type, and what that exposes."""

import pytest
import torch
import torch.nn.functional as F

INDEX = torch.tensor([0, 2, 0])


def leaf(*shape):
    return torch.rand(shape, dtype=torch.float64).add_(0.1).requires_grad_()


def gradient(f, *shape):
    x = leaf(*shape)
    y = f(x)
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def unpooled(dims):
    x, where = getattr(F, f"max_pool{dims}d")(leaf(1, 1, *[2] * dims), 2, return_indices=True)
    return getattr(F, f"max_unpool{dims}d")(x, where, 2)


# The node's name, a call that makes it, and its tensors and other attributes on stock torch.
NODES = {
    "LinalgDetBackward0": (lambda: torch.linalg.det(leaf(3, 3)), "A LU pivots result", ""),
    "LinalgSlogdetBackward0": (lambda: leaf(3, 3).slogdet()[1], "A LU pivots sign", ""),
    "LinalgSolveExBackward0": (
        lambda: torch.linalg.solve(leaf(3, 3), leaf(3)),
        "A LU pivots result",
        "left",
    ),
    "BlockDiagBackward0": (lambda: torch.block_diag(leaf(2, 2), leaf(1)), "", ""),
    "ScaledDotProductFlashAttentionForCpuBackward0": (
        lambda: F.scaled_dot_product_attention(*[leaf(1, 2, 4, 8)] * 3),
        "attn_mask key logsumexp output query value",
        "dropout_p is_causal scale",
    ),
    "ScatterReduceBackward0": (
        lambda: leaf(3).scatter_reduce(0, INDEX, leaf(3), "prod"),
        "index result self src",
        "dim include_self reduce",
    ),
    "IndexReduceBackward0": (
        lambda: leaf(3).index_reduce(0, INDEX, leaf(3), "amax"),
        "index result self source",
        "dim include_self reduce",
    ),
    "CdistBackward0": (
        lambda: torch.ops.aten._cdist_forward(leaf(3, 2), leaf(4, 2), 3.0, None),
        "result x1 x2",
        "p",
    ),
    "EuclideanDistBackward0": (
        lambda: torch._euclidean_dist(leaf(3, 2), leaf(4, 2)),
        "result x1 x2",
        "",
    ),
    "MaxUnpool2DBackward0": (lambda: unpooled(2), "indices", ""),
    "MaxUnpool3DBackward0": (lambda: unpooled(3), "indices", ""),
    "IndexFillBackward1": (lambda: leaf(3).index_fill(0, INDEX, leaf()), "index", "dim"),
    "LogcumsumexpBackward0": (lambda: leaf(3).logcumsumexp(0), "result self", "dim"),
    "LogaddexpBackward0": (lambda: leaf(3).logaddexp(leaf(3)), "other self", ""),
    "Logaddexp2Backward0": (lambda: leaf(3).logaddexp2(leaf(3)), "other self", ""),
    "PowBackward1": (lambda: leaf(3) ** leaf(3), "exponent result self", ""),
    "PowBackward2": (lambda: 2 ** leaf(3), "exponent result", "self"),
    "SincBackward0": (lambda: leaf(3).sinc(), "self", ""),
    "SpecialI1Backward0": (lambda: torch.special.i1(leaf(3)), "result self", ""),
    "LogitBackward0": (lambda: (leaf(3) / 2).logit(), "self", "eps"),
    "MishBackward0": (lambda: F.mish(leaf(3)), "self", ""),
    "DivBackward2": (lambda: leaf(3).div(leaf(3), rounding_mode=None), "other self", ""),
    "GeluBackwardBackward0": (lambda: gradient(F.gelu, 3), "grad_output self", "approximate"),
    "WeightNormInterfaceBackward0": (
        lambda: torch._weight_norm(leaf(2, 3), leaf(2, 1), 0),
        "g result1 v",
        "dim",
    ),
    "NativeLayerNormBackwardBackward0": (
        lambda: gradient(lambda x: F.layer_norm(x, (3,)), 2, 3),
        "grad_out input mean rstd weight",
        "normalized_shape",
    ),
    "NativeBatchNormBackwardBackward0": (
        lambda: gradient(lambda x: F.batch_norm(x, None, None, training=True), 4, 3),
        "grad_out input running_mean running_var save_invstd save_mean weight",
        "eps train",
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_a_node_has_stocks_type_and_attributes(name):
    make, tensors, others = NODES[name]
    result = make()
    node = result.grad_fn
    assert type(node) is getattr(torch._C._functions, name) and node.name() == name
    for attribute in others.split():
        getattr(node, f"_saved_{attribute}")

    saved = [a for a in tensors.split() if getattr(node, f"_saved_{a}") is not None]
    assert set(tensors.split()) - set(saved) <= {
        "attn_mask",
        "running_mean",
        "running_var",
        "weight",
    }
    unpacked = set()
    for attribute in saved:
        getattr(node, f"_raw_saved_{attribute}").register_hooks(
            lambda t, attribute=attribute: (attribute, t.detach().clone()),
            lambda packed: unpacked.add(packed[0]) or packed[1],
        )
    result.sum().backward()
    assert unpacked == set(saved)
    for attribute in saved:
        with pytest.raises(RuntimeError, match="second time"):
            getattr(node, f"_saved_{attribute}")
