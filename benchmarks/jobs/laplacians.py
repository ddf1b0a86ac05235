"""Laplacians, beside folx and the trace of jax.hessian, both under jax.jit."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torch_batchrules import laplacian, laplacian_grad_and_value

from .timing import OURS, Case, Job, Options

Function = Callable[..., Any]
#: The slots of a pair of particles, which folx must be told of to keep its Jacobians sparse.
_FOLX_THRESHOLD = 6


class Library(NamedTuple):
    """What a job is written in, so that one text serves torch and JAX."""

    np: Any
    #: It has `vmap` and `grad`.
    transforms: Any
    laplacian: Callable[[Function], Function]
    #: Its function returns the Laplacian and the gradient, and may return more.
    with_gradient: Callable[[Function], Function]


#: Returns the function to time, which takes the weights and the points.
Program = Callable[[Library], Function]


def _by_hessian(np: Any, transforms: Any) -> Library:
    def trace(f: Function) -> Function:
        return lambda x: transforms.jacrev(transforms.jacrev(f))(x).trace()

    def forward_trace(f: Function) -> Function:
        return lambda x: transforms.hessian(f)(x).trace()

    def with_gradient(f: Function) -> Function:
        return lambda x: (trace(f)(x), transforms.grad(f)(x))

    return Library(np, transforms, forward_trace, with_gradient)


def _by_folx(threshold: int) -> Library:
    import folx
    import jax

    def trace(f: Function) -> Function:
        return lambda x: folx.forward_laplacian(f, threshold)(x).laplacian

    def with_gradient(f: Function) -> Function:
        def run(x: Any) -> Any:
            found = folx.forward_laplacian(f, threshold)(x)
            return found.laplacian, found.jacobian.dense_array

        return run

    return Library(jax.numpy, jax, trace, with_gradient)


def _job(options: Options, program: Program, weights: Any, points: Tensor) -> Job:
    import jax

    jax.config.update("jax_enable_x64", True)
    ours = Library(torch, torch.func, laplacian, laplacian_grad_and_value)
    runs = {OURS: functools.partial(options.compiled(program(ours)), weights, points)}
    arrays = tree_map(lambda x: jax.numpy.asarray(x.numpy()), (weights, points))
    rivals = {
        "JAX": _by_hessian(jax.numpy, jax),
        "folx": _by_folx(0),
        "sparse folx": _by_folx(_FOLX_THRESHOLD),
    }

    def waiting(jitted: Function) -> Any:
        return jax.block_until_ready(jitted(*arrays))

    for name, library in rivals.items():
        runs[name] = functools.partial(waiting, jax.jit(program(library)))
    return Job(runs, want=program(_by_hessian(torch, torch.func))(weights, points))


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


def _kinetic_gradients(library: Library) -> Function:
    """Each walker's gradient, in the weights, of its kinetic energy."""
    np, transforms = library.np, library.transforms

    def kinetic(layers: Any, x: Any) -> Any:
        def log_psi(x: Any) -> Any:
            features = np.stack([x, np.broadcast_to(x.mean(), x.shape)], -1)
            return np.linalg.slogdet(_perceptron(np, layers, features))[1]

        trace, gradient = library.with_gradient(log_psi)(x)[:2]
        return -0.5 * (trace + (gradient * gradient).sum())

    mapped: Function = transforms.vmap(transforms.grad(kinetic), (None, 0))
    return mapped


def _walkers(particles: int) -> Tensor:
    return torch.randn(32, 3 * particles, dtype=torch.float64)


def _slater(options: Options) -> Job:
    particles = 16 * options.scale
    layers = _layers(3, 128, 128, particles, dtype=torch.float64)
    return _job(options, _at_each_point(_log_slater), layers, _walkers(particles))


def _fermi(options: Options) -> Job:
    particles, matrix = 16 * options.scale, functools.partial(_matrix, dtype=torch.float64)
    layers = [
        [matrix(single, 64), matrix(single, 64), matrix(pair, 64), matrix(pair, 16)]
        for single, pair in [(3, 4), (64, 16), (64, 16)]
    ]
    weights = [*layers, matrix(64, particles)]
    return _job(options, _at_each_point(_log_fermi), weights, _walkers(particles))


def _of_field(program: Program, points: int, dimensions: int, options: Options) -> Job:
    size = dimensions * options.scale
    return _job(options, program, _layers(size, 128, 128, 128, 1), torch.randn(points, size))


def _kinetic(particles: int, options: Options) -> Job:
    layers = _layers(2, 128, particles, dtype=torch.float64)
    walkers = torch.randn(1024 * options.scale, particles, dtype=torch.float64)
    return _job(options, _kinetic_gradients, layers, walkers)


CASES = {
    "L1": Case("a Slater determinant of 16 particles, 32 walkers", _slater),
    "L2": Case("a FermiNet-like network of 16 particles, 32 walkers", _fermi),
    "L3": Case(
        "an MLP in 64 dimensions, 256 points",
        functools.partial(_of_field, _at_each_point(_field), 256, 64),
    ),
    "L4": Case(
        "the weight gradient of a Laplacian loss in 16 dimensions, 1024 points",
        functools.partial(_of_field, _poisson_gradient, 1024, 16),
    ),
    "L5": Case(
        "a biharmonic in 5 dimensions, 128 points",
        functools.partial(_of_field, _at_each_point(_field, order=2), 128, 5),
    ),
    **{
        f"W4-{particles}": Case(
            f"1024 per-sample gradients of a kinetic energy, {particles} particles",
            functools.partial(_kinetic, particles),
        )
        for particles in (4, 6)
    },
}
