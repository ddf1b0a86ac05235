"""Tracks pendulums with extended Kalman filters, and learns their constants from the readings.

`scan` runs one filter over time, `jacrev` linearises the dynamics at each step, `vmap` runs a
filter for each track, and `grad` differentiates all of that. Pass --compile to run the loops in
C++, on torch 2.13 or later. docs/tutorials/filters.md explains the script.
"""

import sys
from functools import partial

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan
from torch.func import grad_and_value, jacrev, vmap

import torch_batchrules  # noqa: F401

TRACKS, STEPS, TIME_STEP, READING_NOISE = 16, 40, 0.1, 0.2
#: The stiffness and the friction that the simulation uses, and the filter has to learn.
TRUE_CONSTANTS = torch.tensor([4.0, 0.5])
#: The standard deviation of the random change in the angle and in the speed, at each step.
JOLTS = torch.tensor([0.01, 0.1])
#: The mean and the covariance of the state, which is the angle and the speed.
Belief = tuple[Tensor, Tensor]
#: A belief and a surprise, which is the negative log-density of the readings.
Estimate = tuple[Belief, Tensor]


def swing(state: Tensor, constants: Tensor) -> Tensor:
    (angle, speed), (stiffness, friction) = state, constants
    speed = speed - TIME_STEP * (stiffness * angle.sin() + friction * speed)
    return torch.stack([angle + TIME_STEP * speed, speed])


def simulate() -> Tensor:
    """Returns the state of one pendulum at each step, from a random start."""
    states = [torch.randn(2)]
    for _ in range(STEPS):
        states.append(swing(states[-1], TRUE_CONSTANTS) + JOLTS * torch.randn(2))
    return torch.stack(states[1:])


def correct(mean: Tensor, covariance: Tensor, reading: Tensor) -> Estimate:
    """Returns the belief after a reading of the angle, and the surprise at that reading."""
    error, variance = reading - mean[0], covariance[0, 0] + READING_NOISE**2
    gain = covariance[0] / variance
    surprise = (error.square() / variance + (2 * torch.pi * variance).log()) / 2
    return (mean + gain * error, covariance - gain.outer(covariance[0])), surprise


def filter_step(constants: Tensor, belief: Belief, reading: Tensor) -> tuple[Belief, Estimate]:
    mean, covariance = belief
    jacobian = jacrev(swing)(mean, constants)
    covariance = jacobian @ covariance @ jacobian.T + JOLTS.square().diag()
    belief, surprise = correct(swing(mean, constants), covariance, reading)
    return belief, (belief, surprise)


def run_filter(constants: Tensor, readings: Tensor) -> Estimate:
    start = torch.zeros(2), torch.eye(2)
    _, (beliefs, surprises) = scan(partial(filter_step, constants), start, readings)
    return beliefs, surprises.mean()


def mean_surprise(constants: Tensor, readings: Tensor) -> tuple[Tensor, Belief]:
    beliefs, surprises = vmap(run_filter, in_dims=(None, 0))(constants, readings)
    return surprises.mean(), beliefs


evaluate = grad_and_value(mean_surprise, has_aux=True)
if "--compile" in sys.argv:
    evaluate = torch.compile(evaluate, fullgraph=True)

torch.manual_seed(0)
states = torch.stack([simulate() for _ in range(TRACKS)])
readings = states[..., 0] + READING_NOISE * torch.randn(TRACKS, STEPS)

constants = torch.tensor([2.0, 1.0])
first_gradient, (_, first_beliefs) = evaluate(constants, readings)

# The same gradient by plain autograd in Python loops, with a Jacobian that was derived by hand.
guess = constants.clone().requires_grad_()
for track in readings:
    mean, covariance, total = torch.zeros(2), torch.eye(2), torch.zeros(())
    for reading in track:
        of_speed = torch.stack([-TIME_STEP * guess[0] * mean[0].cos(), 1 - TIME_STEP * guess[1]])
        jacobian = torch.stack([torch.eye(2)[0] + TIME_STEP * of_speed, of_speed])
        covariance = jacobian @ covariance @ jacobian.T + JOLTS.square().diag()
        (mean, covariance), surprise = correct(swing(mean, guess), covariance, reading)
        total = total + surprise
    torch.autograd.backward(total / readings.numel())
torch.testing.assert_close(first_gradient, guess.grad, rtol=1e-3, atol=1e-4)


def closure() -> float:
    constants.grad, (loss, _) = evaluate(constants.detach(), readings)
    return float(loss)


torch.optim.LBFGS([constants], max_eval=8, line_search_fn="strong_wolfe").step(closure)

_, (_, beliefs) = evaluate(constants.detach(), readings)
before, after = ((b[0] - states)[..., 1].square().mean().sqrt() for b in (first_beliefs, beliefs))
print(f"learnt stiffness {constants[0]:.2f}, friction {constants[1]:.2f}")
print(f"the root mean square error of the speed falls from {before:.2f} to {after:.2f}")
torch.testing.assert_close(constants, TRUE_CONSTANTS, rtol=0, atol=0.2)
