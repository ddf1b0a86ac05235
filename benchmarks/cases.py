"""The workloads' sizes and inputs, which every contestant shares."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Case:
    #: The function of this name in each contestant's module runs the case.
    kind: str
    summary: str
    #: Arrays that all samples share, and arrays with one entry per sample: shape and scale.
    shared: dict[str, tuple[tuple[int, ...], float]]
    mapped: dict[str, tuple[tuple[int, ...], float]]
    samples: int
    dtype: str = "float32"
    options: dict[str, Any] = field(default_factory=dict)

    def inputs(self) -> tuple[Arrays, Arrays]:
        rng = np.random.default_rng(0)

        def draw(shape: tuple[int, ...], scale: float) -> NDArray[Any]:
            return (scale * rng.standard_normal(shape)).astype(self.dtype)

        return (
            {name: draw(*spec) for name, spec in self.shared.items()},
            {name: draw((self.samples, *s), scale) for name, (s, scale) in self.mapped.items()},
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


def _per_sample(
    layer: str, features: int, hidden: int, projection: int, steps: int, samples: int
) -> Case:
    sizes = f"{features}, {hidden}" + (f", proj_size={projection}" if projection else "")
    return Case(
        "per_sample_gradients",
        f"per-sample gradients of {layer}({sizes}), {steps} steps, {samples} samples",
        _recurrent(4 if layer == "LSTM" else 3, features, hidden, projection)
        | _linear("head", projection or hidden, 1),
        {"x": ((steps, features), 1), "y": ((steps, 1), 1)},
        samples,
    )


CASES = {
    "W1": _per_sample("GRU", 64, 256, 0, 128, 64),
    "W2": _per_sample("LSTM", 64, 256, 128, 128, 64),
    "W3": Case(
        "cell_jacobians",
        "256 Jacobians through GRUCell(32, 256)",
        _recurrent(3, 32, 256, tag="") | _linear("mid", 256, 256) | _linear("out", 256, 32),
        {"mean": ((32,), 1), "h": ((256,), 1)},
        256,
    ),
    **{
        f"W4-{n}": Case(
            "laplacian",
            f"1024 per-sample gradients of a Laplacian through slogdet, order {n}",
            _linear("embed", 2, 128) | _linear("mix", 128, n),
            {"x": ((n,), 1)},
            1024,
            "float64",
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
    ),
    **{
        f"W7-{operator}-{n}": Case(
            "small_matrices",
            f"{operator} of 65536 matrices of order {n}",
            {},
            {"A": ((n, n), 1), "b": ((n,), 1)},
            65536,
            "float64",
            {"operator": operator},
        )
        for operator in ("solve", "slogdet", "gradslogdet")
        for n in (4, 8)
    },
    "W8": _per_sample("GRU", 8, 32, 0, 256, 32),
    **{
        f"eager-{operator}": Case(
            "eager_backward",
            f"ordinary forward and backward of {operator}, 4096 matrices of order 8",
            {},
            {"A": ((8, 8), 1), "b": ((8,), 1)},
            4096,
            "float64",
            {"operator": operator},
        )
        for operator in ("det", "slogdet", "solve")
    },
}
