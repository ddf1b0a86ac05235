"""Whole models in JAX, in the form of with_jax.py."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .with_jax import Spellings, Tree, linear


def _perceptron(p: Tree, x: Any, activation: Callable[[Any], Any]) -> Any:
    for i in range(len(p) // 2):
        x = linear(p, f"layer{i}", activation(x) if i else x)
    return x


def _decoder(p: Tree, tokens: Any) -> Any:
    def norm(name: str, x: Any) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}_weight"] + p[f"{name}_bias"]

    x = p["table"][tokens]
    for layer in ("layers.0", "layers.1"):
        projected = linear(p, f"{layer}.self_attn.in_proj", norm(f"{layer}.norm1", x))
        q, k, v = jnp.unstack(projected.reshape(len(x), 3, 4, -1), axis=1)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x = x + linear(p, f"{layer}.self_attn.out_proj", mixed)
        inner = linear(p, f"{layer}.linear1", norm(f"{layer}.norm2", x))
        x = x + linear(p, f"{layer}.linear2", jax.nn.gelu(inner, approximate=False))
    return linear(p, "head", x)


def _convolutional(p: Tree, x: Any) -> Any:
    for i in range(len(p) // 3):
        after, before = p[f"filter{i}"].shape[:2]
        stride = 2 if i and after > before else 1
        y = jax.lax.conv_general_dilated(x, p[f"filter{i}"], (stride, stride), ((1, 1), (1, 1)))
        y = jax.nn.standardize(y.reshape(len(y), 4, -1), epsilon=1e-5).reshape(y.shape)
        y = y * p[f"norm{i}_weight"][:, None, None] + p[f"norm{i}_bias"][:, None, None]
        x = jax.nn.relu(x + y if after == before else y)
    return linear(p, "head", x.mean((2, 3)))


def _cross_entropy(scores: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(scores), labels[..., None], -1).mean()


def _loss_of(model: str, p: Tree, data: Tree) -> Any:
    x = data["x"]
    scores = _decoder(p, x) if model == "decoder" else _perceptron(p, x, jax.nn.relu)
    return _cross_entropy(scores, data["y"])


def _sample_gradients(model: str, p: Tree, batch: Tree) -> Any:
    return jax.vmap(jax.grad(partial(_loss_of, model)), (None, 0))(p, batch)


def _inverse_norms(grads: Tree) -> Any:
    return jax.lax.rsqrt(sum((g.reshape(len(g), -1) ** 2).sum(1) for g in grads.values()))


def _weighted_sum(scales: Any, grads: Tree) -> Tree:
    return {name: jnp.tensordot(scales, g, 1) for name, g in grads.items()}


def clipped_gradients(model: str) -> Spellings:
    def total(p: Tree, batch: Tree) -> Tree:
        grads = _sample_gradients(model, p, batch)
        return _weighted_sum(jnp.minimum(_inverse_norms(grads), 1), grads)

    return [total]


def influence_scores(model: str) -> Spellings:
    def scores(p: Tree, batch: Tree) -> Tree:
        query = jax.grad(partial(_loss_of, model))(p, {k: a[0] for k, a in batch.items()})
        grads = _sample_gradients(model, p, {k: a[1:] for k, a in batch.items()})
        products = sum(g.reshape(len(g), -1) @ query[name].ravel() for name, g in grads.items())
        return {"scores": products * _inverse_norms(grads)}

    return [scores]


def natural_gradient(model: str, damping: float) -> Spellings:
    def step(p: Tree, batch: Tree) -> Tree:
        grads = _sample_gradients(model, p, batch)
        flat = [g.reshape(len(g), -1) for g in grads.values()]
        gram = jnp.stack([g @ g.T for g in flat]).sum(0)
        ones = jnp.ones_like(gram[0])
        scales = jnp.linalg.solve(gram + len(gram) * damping * jnp.diag(ones), ones)
        return _weighted_sum(scales, grads)

    return [step]


def image_gradients() -> Spellings:
    return [jax.grad(lambda p, s: _cross_entropy(_convolutional(p, s["x"]), s["y"]))]


def image_ensemble() -> Spellings:
    return [jax.grad(lambda s, p: jax.nn.logsumexp(_convolutional(p, s["x"]), 1).mean(), 1)]


def physics_informed() -> Spellings:
    def loss(p: Tree, batch: Tree) -> Any:
        hessian = jax.hessian(lambda x: _perceptron(p, x, jnp.tanh).sum())
        return ((jax.vmap(lambda x: hessian(x).trace())(batch["x"]) - 1) ** 2).mean()

    return [jax.grad(loss)]


def tangent_kernel() -> Spellings:
    def kernel(p: Tree, batch: Tree) -> Tree:
        rows = jax.vmap(jax.jacrev(lambda p, x: _perceptron(p, x, jnp.tanh)), (None, 0))
        flat = [j.reshape(len(j) * j.shape[1], -1) for j in rows(p, batch["x"]).values()]
        return {"kernel": sum(j @ j.T for j in flat)}

    return [kernel]


def tiny_jacobians() -> Spellings:
    def step(x: Any, force: Any) -> Any:
        _, speed, angle, spin = x
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (force + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - push * cos) / (2 / 3 - cos**2 / 22)
        return x + 0.02 * jnp.stack([speed, push - turn * cos / 22, spin, turn])

    return [lambda _, s: {"jacobian": jax.jacrev(step)(s["x"], s["u"])}]
