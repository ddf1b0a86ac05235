"""Hooks for saved tensors, such as save_on_cpu, are ignored under grad and vjp.

What they pack loses its wrappers, and with those the derivatives of outer levels.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ..core import internals


def ignoring_saved_tensor_hooks(refusing: Any) -> Callable[..., Any]:
    """Goes around doesnt_support_saved_tensors_hooks, which only Dynamo still sees."""
    transform = getattr(refusing, "__wrapped__", refusing)

    @wraps(refusing)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return refusing(*args, **kwargs)
        before = internals.ignore_saved_tensor_hooks(True)
        try:
            return transform(*args, **kwargs)
        finally:
            internals.ignore_saved_tensor_hooks(before)

    return run
