"""Private training: the sum of clipped gradients, beside an ordinary backward pass and Opacus.

All weights train, and the text is padded.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ..contestants import Contestant, Entry
from .job import Job, scaled

TEXTS, TOKENS, WORDS, IMAGES, MAX_NORM = 16, 32, 20_000, 64, 1.0
#: At this rate dropout does all of its work and drops nothing, so the timed call can be checked.
DROPOUT = 1e-10
Weights = dict[str, Tensor]
#: The model's inputs, and last the labels.
Batch = tuple[Tensor, ...]


class Transformer(nn.Module):
    """Gives a model of Hugging Face a row of positions for each sample, which Opacus needs."""

    def __init__(self, model: nn.Module, has_token_types: bool) -> None:
        super().__init__()
        self.model, self.has_token_types = model, has_token_types

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        inputs = {"position_ids": torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)}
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


def padded_text(scale: float, predicts_tokens: bool = False) -> Batch:
    """Returns the ids, their mask, and the labels: each next token, or one of two classes."""
    samples = scaled(TEXTS, scale)
    lengths = torch.randint(TOKENS // 4, TOKENS + 1, (samples, 1))
    # A batch is padded to its longest text. transformers takes another branch for that one.
    lengths[0] = TOKENS
    is_token = torch.arange(TOKENS) < lengths
    ids = torch.randint(1, WORDS, is_token.shape) * is_token
    next_tokens = torch.where(is_token, ids.roll(-1, 1), -100)
    return ids, is_token.long(), next_tokens if predicts_tokens else torch.randint(2, (samples,))


def bert(scale: float) -> tuple[nn.Module, Batch]:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        num_hidden_layers=2, hidden_dropout_prob=DROPOUT, attention_probs_dropout_prob=DROPOUT
    )
    return Transformer(BertForSequenceClassification(config), True), padded_text(scale)


def gpt2(scale: float) -> tuple[nn.Module, Batch]:
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), DROPOUT)
    config = GPT2Config(n_layer=2, n_embd=384, n_head=6, use_cache=False, **rates)
    return Transformer(GPT2LMHeadModel(config), False), padded_text(scale, predicts_tokens=True)


def lstm(scale: float) -> tuple[nn.Module, Batch]:
    return TextLSTM(), padded_text(scale)


def cnn(scale: float) -> tuple[nn.Module, Batch]:
    model = nn.Sequential()
    for before, after in (3, 32), (32, 64), (64, 128):
        convolution = nn.Conv2d(before, after, 3, padding=1)
        model += nn.Sequential(convolution, nn.GroupNorm(8, after), nn.Tanh(), nn.AvgPool2d(2))
    model += nn.Sequential(nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    samples = scaled(IMAGES, scale)
    return model, (torch.randn(samples, 3, 32, 32), torch.randint(10, (samples,)))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def ordinary_backward(model: nn.Module, *batch: Tensor) -> Weights:
    parameters = dict(model.named_parameters())
    loss = cross_entropy(model(*batch[:-1]), batch[-1])
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


def clipping_in_a_loop(model: nn.Module, *batch: Tensor) -> Weights:
    total = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    for sample in zip(*(t.split(1) for t in batch), strict=True):
        gradient = ordinary_backward(model, *sample)
        norm = torch.stack([g.square().sum() for g in gradient.values()]).sum().sqrt()
        for name, g in gradient.items():
            total[name].add_(g, alpha=min(1, MAX_NORM / float(norm)))
    return total


def ghost_clipping(model: nn.Module, *batch: Tensor) -> Callable[..., Weights]:
    """Returns the backward pass of Opacus's fastest mode, with its own layer for nn.LSTM."""
    from opacus import PrivacyEngine
    from opacus.validators import ModuleValidator

    model = ModuleValidator.fix(model).to(batch[0].device)
    parameters = dict(model.named_parameters())
    samples = torch.utils.data.TensorDataset(*batch)
    model, optimizer, criterion, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        criterion=nn.CrossEntropyLoss(),
        data_loader=torch.utils.data.DataLoader(samples, len(samples)),
        noise_multiplier=1,
        max_grad_norm=MAX_NORM,
        grad_sample_mode="ghost",
        poisson_sampling=False,
    )

    def step(*batch: Tensor) -> Weights:
        logits = model(*batch[:-1])
        # From the shape, Opacus learns which tokens belong to one sample.
        options = {"shape": logits.shape} if logits.dim() == 3 else {}
        criterion(logits.flatten(0, -2), batch[-1].flatten(), **options).backward()
        total = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        optimizer.zero_grad(set_to_none=True)
        return total

    return step


def enter(
    make: Callable[[float], tuple[nn.Module, Batch]], contestant: Contestant, scale: float
) -> Entry:
    model, batch = contestant.place(make(scale))
    if contestant.name == "opacus":
        return Entry(contestant.ready(ghost_clipping(model, *batch), *batch))
    if contestant.name == "batched":
        return Entry(contestant.ready(ordinary_backward, model, *batch), lambda _: {})
    if contestant.name == "loop":
        return Entry(contestant.ready(clipping_in_a_loop, model, *batch))
    from torch_batchrules import clipped_grad

    def sample_loss(weights: Weights, *sample: Tensor) -> Tensor:
        *inputs, labels = (t[None] for t in sample)
        return cross_entropy(functional_call(model, weights, tuple(inputs)), labels)

    step = clipped_grad(sample_loss, MAX_NORM, randomness="different")
    weights = {name: p.detach() for name, p in model.named_parameters()}
    return Entry(contestant.ready(step, weights, *batch))


JOBS = {
    "P1": Job("Two layers of BERT, 16 texts", functools.partial(enter, bert)),
    "P2": Job("Two layers of GPT-2, tied weights, 16 texts", functools.partial(enter, gpt2)),
    "P3": Job("LSTM with an embedding, 16 texts", functools.partial(enter, lstm)),
    "P4": Job("CNN with GroupNorm, 64 images", functools.partial(enter, cnn)),
}
