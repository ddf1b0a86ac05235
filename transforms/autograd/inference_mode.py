"""Runs the transforms outside inference mode, which would switch their own autograd off too.

Like no_grad, that mode should affect only a transform's results, and not how they are computed.
"""

from functools import partial, wraps
from typing import Any

import torch

from ..core import tracing
from ..core.type_names import Args, Function, Kwargs, PyTree


def _is_in_inference_mode() -> bool:
    """Returns False under a compiler, which handles that mode itself."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.is_inference_mode_enabled() and not tracing.is_being_compiled()


def _call_outside(f: Function, /, *args: object, **kwargs: object) -> Any:
    if not _is_in_inference_mode():
        return f(*args, **kwargs)
    # Inference mode records nothing, even under enable_grad, so no_grad takes its place.
    with torch.inference_mode(False), torch.no_grad():
        return f(*args, **kwargs)


def outside_inference_mode(transform: Function) -> Function:
    """Decorates the function that runs grad or jvp."""

    @wraps(transform)
    def run(*args: object, **kwargs: object) -> object:
        return _call_outside(transform, *args, **kwargs)

    return run


def with_pullback_outside_inference_mode(vjp: Function) -> Function:
    """Decorates the function that runs vjp, whose pullback may be called in that mode too."""

    @wraps(vjp)
    def run(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return vjp(*args, **kwargs)
        output, pullback, *aux = _call_outside(vjp, *args, **kwargs)
        return output, partial(_call_outside, pullback), *aux

    return run


def on_ordinary_tensors(differentiate: Function) -> Function:
    """Decorates a function of torch.autograd.functional, whose arguments autograd must save."""

    def ordinary(x: PyTree) -> PyTree:
        if isinstance(x, tuple):
            return tuple(map(ordinary, x))
        return x.clone() if isinstance(x, torch.Tensor) and x.is_inference() else x

    def on_copies(args: Args, kwargs: Kwargs) -> object:
        return differentiate(*ordinary(args), **{k: ordinary(x) for k, x in kwargs.items()})

    @wraps(differentiate)
    def run(*args: object, **kwargs: object) -> object:
        if not _is_in_inference_mode():
            return differentiate(*args, **kwargs)
        return _call_outside(on_copies, args, kwargs)

    return run
