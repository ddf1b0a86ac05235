"""Inference mode switches autograd off altogether.

Like no_grad, it should affect only the results of a transform, and not how they are computed.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def outside_inference_mode(transform: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(transform)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return transform(*args, **kwargs)
        # Leaving inference mode also turns gradients on.
        grad_mode = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
            return transform(*args, **kwargs)

    return run
