"""Recurrent layers, cells and Kalman filters, beside jitted JAX.

Each model that is not built into torch is written once, over a `Library`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan

from ..cases import CASES
from ..contestants import CHECKED_SAMPLES, Array, Contestant, Entry
from .job import Job, by_position, of_case, scaled

Weights = list[Array]
Loss = Callable[["Library", Weights, Array], Array]


class Library(NamedTuple):
    numpy: Any
    sigmoid: Callable[[Array], Array]
    transforms: Any
    scan: Callable[..., Any]
    #: The loop of a user who does not know `scan`. JAX's users have no other.
    plain_loop: Callable[..., Any]
    #: Gives the keywords with which `zeros` and `eye` make an array like this one.
    like: Callable[[Array], dict[str, Any]]


def python_scan(step: Callable[..., Any], state: Any, inputs: Tensor) -> tuple[Any, Tensor]:
    outputs = []
    for row in inputs:
        state, output = step(state, row)
        outputs.append(output)
    return state, torch.stack(outputs)


class PlainAutograd:
    @staticmethod
    def jacfwd(f: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.autograd.functional.jacobian(f, x, torch.is_grad_enabled())


def _like_tensor(x: Tensor) -> dict[str, Any]:
    return {"dtype": x.dtype, "device": x.device}


TORCH = Library(torch, torch.sigmoid, torch.func, scan, python_scan, _like_tensor)
PLAIN = Library(torch, torch.sigmoid, PlainAutograd, python_scan, python_scan, _like_tensor)


def _jax() -> Library:
    import jax

    return Library(
        jax.numpy, jax.nn.sigmoid, jax, jax.lax.scan, jax.lax.scan, lambda x: {"dtype": x.dtype}
    )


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

    start = lib.numpy.zeros(weights[1].shape[0], **lib.like(inputs))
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

    start = tuple(lib.numpy.zeros(size, **lib.like(inputs)) for _ in range(2))
    return lib.plain_loop(step, start, inputs)[1].mean()


def filter_loss(lib: Library, weights: Weights, track: Array) -> Array:
    """The squared innovations of an extended Kalman filter that observes two of a GRU's units."""
    identity = lib.numpy.eye(weights[1].shape[0], **lib.like(track))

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
    weights = [w.double().requires_grad_() for w in weights]
    if make is mean_loss:
        with torch.no_grad():
            return torch.stack([loss(PLAIN, weights, x) for x in samples.double()]).mean()
    rows = [torch.autograd.grad(loss(PLAIN, weights, x), weights) for x in samples.double()]
    gradients = [torch.stack(column) for column in zip(*rows, strict=True)]
    return gradients if make is per_sample_gradients else [g.mean(0) for g in gradients]


def job(
    title: str,
    make: Callable[[Loss, Library], Callable[[Weights, Array], Any]],
    loss: Loss,
    sizes: tuple[int, int, int],
    samples_shape: tuple[int, int, int],
    without: tuple[str, ...] = (),
) -> Job:
    """`sizes` are the cell's inputs, units and gates. A sample has a row for each step."""
    (inputs, units, gates), (count, steps, columns) = sizes, samples_shape
    by_sample = make is per_sample_gradients
    rows = slice(CHECKED_SAMPLES if by_sample else None)

    def checked(result: Any) -> dict[str, Array]:
        return by_position([g[rows] for g in result] if by_sample else result)

    def enter(contestant: Contestant, scale: float) -> Entry:
        weights = [torch.randn(n, gates * units) / n**0.5 for n in (inputs, units)]
        weights.append(0.1 * torch.randn(gates * units))
        samples = torch.randn(count, scaled(steps, scale), columns)
        if contestant.name == "loop":
            return Entry(lambda: by_plain_autograd(make, loss, weights, samples[rows]), checked)
        function = make(loss, _jax() if contestant.name == "jax" else TORCH)
        return Entry(contestant.ready(function, *contestant.place((weights, samples))), checked)

    return Job(title, enter, without, by_sample=by_sample, wide_pool=loss is filter_loss)


_FILTERS = filter_loss, (4, 8, 3), (16, 200, 6)
JOBS = {
    "C1": job(
        "Per-sample gradients of a cell of 32 units, by `scan`",
        per_sample_gradients,
        gru_loss,
        (8, 32, 3),
        (32, 200, 8),
    ),
    "C2": job(
        "Per-sample gradients of a cell of 256 units, by `scan`",
        per_sample_gradients,
        gru_loss,
        (64, 256, 3),
        (64, 128, 64),
    ),
    "C3": job(
        "Per-sample gradients of a layer-norm LSTM, in a Python loop",
        per_sample_gradients,
        layer_norm_lstm_loss,
        (64, 256, 4),
        (32, 64, 64),
        without=("compiled",),
    ),
    "C4": job("16 extended Kalman filters, 200 steps", mean_loss, *_FILTERS),
    "C5": job("Gradient of those filters", mean_gradient, *_FILTERS),
    "C6": of_case("Per-sample gradients of `nn.GRU` with 256 units", CASES["W1"]),
    "C7": of_case("Gradients of an ensemble of 32 `nn.LSTM`", CASES["W6"]),
}
