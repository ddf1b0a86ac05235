"""Fits a curve by natural gradients, which it gets from the neural tangent kernel (NTK).

Pass --compile to take the steps without writing the Jacobian out, and to see the log that says so.
docs/tutorials/attribution.md explains the script.
"""

import logging
import sys

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap

import torch_batchrules  # noqa: F401

SAMPLES, STEPS, DAMPING = 64, 50, 0.1
Weights = dict[str, Tensor]

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
model.double()
inputs = torch.linspace(-3, 3, SAMPLES, dtype=torch.float64)[:, None]
targets = (2 * inputs[:, 0]).sin()


def predict(weights: Weights, x: Tensor) -> Tensor:
    output: Tensor = functional_call(model, weights, x)
    return output.squeeze()


def natural_gradient(weights: Weights) -> tuple[Weights, Tensor]:
    """Returns the damped natural gradient of the squared error, and the mean of that error."""
    jacobians, outputs = vmap(grad_and_value(predict), in_dims=(None, 0))(weights, inputs)
    kernel = sum(j.flatten(1) @ j.flatten(1).T for j in jacobians.values())
    errors = outputs - targets
    shares = torch.linalg.solve(kernel + DAMPING * torch.eye(SAMPLES, dtype=errors.dtype), errors)
    direction = {name: torch.tensordot(shares, j, dims=1) for name, j in jacobians.items()}
    return direction, errors.square().mean()


if "--compile" in sys.argv:
    logging.getLogger("torch.func.factors").setLevel(logging.INFO)
    natural_gradient = torch.compile(natural_gradient, fullgraph=True)

weights, natural_losses = {name: p.detach().clone() for name, p in model.named_parameters()}, []
for _ in range(STEPS):
    direction, loss = natural_gradient(weights)
    weights = {name: weight - 0.5 * direction[name] for name, weight in weights.items()}
    natural_losses.append(float(loss))

# Adam starts from the same weights, which the model still holds.
optimizer, adam_losses = torch.optim.Adam(model.parameters(), lr=0.02), []
for _ in range(STEPS):
    optimizer.zero_grad()
    loss = (model(inputs)[:, 0] - targets).square().mean()
    torch.autograd.backward(loss)
    optimizer.step()
    adam_losses.append(loss.item())

print(f"mean squared error: {natural_losses[-1]:.1e} natural, {adam_losses[-1]:.1e} with Adam")
assert natural_losses[-1] < 1e-3

# A direction d must solve (JᵀJ + λI) d = Jᵀe among the weights. Here plain autograd gives J.
outputs = model(inputs)[:, 0]
rows = [torch.autograd.grad(y, [*model.parameters()], retain_graph=True) for y in outputs]
jacobian = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
direction = natural_gradient({name: p.detach() for name, p in model.named_parameters()})[0]
d = torch.cat([part.flatten() for part in direction.values()])
torch.testing.assert_close(jacobian @ d @ jacobian + DAMPING * d, (outputs - targets) @ jacobian)
