"""Differentially private training of an LSTM: clip each sample's gradient, sum, add noise.

Pass --compile to compile the step. For a whole run, with its epsilon, see
pretrained/private_fine_tuning.py.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from torch_batchrules import clipped_grad

MAX_NORM, NOISE, LEARNING_RATE, SAMPLING_RATE = 1.0, 0.5, 0.5, 0.25


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 32), nn.Linear(32, 2)

    def forward(self, sequence: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(sequence)[0].mean(0))
        return logits


torch.manual_seed(0)
model = Classifier()
params: dict[str, Tensor] = dict(model.named_parameters())
optimizer = torch.optim.SGD(params.values(), LEARNING_RATE)
sequences = torch.randn(1024, 20, 4)
labels = (sequences[..., 0].sum(1) > 0).long()


def loss(params: dict[str, Tensor], sequence: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(functional_call(model, params, sequence), label)


def mean_loss() -> float:
    with torch.no_grad():
        return float(torch.vmap(loss, (None, 0, 0))(params, sequences, labels).mean())


clipped_sum = clipped_grad(loss, MAX_NORM)
if "--compile" in sys.argv:
    clipped_sum = torch.compile(clipped_sum, fullgraph=True)

before = mean_loss()
for _ in range(60):
    # Poisson sampling: each sample joins by itself, so the batch may have any size.
    is_chosen = torch.rand(len(labels)) < SAMPLING_RATE
    totals = clipped_sum(params, sequences[is_chosen], labels[is_chosen])
    for name, p in params.items():
        # The true size of the batch is a secret too, so the expected one divides.
        noisy = totals[name] + NOISE * MAX_NORM * torch.randn_like(p)
        p.grad = noisy / (SAMPLING_RATE * len(labels))
    optimizer.step()

after = mean_loss()
print(f"the loss falls from {before:.3f} to {after:.3f}")
assert after < 0.8 * before
