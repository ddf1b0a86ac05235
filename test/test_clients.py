"""Opacus, which replaces torch.func for its own layers, must agree with it."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_per_sample_gradients_agree_with_opacus(kind):
    opacus = pytest.importorskip("opacus")
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    layer = getattr(nn, kind)(3, 4, **options)
    twin = getattr(pytest.importorskip("opacus.layers"), f"DP{kind}")(3, 4, **options)
    twin.load_state_dict(layer.state_dict())
    x = torch.randn(5, 6, 3)
    opacus.GradSampleModule(twin, loss_reduction="sum")(x)[0].sin().sum().backward()

    params = dict(layer.named_parameters())
    got = vmap(grad(lambda p, s: functional_call(layer, p, s)[0].sin().sum()), (None, 0))(params, x)
    want = {name: getattr(twin, name).grad_sample for name in params}
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
