"""Private training: the sum of clipped gradients, beside an ordinary backward pass and Opacus.

All weights train, the text is padded, and dropout is on except in the check.
"""

import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import torch_batchrules

from ..worker import Run
from .timing import OURS, Case, Job, Options

SAMPLES, TOKENS, WORDS, MAX_NORM = 16, 32, 20_000, 1.0
Weights = dict[str, Tensor]


class Transformer(nn.Module):
    """Gives a model of Hugging Face a row of positions for each sample, which Opacus needs."""

    def __init__(self, model: nn.Module, has_token_types: bool) -> None:
        super().__init__()
        self.model, self.has_token_types = model, has_token_types

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        inputs = {"position_ids": torch.arange(ids.shape[1]).repeat(len(ids), 1)}
        if self.has_token_types:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        logits: Tensor = self.model(ids, attention_mask=mask, **inputs).logits
        return logits


class TextLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 256)
        self.lstm = nn.LSTM(256, 512, batch_first=True)
        self.classifier = nn.Linear(512, 2)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(ids))
        logits: Tensor = self.classifier((states * mask.unsqueeze(-1)).mean(1))
        return logits


def bert() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    return Transformer(BertForSequenceClassification(BertConfig(num_hidden_layers=2)), True)


def gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=384, n_head=6, use_cache=False)
    return Transformer(GPT2LMHeadModel(config), False)


def padded_text(samples: int, predicts_tokens: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the ids, their mask, and the labels: each next token, or one of two classes."""
    lengths = torch.randint(TOKENS // 4, TOKENS + 1, (samples, 1))
    is_token = torch.arange(TOKENS) < lengths
    ids = torch.randint(1, WORDS, is_token.shape) * is_token
    next_tokens = torch.where(is_token, ids.roll(-1, 1), -100)
    return ids, is_token.long(), next_tokens if predicts_tokens else torch.randint(2, (samples,))


def ghost_clipping(model: nn.Module, ids: Tensor, mask: Tensor, labels: Tensor) -> Run:
    """Returns the backward pass of Opacus's fastest mode, which leaves the clipped sum in .grad."""
    from opacus import PrivacyEngine

    model = copy.deepcopy(model)
    model, optimizer, criterion, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        criterion=nn.CrossEntropyLoss(),
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids), len(ids)),
        noise_multiplier=1,
        max_grad_norm=MAX_NORM,
        grad_sample_mode="ghost",
        poisson_sampling=False,
    )

    def run() -> None:
        optimizer.zero_grad(set_to_none=True)
        criterion(model(ids, mask), labels).backward()

    return run


def prepare(
    make_model: Callable[[], nn.Module],
    options: Options,
    predicts_tokens: bool = False,
    with_opacus: bool = False,
) -> Job:
    model, batch = make_model(), padded_text(SAMPLES * options.scale, predicts_tokens)
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def batch_loss(weights: Weights, ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        logits = functional_call(model, weights, (ids, mask))
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())

    def sample_loss(weights: Weights, ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        return batch_loss(weights, ids[None], mask[None], labels[None])

    def backward(*batch: Tensor) -> tuple[Tensor, ...]:
        parameters: Weights = dict(model.named_parameters())
        return torch.autograd.grad(batch_loss(parameters, *batch), list(parameters.values()))

    clipped = torch_batchrules.clipped_grad(sample_loss, MAX_NORM, randomness="different")
    step = options.compiled(clipped)

    def without_dropout() -> object:
        model.eval()
        total = step(weights, *batch)
        model.train()
        return total

    model.eval()
    want = torch.zeros(sum(w.numel() for w in weights.values()))
    for sample in zip(*(t.split(1) for t in batch), strict=True):
        gradient = nn.utils.parameters_to_vector(backward(*sample))
        want += gradient * min(1, MAX_NORM / float(gradient.double().norm()))
    model.train()
    runs: dict[str, Run] = {
        OURS: lambda: step(weights, *batch),
        "ordinary backward": lambda: backward(*batch),
    }
    if with_opacus:
        runs["Opacus, ghost"] = ghost_clipping(model, *batch)
    return Job(runs, want, checked={OURS: without_dropout})


# Opacus's ghost mode refuses tied weights and nn.LSTM.
CASES = {
    "P1": Case("clipping, BERT", functools.partial(prepare, bert, with_opacus=True)),
    "P2": Case("clipping, GPT-2, tied", functools.partial(prepare, gpt2, predicts_tokens=True)),
    "P3": Case("clipping, LSTM with an embedding", functools.partial(prepare, TextLSTM)),
}
