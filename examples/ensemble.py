"""Predictions and gradients of 16 LSTMs in one call."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, stack_module_state, vmap

import torch_batchrules  # noqa: F401

torch.manual_seed(0)
members = [nn.LSTM(4, 8) for _ in range(16)]
params, _ = stack_module_state(list(members))
x, y = torch.randn(30, 5, 4), torch.randn(30, 5, 8)


def predict(params: dict[str, Tensor]) -> Tensor:
    states: Tensor = functional_call(members[0], params, x)[0]
    return states


predictions = vmap(predict)(params)
gradients = vmap(grad(lambda p: F.mse_loss(predict(p), y)))(params)
print(f"the members' predictions spread by {predictions.std(0).mean():.3f}")

F.mse_loss(members[3](x)[0], y).backward()
torch.testing.assert_close(gradients["weight_hh_l0"][3], members[3].weight_hh_l0.grad)
