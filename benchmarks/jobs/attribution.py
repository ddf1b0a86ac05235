"""Attribution and natural gradients: per-sample gradients, and what is computed from them.

Stock torch runs the same code as we do. The models are those of cases.py.
"""

from dataclasses import replace

from ..cases import CASES
from .job import of_case

# Stock has no batch rule for attention on the CPU, and the compiler would unroll its loop.
_WITH_ATTENTION = ("stock-compiled",)

JOBS = {
    "A1": of_case("Neural tangent kernel of an MLP, 128 inputs", CASES["M5"]),
    "A2": of_case(
        "Natural-gradient step of an MLP, 128 samples",
        replace(
            CASES["M1"], kind="natural_gradient", options={"model": "perceptron", "damping": 0.01}
        ),
        wide_pool=True,
    ),
    "A3": of_case(
        "Influence of 31 texts on a query, in a language model",
        replace(CASES["M3"], kind="influence_scores", tolerance=2e-3),
        without=_WITH_ATTENTION,
    ),
    "A4": of_case(
        "128 per-sample gradients of a transformer", CASES["transformer"], without=_WITH_ATTENTION
    ),
    "A5": of_case("64 per-sample gradients of a CNN", CASES["M2"]),
}
