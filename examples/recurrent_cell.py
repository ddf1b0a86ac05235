"""Per-sample gradients of a recurrent cell that torch.nn lacks: one gate, and a layer norm.

Pass --compile to run the loop in C++, on torch 2.13 or later. docs/tutorials/filters.md explains
the script.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.scan import scan
from torch.func import grad, vmap

import torch_batchrules  # noqa: F401

SAMPLES, STEPS, INPUTS, UNITS = 8, 50, 4, 32
Weights = dict[str, Tensor]

torch.manual_seed(0)
sizes = {"input": INPUTS, "state": UNITS}
weights = {name: torch.randn(size, 2 * UNITS) / size**0.5 for name, size in sizes.items()}
sequences, targets = torch.randn(SAMPLES, STEPS, INPUTS), torch.randn(SAMPLES, STEPS)


def cell(weights: Weights, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    mixed = F.layer_norm(x @ weights["input"] + state @ weights["state"], [2 * UNITS])
    gate, candidate = mixed.chunk(2)
    state = state.lerp(candidate.tanh(), gate.sigmoid())
    return state, state.mean()


def loss(weights: Weights, sequence: Tensor, target: Tensor) -> Tensor:
    _, outputs = scan(partial(cell, weights), torch.zeros(UNITS), sequence)
    return F.mse_loss(outputs, target)


per_sample = vmap(grad(loss), in_dims=(None, 0, 0))
if "--compile" in sys.argv:
    per_sample = torch.compile(per_sample, fullgraph=True)

gradients = per_sample(weights, sequences, targets)
print(f"the gradients of the recurrent weight have the shape {[*gradients['state'].shape]}")

# The gradients again, by plain autograd in Python loops.
for number, (sequence, target) in enumerate(zip(sequences, targets, strict=True)):
    leaves = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
    state, outputs = torch.zeros(UNITS), []
    for x in sequence:
        state, output = cell(leaves, state, x)
        outputs.append(output)
    torch.autograd.backward(F.mse_loss(torch.stack(outputs), target))
    for name, leaf in leaves.items():
        torch.testing.assert_close(gradients[name][number], leaf.grad)
