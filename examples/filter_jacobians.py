"""Extended Kalman filters whose dynamics are a GRU cell, and the gradient of their likelihood.

`scan` runs one filter over time, `jacrev` linearises the cell at each step, `vmap` runs a filter
for each track, and `grad` differentiates all of that. Pass --compile to run the loops in C++.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan
from torch.func import functional_call, grad_and_value, jacrev, vmap

import torch_batchrules  # noqa: F401

TRACKS, STEPS, UNITS, CONTROLS, OBSERVED = 4, 20, 6, 3, 2
Weights = dict[str, Tensor]
#: The mean and the covariance of the hidden state.
Belief = tuple[Tensor, Tensor]

torch.manual_seed(0)
cell = nn.GRUCell(CONTROLS, UNITS)
weights = {name: weight.detach() for name, weight in cell.named_parameters()}
controls, readings = torch.randn(TRACKS, STEPS, CONTROLS), torch.randn(TRACKS, STEPS, OBSERVED)


def filter_step(
    weights: Weights, belief: Belief, row: tuple[Tensor, Tensor], jacobian_of: Any = jacrev
) -> tuple[Belief, Tensor]:
    """Predicts the next state, and corrects it by a noisy reading of its first units."""
    (mean, covariance), (control, reading) = belief, row

    def transition(state: Tensor) -> Tensor:
        following: Tensor = functional_call(cell, weights, (control, state))
        return following

    jacobian, mean = jacobian_of(transition)(mean), transition(mean)
    covariance = jacobian @ covariance @ jacobian.T + 0.01 * torch.eye(UNITS)

    innovation = reading - mean[:OBSERVED]
    spread = covariance[:OBSERVED, :OBSERVED] + torch.eye(OBSERVED)
    gain = torch.linalg.solve(spread, covariance[:OBSERVED]).T
    surprise = (innovation @ torch.linalg.solve(spread, innovation) + spread.logdet()) / 2
    return (mean + gain @ innovation, covariance - gain @ covariance[:OBSERVED]), surprise


def negative_log_likelihood(weights: Weights, controls: Tensor, readings: Tensor) -> Tensor:
    def step(belief: Belief, row: tuple[Tensor, Tensor]) -> tuple[Belief, Tensor]:
        return filter_step(weights, belief, row)

    _, surprises = scan(step, (torch.zeros(UNITS), torch.eye(UNITS)), (controls, readings))
    return torch.sum(surprises)


def mean_over_tracks(weights: Weights) -> Tensor:
    losses: Tensor = vmap(negative_log_likelihood, (None, 0, 0))(weights, controls, readings)
    return losses.mean()


fit = grad_and_value(mean_over_tracks)
gradients, loss = (torch.compile(fit, fullgraph=True) if "--compile" in sys.argv else fit)(weights)
print(f"negative log-likelihood of a track: {loss:.3f}")


def plain_jacobian_of(f: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Any]:
    return lambda x: torch.autograd.functional.jacobian(f, x, create_graph=True)


# The same, by plain autograd in Python loops.
parameters = dict(cell.named_parameters())
for track in zip(controls, readings, strict=True):
    belief, total = (torch.zeros(UNITS), torch.eye(UNITS)), torch.zeros(())
    for row in zip(*track, strict=True):
        belief, surprise = filter_step(dict(parameters), belief, row, plain_jacobian_of)
        total = total + surprise
    torch.autograd.backward(total / TRACKS)
expected = {name: weight.grad for name, weight in parameters.items()}
torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-4)
