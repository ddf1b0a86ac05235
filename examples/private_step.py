"""Differentially private training of an LSTM: clip each sample's gradient, sum, add noise.

The script trains one model twice, ordinarily and privately. Pass --compile to compile the private
step. docs/tutorials/private-training.md explains the script, and computes its epsilon.
"""

import copy
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from torch_batchrules import clipped_grad

SAMPLES, BATCH, STEPS, NOISE, LEARNING_RATE = 8192, 256, 100, 1.0, 0.01


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 32, batch_first=True), nn.Linear(32, 2)

    def forward(self, sequences: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(sequences)[0].mean(1))
        return logits


def made_up_data(size: int) -> tuple[Tensor, Tensor]:
    """Returns sequences, and labels that say whether the first channel has a positive sum."""
    sequences = torch.randn(size, 20, 4)
    return sequences, (sequences[..., 0].sum(1) > 0).long()


torch.manual_seed(0)
sequences, labels = made_up_data(SAMPLES)
# These samples stand for data that is no secret, and so may guide the choice of the bound.
public_sequences, public_labels = made_up_data(512)
model = Classifier()
untrained = copy.deepcopy(model.state_dict())
optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
params: dict[str, Tensor] = dict(model.named_parameters())


def ordinary_step() -> None:
    chosen = torch.randint(SAMPLES, (BATCH,))
    optimizer.zero_grad()
    F.cross_entropy(model(sequences[chosen]), labels[chosen]).backward()
    optimizer.step()


def loss(params: dict[str, Tensor], sequence: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(functional_call(model, params, sequence[None]), label[None])


def public_norms() -> Tensor:
    """Returns the norm of each public sample's gradient, before any clipping."""
    measure = clipped_grad(loss, max_norm=1.0, return_details=True)
    norms: Tensor = measure(params, public_sequences, public_labels)[1].norms
    return norms


first_norms = public_norms()
max_norm = float(first_norms.median())
clipped_sum = clipped_grad(loss, max_norm)
if "--compile" in sys.argv:
    clipped_sum = torch.compile(clipped_sum, fullgraph=True)


def private_step() -> None:
    chosen = torch.rand(SAMPLES) < BATCH / SAMPLES
    totals = clipped_sum(params, sequences[chosen], labels[chosen])
    for name, p in params.items():
        p.grad = (totals[name] + NOISE * max_norm * torch.randn_like(p)) / BATCH
    optimizer.step()


@torch.no_grad()
def public_accuracy() -> float:
    return float(model(public_sequences).argmax(1).eq(public_labels).float().mean())


def train(step: Callable[[], None]) -> dict[int, float]:
    """Trains from the first weights, and returns the accuracy after every fifth step."""
    model.load_state_dict(untrained)
    optimizer.state.clear()
    accuracies = {0: public_accuracy()}
    for number in range(1, STEPS + 1):
        step()
        if number % 5 == 0:
            accuracies[number] = public_accuracy()
    return accuracies


ordinary, private = train(ordinary_step), train(private_step)
last_norms = public_norms()
print(f"the bound is {max_norm:.2f}")
print(f"it clips {(last_norms > max_norm).float().mean():.0%} of the public samples after training")
print(f"accuracy: {ordinary[STEPS]:.0%} ordinary, {private[STEPS]:.0%} private")
assert private[STEPS] > 0.75

# The clipped sum again, by plain autograd on one sample at a time.
expected = {name: torch.zeros_like(p) for name, p in params.items()}
for sequence, label in zip(sequences[:32], labels[:32], strict=True):
    gradients = torch.autograd.grad(loss(params, sequence, label), [*params.values()])
    norm = torch.cat([g.flatten() for g in gradients]).norm()
    for name, g in zip(params, gradients, strict=True):
        expected[name] += g * (max_norm / norm).clamp(max=1)
totals = clipped_sum(params, sequences[:32], labels[:32])
torch.testing.assert_close(totals, expected, rtol=1e-3, atol=1e-4)
