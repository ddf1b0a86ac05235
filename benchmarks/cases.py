"""The workloads' sizes and inputs, which every contestant shares."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Case:
    #: The function of this name in each contestant's modules runs the case.
    kind: str
    summary: str
    #: Arrays that all samples share, and arrays with one entry per sample: shape and scale.
    shared: dict[str, tuple[tuple[int, ...], float]]
    mapped: dict[str, tuple[tuple[int, ...], float]]
    samples: int
    dtype: str = "float32"
    options: dict[str, Any] = field(default_factory=dict)
    #: Floating point operations that no algorithm in use avoids, for the floor.
    flops: float = 0
    #: Whether the function is mapped over the samples, or called once on all of them.
    vmapped: bool = True
    #: How far a result may be from plain autograd's, relative to its norm.
    tolerance: float = 1e-4
    #: Further mapped arrays, of integers: shape and range.
    integers: dict[str, tuple[tuple[int, ...], range]] = field(default_factory=dict)

    def inputs(self) -> tuple[Arrays, Arrays]:
        rng = np.random.default_rng(0)

        def draw(shape: tuple[int, ...], scale: float) -> NDArray[Any]:
            return (scale * rng.standard_normal(shape)).astype(self.dtype)

        return (
            {name: draw(*spec) for name, spec in self.shared.items()},
            {name: draw((self.samples, *s), scale) for name, (s, scale) in self.mapped.items()}
            | {name: rng.choice(r, (self.samples, *s)) for name, (s, r) in self.integers.items()},
        )


def _recurrent(
    gates: int, features: int, hidden: int, projection: int = 0, tag: str = "_l0"
) -> Any:
    rows = gates * hidden
    shapes = {
        "weight_ih": (rows, features),
        "weight_hh": (rows, projection or hidden),
        "bias_ih": (rows,),
        "bias_hh": (rows,),
        **({"weight_hr": (projection, hidden)} if projection else {}),
    }
    return {name + tag: (shape, (3 * hidden) ** -0.5) for name, shape in shapes.items()}


def _linear(name: str, features: int, outputs: int) -> Any:
    scale = (3 * features) ** -0.5
    return {f"{name}_weight": ((outputs, features), scale), f"{name}_bias": ((outputs,), scale)}


def _multiplications(arrays: Any) -> int:
    return sum(math.prod(shape) for shape, _ in arrays.values() if len(shape) == 2)


def _regressor(layer: str, features: int, hidden: int, projection: int = 0) -> Any:
    gates = 4 if layer == "LSTM" else 3
    return _recurrent(gates, features, hidden, projection) | _linear(
        "head", projection or hidden, 1
    )


def _per_sample(
    layer: str, features: int, hidden: int, projection: int, steps: int, samples: int
) -> Case:
    sizes = f"{features}, {hidden}" + (f", proj_size={projection}" if projection else "")
    weights = _regressor(layer, features, hidden, projection)
    # Forward, backward and the weights' gradients; the input needs no gradient.
    products = 3 * _multiplications(weights) - math.prod(weights["weight_ih_l0"][0])
    return Case(
        "per_sample_gradients",
        f"per-sample gradients of {layer}({sizes}), {steps} steps, {samples} samples",
        weights,
        {"x": ((steps, features), 1), "y": ((steps, 1), 1)},
        samples,
        flops=2 * products * steps * samples,
        # In a long sequence, rounding is likely to put some state on the other side of the ReLU.
        tolerance=1e-4 * max(1, steps / 128),
    )


def _small_matrices(operator: str, order: int, samples: int) -> Case:
    return Case(
        "small_matrices",
        f"{operator} of {samples} matrices of order {order}",
        {},
        {"A": ((order, order), 1)} | ({"b": ((order,), 1)} if operator == "solve" else {}),
        samples,
        "float64",
        {"operator": operator},
        flops=(2 if operator == "gradslogdet" else 2 / 3) * order**3 * samples,
        tolerance=1e-9,
    )


def _encoder(layers: int, width: int, inner: int) -> Any:
    arrays: dict[str, Any] = {}
    for i in range(layers):
        for name, features, outputs in (
            ("self_attn.in_proj", width, 3 * width),
            ("self_attn.out_proj", width, width),
            ("linear1", width, inner),
            ("linear2", inner, width),
        ):
            arrays |= _linear(f"layers.{i}.{name}", features, outputs)
        for name in ("norm1_weight", "norm1_bias", "norm2_weight", "norm2_bias"):
            arrays[f"layers.{i}.{name}"] = (width,), 1
    return arrays


def _perceptron(*widths: int) -> Any:
    layers = (_linear(f"layer{i}", *pair) for i, pair in enumerate(itertools.pairwise(widths)))
    return {name: spec for layer in layers for name, spec in layer.items()}


def _convolutional(*channels: int) -> Any:
    arrays = _linear("head", channels[-1], 10)
    for i, (before, after) in enumerate(itertools.pairwise(channels)):
        arrays[f"filter{i}"] = (after, before, 3, 3), (9 * before) ** -0.5
        arrays |= {f"norm{i}_{name}": ((after,), 1) for name in ("weight", "bias")}
    return arrays


def _clipped(
    model: str, summary: str, weights: Any, mapped: Any, integers: Any, samples: int, rows: int
) -> Case:
    products = _multiplications({k: v for k, v in weights.items() if k != "table"})
    return Case(
        "clipped_gradients",
        f"the sum of {samples} clipped gradients of {summary}",
        weights,
        mapped,
        samples,
        options={"model": model},
        flops=6 * products * rows * samples,
        vmapped=False,
        tolerance=1e-3,
        integers=integers,
    )


_MLP = _perceptron(784, 512, 512, 10)
_DECODER = _encoder(2, 256, 1024) | _linear("head", 256, 8192) | {"table": ((8192, 256), 1)}
_TOKENS = dict.fromkeys("xy", ((32,), range(8192)))
_CNN = _convolutional(3, 16, 16, 32, 32, 64, 64)
MODELS = {
    "M1": _clipped(
        "perceptron", "an MLP", _MLP, {"x": ((784,), 1)}, {"y": ((), range(10))}, 128, 1
    ),
    "M2": Case(
        "image_gradients",
        "64 per-sample gradients of a residual CNN",
        _CNN,
        {"x": ((1, 3, 32, 32), 1)},
        64,
        tolerance=1e-2,
        integers={"y": ((1,), range(10))},
    ),
    "M3": _clipped("decoder", "a language model", _DECODER, {}, _TOKENS, 32, 32),
    "M4": Case(
        "physics_informed",
        "the gradient of a loss on 1024 Laplacians in 16 dimensions",
        _perceptron(16, 128, 128, 128, 1),
        {"x": ((16,), 1)},
        1024,
        vmapped=False,
    ),
    "M5": Case(
        "tangent_kernel",
        "the neural tangent kernel of an MLP on 128 inputs",
        _perceptron(64, 256, 256, 4),
        {"x": ((64,), 1)},
        128,
        vmapped=False,
    ),
    "M6": Case(
        "tiny_jacobians", "64 Jacobians of a cart and pole", {}, {"x": ((4,), 1), "u": ((), 1)}, 64
    ),
    "M7": Case(
        "image_ensemble",
        "gradients of an ensemble of 8 CNNs, on 8 images",
        {"x": ((8, 3, 32, 32), 1)},
        _CNN,
        8,
        tolerance=1e-2,
    ),
}
TEXTS = {
    f"text-{name}": Case(
        "text_gradients",
        f"32 per-sample gradients of Hugging Face's BERT at the size of BERT-tiny, {name}",
        {},
        {},
        32,
        options={"masked": name == "padded"},
        integers={
            "tokens": ((32,), range(1, 30522)),
            "length": ((), range(24, 33)),
            "label": ((), range(2)),
        },
    )
    for name in ("padded", "unmasked")
}

_W1_WEIGHTS = _regressor("GRU", 64, 256)
_W1_FORWARD = 2 * _multiplications(_W1_WEIGHTS) * 128 * 64
_ENCODER = _encoder(2, 64, 256)
CASES = {
    "W1": _per_sample("GRU", 64, 256, 0, 128, 64),
    "W2": _per_sample("LSTM", 64, 256, 128, 128, 64),
    "W3": Case(
        "cell_jacobians",
        "256 Jacobians through GRUCell(32, 256)",
        _recurrent(3, 32, 256, tag="") | _linear("mid", 256, 256) | _linear("out", 256, 32),
        {"mean": ((32,), 1), "h": ((256,), 1)},
        256,
        flops=2 * 256 * 32 * (32 * 256 + 256 * 256 + 3 * 256 * 32),
    ),
    **{
        f"W4-{n}": Case(
            "laplacian",
            f"1024 per-sample gradients of a Laplacian through slogdet, order {n}",
            _linear("embed", 2, 128) | _linear("mix", 128, n),
            {"x": ((n,), 1)},
            1024,
            "float64",
            # The matrices are nearly singular, and this is their third derivative.
            tolerance=1e-3,
        )
        for n in (4, 6)
    },
    **{
        f"W5-{mode}": Case(
            "block_diag",
            f"block_diag of eight 4x4 blocks, 4096 samples, {mode}",
            {},
            {f"block{i}": ((4, 4), 1) for i in range(8)},
            4096,
            options={"gradient": mode == "gradient"},
        )
        for mode in ("forward", "gradient")
    },
    "W6": Case(
        "ensemble",
        "gradients of an ensemble of 32 LSTM(16, 32)",
        {"x": ((100, 16, 16), 1), "y": ((100, 16, 32), 1)},
        _recurrent(4, 16, 32),
        32,
        flops=2 * 128 * (3 * 32 + 2 * 16) * 100 * 16 * 32,
    ),
    **{
        f"W7-{operator}-{n}": _small_matrices(operator, n, 65536)
        for operator in ("solve", "slogdet", "gradslogdet")
        for n in (4, 8)
    },
    "W8": _per_sample("GRU", 8, 32, 0, 256, 32),
    **MODELS,
    **TEXTS,
    "hvp": Case(
        "hessian_vector_product",
        "a Hessian-vector product of W1's model and batch",
        _W1_WEIGHTS | {f"direction_{name}": spec for name, spec in _W1_WEIGHTS.items()},
        {"x": ((128, 64), 1), "y": ((128, 1), 1)},
        64,
        flops=8 * _W1_FORWARD,
        vmapped=False,
    ),
    "jacfwd": Case(
        "sensitivities",
        "jacfwd of W1's model and batch, by the gains of 8 groups of inputs",
        _W1_WEIGHTS | {"gains": ((8,), 1)},
        {"x": ((128, 64), 1)},
        64,
        flops=9 * _W1_FORWARD,
        vmapped=False,
    ),
    "transformer": Case(
        "transformer",
        "per-sample gradients of 2 encoder layers of width 64, 32 tokens, 128 samples",
        _ENCODER,
        {"x": ((32, 64), 1), "y": ((32, 64), 1)},
        128,
        options={"heads": 4},
        flops=6 * _multiplications(_ENCODER) * 32 * 128,
    ),
    **{
        f"eager-{operator}": Case(
            "eager_backward",
            f"ordinary forward and backward of {operator}, 4096 matrices of order 8",
            {},
            {"A": ((8, 8), 1), "b": ((8,), 1)},
            4096,
            "float64",
            {"operator": operator},
            vmapped=False,
            tolerance=1e-9,
        )
        for operator in ("det", "slogdet", "solve")
    },
    "scale-length": _per_sample("GRU", 64, 256, 0, 1280, 64),
    "scale-batch": _per_sample("GRU", 64, 256, 0, 128, 640),
}

# The recurrent sweeps use an LSTM, because there stock runs, by looping over oneDNN's kernel.
SWEEPS = {
    "batch": {n: _per_sample("LSTM", 16, 64, 0, 32, n) for n in (1, 4, 16, 64, 256, 1024)},
    "length": {n: _per_sample("LSTM", 16, 64, 0, n, 16) for n in (8, 64, 512, 4096)},
    "hidden": {n: _per_sample("LSTM", 16, n, 0, 32, 16) for n in (8, 32, 128, 512, 1024)},
    "order": {n: _small_matrices("gradslogdet", n, 1024) for n in (2, 4, 8, 16, 32, 64)},
}
CASES |= {f"sweep-{axis}-{n}": case for axis in SWEEPS for n, case in SWEEPS[axis].items()}
