"""The workloads in ordinary PyTorch.

Each returns what one sample computes, as a function of the shared and the mapped tensors. It
differentiates with the operations that it is given: torch.func's, or plain autograd's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, linalg, nn
from torch.autograd import functional
from torch.func import functional_call
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

Tensors = dict[str, Tensor]
Sample = Callable[[Tensors, Tensors], Tensors]


class Derivatives(NamedTuple):
    grad: Callable[..., Any]
    jacobian: Callable[..., Any]
    forward_jacobian: Callable[..., Any]
    hvp: Callable[..., Any]
    hessian: Callable[..., Any]
    vmap: Callable[..., Any]


def _plain_grad(f: Callable[[Tensors], Tensor]) -> Callable[[Tensors], Tensors]:
    def run(inputs: Tensors) -> Tensors:
        inputs = {name: t.detach().requires_grad_() for name, t in inputs.items()}
        grads = torch.autograd.grad(f(inputs), list(inputs.values()), materialize_grads=True)
        return dict(zip(inputs, grads, strict=True))

    return run


def _plain_forward_jacobian(f: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.stack([functional.jvp(f, x, e)[1] for e in torch.eye(len(x)).to(x)], -1)


def _plain_hvp(f: Callable[[Tensors], Tensor], at: Tensors, direction: Tensors) -> Tensors:
    def of_values(*values: Tensor) -> Tensor:
        return f(dict(zip(at, values, strict=True)))

    products = functional.vhp(of_values, tuple(at.values()), tuple(direction.values()))[1]
    return dict(zip(at, products, strict=True))


def _plain_jacobian(f: Callable[[Any], Tensor]) -> Callable[[Any], Any]:
    def run(x: Any) -> Any:
        leaves, spec = tree_flatten(x)
        found = functional.jacobian(lambda *t: f(tree_unflatten(t, spec)), (*leaves,), True)
        return tree_unflatten(found, spec)

    return run


def _loop(f: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def run(batch: Any) -> Any:
        leaves, spec = tree_flatten(batch)
        rows = [f(tree_unflatten(row, spec)) for row in zip(*leaves, strict=True)]
        return tree_map(lambda *results: torch.stack(results), *rows)

    return run


TRANSFORMS = Derivatives(
    torch.func.grad,
    torch.func.jacrev,
    torch.func.jacfwd,
    lambda f, at, direction: torch.func.jvp(torch.func.grad(f), (at,), (direction,))[1],
    torch.func.hessian,
    torch.func.vmap,
)
PLAIN = Derivatives(
    _plain_grad,
    _plain_jacobian,
    _plain_forward_jacobian,
    _plain_hvp,
    lambda f: _plain_jacobian(_plain_jacobian(f)),
    _loop,
)


def linear(p: Tensors, name: str, x: Tensor) -> Tensor:
    return F.linear(x, p[f"{name}_weight"], p[f"{name}_bias"])


def _call(module: nn.Module, p: Tensors, *args: Tensor) -> Any:
    return functional_call(module, {name: p[name] for name, _ in module.named_parameters()}, args)


def recurrent_layer(p: Tensors, batch_first: bool = False) -> nn.RNNBase:
    (rows, features), width = p["weight_ih_l0"].shape, p["weight_hh_l0"].shape[1]
    if rows == 3 * width:
        return nn.GRU(features, width, batch_first=batch_first)
    projection = width if "weight_hr_l0" in p else 0
    return nn.LSTM(features, rows // 4, proj_size=projection, batch_first=batch_first)


def regressor(shared: Tensors) -> Callable[[Tensors, Tensor], Tensor]:
    """Takes one sequence, or a batch of them."""
    layer = recurrent_layer(shared, batch_first=True)
    return lambda p, x: linear(p, "head", _call(layer, p, x)[0].relu())


def per_sample_gradients(d: Derivatives, shared: Tensors) -> Sample:
    model = regressor(shared)
    return lambda params, s: d.grad(lambda p: F.mse_loss(model(p, s["x"]), s["y"]))(params)


def hessian_vector_product(d: Derivatives, shared: Tensors) -> Sample:
    model = regressor(shared)
    names = [name for name in shared if f"direction_{name}" in shared]
    return lambda given, s: d.hvp(
        lambda p: F.mse_loss(model(p, s["x"]), s["y"]),
        {name: given[name] for name in names},
        {name: given[f"direction_{name}"] for name in names},
    )


def sensitivities(d: Derivatives, shared: Tensors) -> Sample:
    model = regressor(shared)

    def jacobian(p: Tensors, s: Tensors) -> Tensors:
        def predictions(gains: Tensor) -> Tensor:
            return model(p, s["x"] * gains.repeat(s["x"].shape[-1] // len(gains)))

        return {"jacobian": d.forward_jacobian(predictions)(p["gains"])}

    return jacobian


def transformer(d: Derivatives, shared: Tensors, heads: int) -> Sample:
    inner, width = shared["layers.0.linear1_weight"].shape
    layer = nn.TransformerEncoderLayer(width, heads, inner, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, sum("linear1_weight" in name for name in shared))
    keys = {
        name: name.replace(".weight", "_weight").replace(".bias", "_bias")
        for name, _ in encoder.named_parameters()
    }

    def loss(p: Tensors, data: Tensors) -> Tensor:
        weights = {name: p[key] for name, key in keys.items()}
        return F.mse_loss(functional_call(encoder, weights, data["x"]), data["y"])

    return lambda params, data: d.grad(lambda p: loss(p, data))(params)


def cell_jacobians(d: Derivatives, shared: Tensors) -> Sample:
    cell = nn.GRUCell(shared["weight_ih"].shape[1], shared["weight_hh"].shape[1])

    def step(p: Tensors, mean: Tensor, h: Tensor) -> Tensor:
        return mean + linear(p, "out", linear(p, "mid", _call(cell, p, mean, h)).relu())

    return lambda p, s: {"jacobian": d.jacobian(lambda mean: step(p, mean, s["h"]))(s["mean"])}


def laplacian(d: Derivatives, shared: Tensors) -> Sample:
    def kinetic(p: Tensors, x: Tensor) -> Tensor:
        def log_psi(x: Tensor) -> Any:
            features = torch.stack([x, x.mean().expand_as(x)], -1)
            return linalg.slogdet(linear(p, "mix", linear(p, "embed", features).tanh()))[1]

        first = d.jacobian(log_psi)
        energy: Tensor = -0.5 * (d.jacobian(first)(x).diagonal() + first(x).square()).sum()
        return energy

    return lambda params, data: d.grad(lambda p: kinetic(p, data["x"]))(params)


def block_diag(d: Derivatives, shared: Tensors, gradient: bool) -> Sample:
    def matrix(blocks: Tensors) -> Tensor:
        result: Tensor = torch.block_diag(*blocks.values())
        return result

    if gradient:
        return lambda _, blocks: d.grad(lambda b: matrix(b).square().sum())(blocks)
    return lambda _, blocks: {"matrix": matrix(blocks)}


def ensemble(d: Derivatives, shared: Tensors) -> Sample:
    layer = nn.LSTM(shared["x"].shape[-1], shared["y"].shape[-1])

    def loss(p: Tensors, data: Tensors) -> Tensor:
        return F.mse_loss(_call(layer, p, data["x"])[0], data["y"])

    return lambda data, params: d.grad(lambda p: loss(p, data))(params)


def small_matrices(d: Derivatives, shared: Tensors, operator: str) -> Sample:
    operators: dict[str, Sample] = {
        "solve": lambda _, s: {"x": linalg.solve(s["A"], s["b"])},
        "slogdet": lambda _, s: {"x": linalg.slogdet(s["A"])[1]},
        "gradslogdet": lambda _, s: d.grad(lambda t: linalg.slogdet(t["A"])[1])({"A": s["A"]}),
    }
    return operators[operator]


def eager_backward(d: Derivatives, shared: Tensors, operator: str) -> Sample:
    operators: dict[str, Callable[[Tensors], Tensor]] = {
        "det": lambda s: linalg.det(s["A"]).sum(),
        "slogdet": lambda s: linalg.slogdet(s["A"])[1].sum(),
        "solve": lambda s: linalg.solve(s["A"], s["b"]).sum(),
    }
    return lambda _, sample: _plain_grad(operators[operator])(sample)
