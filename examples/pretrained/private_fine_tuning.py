"""Private fine-tuning of a pretrained transformer, as it is: in training mode, on padded text.

It needs `pip install transformers`, and downloads a model of 90 MB, by Reimers and others under the
Apache licence. The reviews are made up. The noise is too little for a guarantee on so few of them.
"""

import itertools

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torch_batchrules  # noqa: F401

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MAX_NORM, NOISE, BATCH = 1.0, 0.1, 16
Tensors = dict[str, Tensor]

things = ["The film", "Our hotel by the old harbour", "This book", "The soup that they served us"]
verdicts = ["awful", "a waste of time", "dull", "broken", "superb", "a joy", "lovely", "great fun"]
reviews = list(itertools.product(things, verdicts, [".", ", and I have told all of my friends."]))
texts = [f"{thing} was {verdict}{end}" for thing, verdict, end in reviews]
data = dict(AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt"))
data["labels"] = torch.tensor([verdicts.index(verdict) // 4 for _, verdict, _ in reviews])

torch.manual_seed(0)
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
model.base_model.embeddings.requires_grad_(False)
model.base_model.encoder.layer[:4].requires_grad_(False)
params = {name: p for name, p in model.named_parameters() if p.requires_grad}
optimizer = torch.optim.Adam(params.values(), lr=1e-3)


def loss(params: Tensors, review: Tensors) -> Tensor:
    batch_of_one = {name: t[None] for name, t in review.items()}
    value: Tensor = functional_call(model, params, (), batch_of_one).loss
    return value


@torch.no_grad()
def per_sample_gradients(rows: Tensor) -> Tensors:
    batch = {name: t[rows] for name, t in data.items()}
    grads: Tensors = vmap(grad(loss), (None, 0), randomness="different")(params, batch)
    return grads


# Without dropout, so that a loop must give the same. The longest review has no padding.
model.eval()
rows = data["attention_mask"].sum(1).argsort()[[0, 30, -1]]
grads = per_sample_gradients(rows)
for i, row in enumerate(rows):
    one = loss(params, {name: t[row] for name, t in data.items()})
    want = torch.autograd.grad(one, list(params.values()))
    torch.testing.assert_close(tuple(g[i] for g in grads.values()), want, rtol=1e-3, atol=1e-5)

model.train()
for _ in range(32):
    grads = per_sample_gradients(torch.randperm(len(texts))[:BATCH])
    norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)
    scales = (MAX_NORM / norms).clamp(max=1)
    for name, p in params.items():
        noise = NOISE * MAX_NORM * torch.randn_like(p)
        p.grad = (torch.tensordot(scales, grads[name], 1) + noise) / BATCH
    optimizer.step()

accuracy = model.eval()(**data).logits.argmax(1).eq(data["labels"]).float().mean()
print(f"the gradients agree with a loop, and the accuracy reaches {accuracy:.0%}")
assert accuracy > 0.8
