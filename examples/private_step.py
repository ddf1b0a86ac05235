"""Differentially private training of an LSTM: clip each sample's gradient, sum, add noise.

With --compile, the gradients are clipped and summed without being written out.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap

import torch_batchrules  # noqa: F401

MAX_NORM, NOISE, LEARNING_RATE = 1.0, 0.5, 0.5


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 32), nn.Linear(32, 2)

    def forward(self, sequence: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(sequence)[0].mean(0))
        return logits


torch.manual_seed(0)
model = Classifier()
params = {name: p.detach() for name, p in model.named_parameters()}
sequences = torch.randn(256, 20, 4)
labels = (sequences[..., 0].sum(1) > 0).long()


def loss(params: dict[str, Tensor], sequence: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(functional_call(model, params, sequence), label)


def clipped_sum(params: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
    grads, losses = vmap(grad_and_value(loss), in_dims=(None, 0, 0))(params, sequences, labels)
    norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
    scales = (MAX_NORM / norms).clamp(max=1)
    return {name: torch.tensordot(scales, g, 1) for name, g in grads.items()}, losses.mean()


summed = torch.compile(clipped_sum, fullgraph=True) if "--compile" in sys.argv else clipped_sum


def private_step() -> float:
    totals, mean_loss = summed(params)
    for name, p in params.items():
        p -= LEARNING_RATE * (totals[name] + NOISE * MAX_NORM * torch.randn_like(p)) / len(labels)
    return float(mean_loss)


history = [private_step() for _ in range(60)]
print(f"the loss falls from {history[0]:.3f} to {history[-1]:.3f}")
assert history[-1] < 0.8 * history[0]
