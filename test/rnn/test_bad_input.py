import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from helpers.rnn_cases import CELLS, LAYERS, state_shapes, weights

MODULES = {**LAYERS, **{f"{kind} cell": make for kind, make in CELLS.items()}}
FAULTS = {
    "input size": lambda x, h: (x[..., 1:], h),
    "input rank": lambda x, h: (x[None, None], h),
    "input dtype": lambda x, h: (x.float(), h),
    "integer input": lambda x, h: (x.long(), h),
    "state size": lambda x, h: (x, [t[..., 1:] for t in h]),
    "state rows": lambda x, h: (x, [t[..., 1:, :] for t in h]),
    "state rank": lambda x, h: (x, [t[None] for t in h]),
    "state dtype": lambda x, h: (x, [t.float() for t in h]),
}


def failure(f, *args):
    with pytest.raises((RuntimeError, ValueError, IndexError, AssertionError)) as caught:
        f(*args)
    return caught.type, str(caught.value)


def under_transforms(f, x):
    """The failure of f(x) under vmap, and under vmap(grad)."""
    xs, w = torch.stack([x] * 7), torch.ones(())
    return {
        failure(vmap(f), xs),
        failure(vmap(grad(lambda w, x: (w * tree_leaves(f(x))[0]).sum()), (None, 0)), w, xs),
    }


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("fault", FAULTS)
def test_eagers_error(kind, fault):
    module = MODULES[kind](2, 4).double()
    x = torch.randn((3, 2) if "cell" in kind else (5, 3, 2)).double()
    x, h = FAULTS[fault](x, [torch.randn(shape).double() for shape in state_shapes(module, (3,))])

    def f(x):
        return module(x, h[0] if len(h) == 1 else tuple(h))

    assert under_transforms(f, x) == {failure(f, x)}


@pytest.mark.parametrize("kind", LAYERS)
def test_eagers_error_for_a_state_on_another_device_and_for_no_steps(kind):
    layer = LAYERS[kind](2, 4)
    h = [torch.randn(shape, device="meta") for shape in state_shapes(layer, (3,))]

    def f(x):
        return layer(x, h[0] if len(h) == 1 else tuple(h))

    assert under_transforms(f, torch.randn(5, 3, 2)) == {failure(f, torch.randn(5, 3, 2))}
    assert under_transforms(layer, torch.randn(0, 3, 2)) == {failure(layer, torch.randn(0, 3, 2))}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0"])
def test_parameters_of_the_wrong_shape(kind, name):
    layer = LAYERS[kind](2, 4)
    params = weights(layer) | {name: weights(layer)[name][1:]}
    with pytest.raises(RuntimeError, match=r"size|shape"):
        vmap(lambda x: functional_call(layer, params, (x,)))(torch.randn(7, 5, 2))


@pytest.mark.parametrize("enforce_sorted", [True, False])
def test_mapped_lengths_say_what_to_do(enforce_sorted):
    with pytest.raises(
        RuntimeError, match=r"shapes differ: \(3, 1\), \(5, 1\).\n.*mapped over.*mask"
    ):
        vmap(lambda x, n: pack_padded_sequence(x, n, enforce_sorted=enforce_sorted).data)(
            torch.randn(2, 3, 2, 1), torch.tensor([[3, 2], [2, 1]])
        )


def test_mapped_batch_sizes_say_what_to_do():
    with pytest.raises(RuntimeError, match=r"cannot be mapped over.*mask"):
        vmap(lambda x, n: torch._VF._pad_packed_sequence(x, n, False, 0.0, 2))(
            torch.randn(2, 3, 1), torch.tensor([[2, 1], [2, 1]])
        )


@pytest.mark.parametrize("lengths", [[2, 3], [3, 0], [3]])
def test_eagers_error_for_bad_lengths(lengths):
    def f(x):
        return pack_padded_sequence(x, lengths).data

    assert under_transforms(f, torch.randn(3, 2, 1)) == {failure(f, torch.randn(3, 2, 1))}


@pytest.mark.parametrize("batch_sizes", [[2, 2, 2], [2, 1], [1, 3], [5, -1]])
def test_batch_sizes_that_do_not_fit_the_data(batch_sizes):
    layer = nn.GRU(1, 2)
    for use in (lambda s: layer(s)[1], lambda s: pad_packed_sequence(s)[0]):
        with pytest.raises(RuntimeError, match=r"batch_sizes|packed data"):
            vmap(lambda x, use=use: use(PackedSequence(x, torch.tensor(batch_sizes))))(
                torch.randn(2, 4, 1)
            )


def test_packing_in_an_empty_vmap():
    x = torch.randn(0, 3, 2, 5)
    y = vmap(lambda x: pad_packed_sequence(pack_padded_sequence(x, [3, 1]))[0])(x)
    assert y.shape == x.shape
