"""Finds the training samples that are mislabelled, and those that explain a prediction.

Both scores come from per-sample gradients. Pass --compile to get them without writing those
gradients out, and to see the log that says so. docs/tutorials/attribution.md explains the script.
"""

import logging
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import torch_batchrules  # noqa: F401

SAMPLES, MISLABELLED = 400, 12
Weights = dict[str, Tensor]

# The two classes are the arms of a spiral. The first few samples get the wrong label.
torch.manual_seed(0)
arms, turns = torch.arange(SAMPLES) % 2, 1 + 4 * torch.rand(SAMPLES)
angles = turns + torch.pi * arms
points = turns[:, None] / 2 * torch.stack([angles.cos(), angles.sin()], 1)
points += 0.12 * torch.randn(SAMPLES, 2)
labels = torch.cat([1 - arms[:MISLABELLED], arms[MISLABELLED:]])

model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    F.cross_entropy(model(points), labels).backward()
    optimizer.step()

weights = {name: p.detach() for name, p in model.named_parameters()}
queries = torch.tensor([[-1.5, 0.2], [0.3, 1.9]])
predictions = model(queries).argmax(1)


def loss(weights: Weights, point: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(functional_call(model, weights, point), label)


def gradient_rows(weights: Weights, points: Tensor, labels: Tensor) -> Tensor:
    """Returns a matrix with a row for each sample, and a column for each number in the weights."""
    gradients = vmap(grad(loss), in_dims=(None, 0, 0))(weights, points, labels)
    return torch.cat([g.flatten(1) for g in gradients.values()], dim=1)


def scores(weights: Weights, queries: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
    train = gradient_rows(weights, points, labels)
    test = gradient_rows(weights, queries, predictions)
    return train.square().sum(1), F.normalize(test) @ F.normalize(train).T


if "--compile" in sys.argv:
    logging.getLogger("torch.func.factors").setLevel(logging.INFO)
    scores = torch.compile(scores, fullgraph=True)

self_influence, similarity = scores(weights, queries, predictions)
suspects = self_influence.topk(MISLABELLED).indices
supporters = similarity.topk(10).indices

found = int((suspects < MISLABELLED).sum())
print(f"{found} of the {MISLABELLED} samples with the most self-influence are mislabelled")
print(f"the first query is best explained by the samples {supporters[0, :3].tolist()}")
assert found >= 0.75 * MISLABELLED


def plain_gradient(point: Tensor, label: Tensor) -> Tensor:
    gradients = torch.autograd.grad(F.cross_entropy(model(point), label), [*model.parameters()])
    return torch.cat([g.flatten() for g in gradients])


# The scores again, by plain autograd on one sample at a time.
train = torch.stack([*map(plain_gradient, points, labels)])
test = torch.stack([*map(plain_gradient, queries, predictions)])
expected = train.square().sum(1), F.cosine_similarity(test[:, None], train, dim=2)
torch.testing.assert_close((self_influence, similarity), expected, rtol=1e-3, atol=1e-3)
