"""Inference mode switches autograd off altogether.

Like no_grad, it should affect only the results of a transform, and not how they are computed.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ..core import tracing


def _is_in_inference_mode() -> bool:
    """False under a compiler, which handles that mode itself."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.is_inference_mode_enabled() and not tracing.is_being_compiled()


def outside_inference_mode(transform: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(transform)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not _is_in_inference_mode():
            return transform(*args, **kwargs)
        # Leaving inference mode also turns gradients on.
        grad_mode = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
            return transform(*args, **kwargs)

    return run


def on_ordinary_tensors(differentiate: Callable[..., Any]) -> Callable[..., Any]:
    """For torch.autograd.functional, where autograd itself must be able to save the arguments."""

    def ordinary(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(ordinary, x))
        return x.clone() if isinstance(x, torch.Tensor) and x.is_inference() else x

    @outside_inference_mode
    def on_copies(args: Any, kwargs: dict[str, Any]) -> Any:
        return differentiate(*ordinary(args), **{k: ordinary(x) for k, x in kwargs.items()})

    @wraps(differentiate)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not _is_in_inference_mode():
            return differentiate(*args, **kwargs)
        return on_copies(args, kwargs)

    return run
