"""The prediction step of 64 extended Kalman filters whose dynamics are a GRU cell."""

import torch
from torch import Tensor, nn
from torch.func import jacrev, vmap

import torch_batchrules  # noqa: F401

torch.manual_seed(0)
cell = nn.GRUCell(3, 8).requires_grad_(False)
controls, means = torch.randn(64, 3), torch.randn(64, 8)
covariances = torch.eye(8).expand(64, 8, 8)


def transition(mean: Tensor, control: Tensor) -> Tensor:
    following: Tensor = cell(control, mean)
    return following


jacobians = vmap(jacrev(transition))(means, controls)
covariances = jacobians @ covariances @ jacobians.mT + 0.01 * torch.eye(8)
print(f"mean variance after one step: {covariances.diagonal(0, 1, 2).mean():.3f}")

expected = torch.autograd.functional.jacobian(transition, (means[5], controls[5]))[0]
torch.testing.assert_close(jacobians[5], expected)
