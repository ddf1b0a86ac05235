"""Recurrent cells and Kalman filters that are written by hand, beside the same code in jitted JAX.

Each model is written once, over a `Library`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan
from torch.utils._pytree import tree_map

from .timing import OURS, Case, Job, Options

#: A tensor of torch or an array of JAX.
Array = Any
Weights = list[Array]
Loss = Callable[["Library", Weights, Array], Array]


class Library(NamedTuple):
    numpy: Any
    sigmoid: Callable[[Array], Array]
    transforms: Any
    scan: Callable[..., Any]
    #: The loop of a user who does not know `scan`. JAX's users have no other.
    plain_loop: Callable[..., Any]


def python_scan(step: Callable[..., Any], state: Any, inputs: Tensor) -> tuple[Any, Tensor]:
    outputs = []
    for row in inputs:
        state, output = step(state, row)
        outputs.append(output)
    return state, torch.stack(outputs)


class PlainAutograd:
    @staticmethod
    def jacfwd(f: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.autograd.functional.jacobian(f, x, create_graph=True)


TORCH = Library(torch, torch.sigmoid, torch.func, scan, python_scan)
PLAIN = Library(torch, torch.sigmoid, PlainAutograd, python_scan, python_scan)


def gru_cell(lib: Library, weights: Weights, hidden: Array, x: Array) -> Array:
    w_input, w_hidden, bias = weights
    size, from_input, from_hidden = hidden.shape[0], x @ w_input + bias, hidden @ w_hidden
    first, second, third = slice(size), slice(size, 2 * size), slice(2 * size, None)
    keep = lib.sigmoid(from_input[first] + from_hidden[first])
    reset = lib.sigmoid(from_input[second] + from_hidden[second])
    return keep * hidden + (1 - keep) * lib.numpy.tanh(
        from_input[third] + reset * from_hidden[third]
    )


def gru_loss(lib: Library, weights: Weights, inputs: Array) -> Array:
    def step(hidden: Array, x: Array) -> tuple[Array, Array]:
        hidden = gru_cell(lib, weights, hidden, x)
        return hidden, (hidden * hidden).sum()

    start = lib.numpy.zeros(weights[1].shape[0], dtype=inputs.dtype)
    return lib.scan(step, start, inputs)[1].mean()


def layer_norm_lstm_loss(lib: Library, weights: Weights, inputs: Array) -> Array:
    w_input, w_hidden, bias = weights
    size = w_hidden.shape[0]

    def step(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        hidden, cell = state
        gates = x @ w_input + hidden @ w_hidden
        gates = gates - gates.mean()
        gates = gates / lib.numpy.sqrt((gates * gates).mean() + 1e-5) + bias
        forget, write, new, read = [gates[i * size : (i + 1) * size] for i in range(4)]
        cell = lib.sigmoid(forget) * cell + lib.sigmoid(write) * lib.numpy.tanh(new)
        hidden = lib.sigmoid(read) * lib.numpy.tanh(cell)
        return (hidden, cell), (hidden * hidden).sum()

    start = tuple(lib.numpy.zeros(size, dtype=inputs.dtype) for _ in range(2))
    return lib.plain_loop(step, start, inputs)[1].mean()


def filter_loss(lib: Library, weights: Weights, track: Array) -> Array:
    """The squared innovations of an extended Kalman filter that observes two of a GRU's units."""
    identity = lib.numpy.eye(weights[1].shape[0], dtype=track.dtype)

    def step(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        (mean, covariance), observed, control = state, row[:2], row[2:]
        jacobian = lib.transforms.jacfwd(lambda h: gru_cell(lib, weights, h, control))(mean)
        mean = gru_cell(lib, weights, mean, control)
        covariance = jacobian @ covariance @ jacobian.T + 0.1 * identity
        gain = lib.numpy.linalg.solve(covariance[:2, :2] + identity[:2, :2], covariance[:2]).T
        innovation = observed - mean[:2]
        state = mean + gain @ innovation, covariance - gain @ covariance[:2]
        return state, (innovation * innovation).sum()

    return lib.scan(step, (0 * identity[0], 1 * identity), track)[1].sum()


def per_sample_gradients(loss: Loss, lib: Library) -> Callable[[Weights, Array], Any]:
    gradient = lib.transforms.grad(lambda weights, x: loss(lib, weights, x))
    return lib.transforms.vmap(gradient, (None, 0))  # type: ignore[no-any-return]


def mean_loss(loss: Loss, lib: Library) -> Callable[[Weights, Array], Any]:
    each = lib.transforms.vmap(lambda weights, x: loss(lib, weights, x), (None, 0))
    return lambda weights, samples: each(weights, samples).mean()


def mean_gradient(loss: Loss, lib: Library) -> Callable[[Weights, Array], Any]:
    return lib.transforms.grad(mean_loss(loss, lib))  # type: ignore[no-any-return]


def by_plain_autograd(make: object, loss: Loss, weights: Weights, samples: Tensor) -> object:
    weights = [w.double().requires_grad_(make is not mean_loss) for w in weights]
    losses = [loss(PLAIN, weights, sample.double()) for sample in samples]
    if make is per_sample_gradients:
        rows = [torch.autograd.grad(each, weights) for each in losses]
        return [torch.stack(column) for column in zip(*rows, strict=True)]
    mean = torch.stack(losses).mean()
    return mean if make is mean_loss else torch.autograd.grad(mean, weights)


def case(
    summary: str,
    make: Callable[[Loss, Library], Callable[[Weights, Array], Any]],
    loss: Loss,
    sizes: tuple[int, int, int],
    samples_shape: tuple[int, int, int],
) -> Case:
    """`sizes` are the cell's inputs, units and gates. A sample has a row for each step."""

    def prepare(options: Options) -> Job:
        import jax

        (inputs, units, gates), (count, steps, columns) = sizes, samples_shape
        weights = [torch.randn(rows, gates * units) / rows**0.5 for rows in (inputs, units)]
        weights.append(0.1 * torch.randn(gates * units))
        samples = torch.randn(count, steps * options.scale, columns)
        ours = options.compiled(make(loss, TORCH))
        theirs = jax.jit(
            make(loss, Library(jax.numpy, jax.nn.sigmoid, jax, jax.lax.scan, jax.lax.scan))
        )
        arrays = tree_map(lambda x: jax.numpy.asarray(x.numpy()), (weights, samples))
        runs = {
            OURS: lambda: ours(weights, samples),
            "JAX": lambda: jax.block_until_ready(theirs(*arrays)),
        }
        return Job(runs, by_plain_autograd(make, loss, weights, samples))

    return Case(summary, prepare)


CASES = {
    "C1": case(
        "per-sample gradients of a small GRU, by scan",
        per_sample_gradients,
        gru_loss,
        (8, 32, 3),
        (32, 200, 8),
    ),
    "C2": case("the same, 256 wide", per_sample_gradients, gru_loss, (64, 256, 3), (64, 128, 64)),
    "C3": case(
        "per-sample gradients of a layer-norm LSTM, in a Python loop",
        per_sample_gradients,
        layer_norm_lstm_loss,
        (64, 256, 4),
        (32, 64, 64),
    ),
    "C4": case(
        "16 extended Kalman filters over 200 steps", mean_loss, filter_loss, (4, 8, 3), (16, 200, 6)
    ),
    "C5": case(
        "the gradient of those filters", mean_gradient, filter_loss, (4, 8, 3), (16, 200, 6)
    ),
}
