"""Laplacians, beside folx and the trace of jax.hessian, both under jax.jit."""

import functools
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contestants import OURS, Contestant, Entry
from .job import Job, by_position, scaled

Function = Callable[..., Any]
#: The slots of a pair of particles, which folx must be told of to keep its Jacobians sparse.
_FOLX_THRESHOLD = 6


class Library(NamedTuple):
    """What a job is written in, so that one text serves torch and JAX."""

    np: Any
    #: It has `vmap` and `grad`.
    transforms: Any
    laplacian: Callable[[Function], Function]


#: Returns the function to time, which takes the weights and the points.
Program = Callable[[Library], Function]


def _plain_laplacian(f: Function) -> Function:
    """Differentiates along the last dim, so `x` may also be a batch of independent points."""

    def derivative(y: Tensor, x: Tensor) -> Tensor:
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    def trace(x: Tensor) -> Tensor:
        x = x if x.requires_grad else x.detach().requires_grad_()
        columns = derivative(f(x), x).unbind(-1)
        return torch.stack([derivative(g, x)[..., i] for i, g in enumerate(columns)]).sum(0)

    return trace


def _by_plain_autograd(takes_batches: bool) -> Library:
    """With `takes_batches` the model gets all points at once, and otherwise one at a time."""

    def vmap(f: Function, in_dims: object) -> Function:
        if takes_batches:
            return f
        return lambda weights, points: torch.stack([f(weights, x).detach() for x in points])

    def grad(f: Function) -> Function:
        def gradient(layers: list[list[Tensor]], points: Tensor) -> tuple[Tensor, ...]:
            leaves = [w.requires_grad_() for layer in layers for w in layer]
            return torch.autograd.grad(f(layers, points), leaves, materialize_grads=True)

        return gradient

    return Library(torch, SimpleNamespace(vmap=vmap, grad=grad), _plain_laplacian)


def _library(contestant: str) -> Library:
    if contestant in OURS:
        from torch_batchrules import laplacian

        return Library(torch, torch.func, laplacian)
    import jax

    if contestant == "jax":
        return Library(jax.numpy, jax, lambda f: lambda x: jax.hessian(f)(x).trace())
    import folx

    threshold = _FOLX_THRESHOLD if contestant == "sparse-folx" else 0
    return Library(
        jax.numpy, jax, lambda f: lambda x: folx.forward_laplacian(f, threshold)(x).laplacian
    )


def _entry(
    contestant: Contestant, program: Program, weights: Any, points: Tensor, takes_batches: bool
) -> Entry:
    is_plain = contestant.name == "loop"
    library = _by_plain_autograd(takes_batches) if is_plain else _library(contestant.name)
    run = contestant.ready(program(library), *contestant.place((weights, points)))
    return Entry(run, by_position)


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(rows, columns, dtype=dtype) / math.sqrt(rows)


def _layers(*widths: int, dtype: torch.dtype = torch.float32) -> list[list[Tensor]]:
    pairs = itertools.pairwise(widths)
    return [[_matrix(*pair, dtype), torch.randn(pair[1], dtype=dtype) / 10] for pair in pairs]


def _perceptron(np: Any, layers: Any, x: Any) -> Any:
    *hidden, (last_weight, last_bias) = layers
    for weight, bias in hidden:
        x = np.tanh(x @ weight + bias)
    return x @ last_weight + last_bias


def _field(np: Any, layers: Any, x: Any) -> Any:
    return _perceptron(np, layers, x).sum()


def _log_slater(np: Any, layers: Any, x: Any) -> Any:
    return np.linalg.slogdet(_perceptron(np, layers, x.reshape(-1, 3)))[1]


def _log_fermi(np: Any, weights: Any, x: Any) -> Any:
    """Streams for single particles and for pairs, which each layer pools, as in FermiNet."""
    *layers, orbitals = weights
    singles = x.reshape(-1, 3)
    offsets = singles[:, None] - singles[None]
    distances = np.sqrt(1 + (offsets * offsets).sum(-1))
    pairs = np.concatenate([offsets, distances[..., None]], -1)
    for of_self, of_all, of_pairs, of_pair in layers:
        mixed = singles @ of_self + singles.mean(0) @ of_all + pairs.mean(1) @ of_pairs
        singles, pairs = np.tanh(mixed), np.tanh(pairs @ of_pair)
    return np.linalg.slogdet(singles @ orbitals)[1]


def _at_each_point(model: Function, order: int = 1) -> Program:
    def program(library: Library) -> Function:
        def at_point(weights: Any, x: Any) -> Any:
            f: Function = lambda x: model(library.np, weights, x)  # noqa: E731
            for _ in range(order):
                f = library.laplacian(f)
            return f(x)

        mapped: Function = library.transforms.vmap(at_point, (None, 0))
        return mapped

    return program


def _poisson_gradient(library: Library) -> Function:
    laplacians = _at_each_point(_field)(library)
    gradient: Function = library.transforms.grad(lambda w, x: ((laplacians(w, x) - 1) ** 2).mean())
    return gradient


def _walkers(particles: int) -> Tensor:
    return torch.randn(32, 3 * particles, dtype=torch.float64)


def _slater(contestant: Contestant, scale: float) -> Entry:
    particles = scaled(16, scale)
    layers = _layers(3, 128, 128, particles, dtype=torch.float64)
    program = _at_each_point(_log_slater)
    return _entry(contestant, program, layers, _walkers(particles), takes_batches=False)


def _fermi(contestant: Contestant, scale: float) -> Entry:
    particles, matrix = scaled(16, scale), functools.partial(_matrix, dtype=torch.float64)
    layers = [
        [matrix(single, 64), matrix(single, 64), matrix(pair, 64), matrix(pair, 16)]
        for single, pair in [(3, 4), (64, 16), (64, 16)]
    ]
    weights, program = [*layers, matrix(64, particles)], _at_each_point(_log_fermi)
    return _entry(contestant, program, weights, _walkers(particles), takes_batches=False)


def _of_field(title: str, program: Program, points: int, dimensions: int) -> Job:
    def enter(contestant: Contestant, scale: float) -> Entry:
        size = scaled(dimensions, scale)
        layers = _layers(size, 128, 128, 128, 1)
        return _entry(contestant, program, layers, torch.randn(points, size), takes_batches=True)

    # An MLP's Jacobians are dense from its first layer on.
    return Job(title, enter, without=("sparse-folx", "asdex"))


JOBS = {
    "L1": Job(
        "Laplacian of a Slater determinant, 16 particles",
        _slater,
        without=("asdex",),
        wide_pool=True,
    ),
    "L2": Job(
        "Laplacian of a FermiNet-like network, 16 particles",
        _fermi,
        without=("asdex",),
        wide_pool=True,
    ),
    "L3": _of_field("Laplacian of an MLP, 64 dimensions", _at_each_point(_field), 256, 64),
    "L4": _of_field("Weight gradient of a Laplacian loss", _poisson_gradient, 1024, 16),
    "L5": _of_field("Biharmonic of an MLP, 5 dimensions", _at_each_point(_field, order=2), 128, 5),
}
