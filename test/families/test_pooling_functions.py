"""Unpooling and fractional pooling."""

import pytest
import torch
import torch.nn.functional as F

from helpers.inputs import positive
from helpers.oracles import assert_close, normal
from helpers.table import gradients, opinfos, table

test_table = table(
    opinfos("fractional_max_pool2d max_unpool1d max_unpool2d max_unpool2d.grad max_unpool3d"),
    gradients(
        "fractional_max_pool3d",
        lambda x, u: F.fractional_max_pool3d(x, 2, (2, 3, 2), _random_samples=u.detach() / 1.2),
        *(normal(2, 2, 4, 5, 4), positive(2, 2, 3)),
    ),
)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("leading", [(2,), (3, 2), (0, 2)])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_vectorised_gradients_of_max_unpool(dims, leading):
    image = normal(*leading, *[4] * dims)()
    x, indices = getattr(F, f"max_pool{dims}d")(image, 2, return_indices=True)
    y = getattr(F, f"max_unpool{dims}d")(x.requires_grad_(), indices, 2)
    scales = torch.tensor([2.0, -3.0], dtype=torch.float64)
    cotangents = torch.stack([scale * image for scale in scales])
    (got,) = torch.autograd.grad(y, x, cotangents, is_grads_batched=True)
    assert_close(got, torch.stack([scale * x for scale in scales]))
