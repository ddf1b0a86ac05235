"""Whole models in ordinary PyTorch, in the form of with_torch.py."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from .with_torch import Derivatives, Sample, Tensors, linear


def _perceptron(p: Tensors, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    for i in range(len(p) // 2):
        x = linear(p, f"layer{i}", activation(x) if i else x)
    return x


def _decoder(p: Tensors, tokens: Tensor) -> Tensor:
    def norm(name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], p[f"{name}_weight"], p[f"{name}_bias"])

    x = F.embedding(tokens, p["table"]).view(-1, tokens.shape[-1], p["table"].shape[1])
    for layer in ("layers.0", "layers.1"):
        projected = linear(p, f"{layer}.self_attn.in_proj", norm(f"{layer}.norm1", x))
        q, k, v = projected.unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + linear(p, f"{layer}.self_attn.out_proj", mixed)
        inner = F.gelu(linear(p, f"{layer}.linear1", norm(f"{layer}.norm2", x)))
        x = x + linear(p, f"{layer}.linear2", inner)
    return linear(p, "head", x)


def _convolutional(p: Tensors, x: Tensor) -> Tensor:
    for i in range(len(p) // 3):
        after, before = p[f"filter{i}"].shape[:2]
        y = F.conv2d(x, p[f"filter{i}"], stride=2 if i and after > before else 1, padding=1)
        y = F.group_norm(y, 4, p[f"norm{i}_weight"], p[f"norm{i}_bias"])
        x = (x + y if after == before else y).relu()
    return linear(p, "head", x.mean((2, 3)))


def loss_of(model: str, p: Tensors, data: Tensors) -> Tensor:
    """Of one sample, or the mean of a batch."""
    scores = _decoder(p, data["x"]) if model == "decoder" else _perceptron(p, data["x"], F.relu)
    return F.cross_entropy(scores.reshape(-1, scores.shape[-1]), data["y"].reshape(-1))


def _sample_gradients(d: Derivatives, model: str, params: Tensors, batch: Tensors) -> Any:
    return d.vmap(lambda data: d.grad(lambda p: loss_of(model, p, data))(params))(batch)


def _norms(grads: Tensors) -> Any:
    return torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)


def _weighted_sum(scales: Tensor, grads: Tensors) -> Tensors:
    return {name: torch.einsum("s,s...->...", scales, g) for name, g in grads.items()}


def clipped_gradients(d: Derivatives, shared: Tensors, model: str) -> Sample:
    def total(params: Tensors, batch: Tensors) -> Tensors:
        grads = _sample_gradients(d, model, params, batch)
        return _weighted_sum(_norms(grads).reciprocal().clamp(max=1), grads)

    return total


def influence_scores(d: Derivatives, shared: Tensors, model: str) -> Sample:
    """Projects the first sample's gradient, the query's, on that of each other sample."""

    def scores(params: Tensors, batch: Tensors) -> Tensors:
        query = d.grad(lambda p: loss_of(model, p, {k: t[0] for k, t in batch.items()}))(params)
        grads = _sample_gradients(d, model, params, {k: t[1:] for k, t in batch.items()})
        products = [g.flatten(1) @ query[name].flatten() for name, g in grads.items()]
        return {"scores": torch.stack(products).sum(0) / _norms(grads)}

    return scores


def natural_gradient(d: Derivatives, shared: Tensors, model: str, damping: float) -> Sample:
    """Solves with the damped empirical Fisher matrix, through the gradients' Gram matrix."""

    def step(params: Tensors, batch: Tensors) -> Tensors:
        grads = _sample_gradients(d, model, params, batch)
        gram = torch.stack([g.flatten(1) @ g.flatten(1).T for g in grads.values()]).sum(0)
        ones = torch.ones_like(gram[0])
        scales = torch.linalg.solve(gram + len(gram) * damping * ones.diag(), ones)
        return _weighted_sum(scales, grads)

    return step


def image_gradients(d: Derivatives, shared: Tensors) -> Sample:
    return lambda params, s: d.grad(lambda p: F.cross_entropy(_convolutional(p, s["x"]), s["y"]))(
        params
    )


def image_ensemble(d: Derivatives, shared: Tensors) -> Sample:
    return lambda s, params: d.grad(lambda p: _convolutional(p, s["x"]).logsumexp(1).mean())(params)


def physics_informed(d: Derivatives, shared: Tensors) -> Sample:
    def loss(p: Tensors, points: Tensor) -> Any:
        hessian = d.hessian(lambda x: _perceptron(p, x, torch.tanh).sum())
        return (d.vmap(lambda x: hessian(x).trace())(points) - 1).square().mean()

    return lambda params, batch: d.grad(lambda p: loss(p, batch["x"]))(params)


def tangent_kernel(d: Derivatives, shared: Tensors) -> Sample:
    def kernel(params: Tensors, batch: Tensors) -> Tensors:
        rows = d.vmap(lambda x: d.jacobian(lambda p: _perceptron(p, x, torch.tanh))(params))
        flat = [j.flatten(2).flatten(0, 1) for j in rows(batch["x"]).values()]
        return {"kernel": torch.stack([j @ j.T for j in flat]).sum(0)}

    return kernel


def tiny_jacobians(d: Derivatives, shared: Tensors) -> Sample:
    def step(x: Tensor, force: Tensor) -> Tensor:
        _, speed, angle, spin = x.unbind()
        push = (force + 0.05 * spin.square() * angle.sin()) / 1.1
        turn = (9.8 * angle.sin() - push * angle.cos()) / (2 / 3 - angle.cos().square() / 22)
        return x + 0.02 * torch.stack([speed, push - turn * angle.cos() / 22, spin, turn])

    return lambda _, s: {"jacobian": d.jacobian(lambda x: step(x, s["u"]))(s["x"])}


def tiny_bert() -> Any:
    """In training mode, but with no dropout, so that the contestants must agree."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**sizes, **counts, **dropout)
    return transformers.BertForSequenceClassification(config)


def text_inputs(batch: Tensors, masked: bool) -> Tensors:
    inputs = {"input_ids": batch["tokens"], "labels": batch["label"]}
    places = torch.arange(batch["tokens"].shape[1], device=batch["tokens"].device)
    return inputs | (
        {"attention_mask": (places < batch["length"][:, None]).long()} if masked else {}
    )


def text_gradients(d: Derivatives, shared: Tensors, masked: bool) -> Sample:
    model = tiny_bert()
    params = {name: p.detach() for name, p in model.named_parameters()}

    def gradients(_: Tensors, sample: Tensors) -> Any:
        inputs = text_inputs({name: t[None] for name, t in sample.items()}, masked)
        return d.grad(lambda p: functional_call(model, p, (), inputs).loss)(params)

    return gradients
