"""Makes grad and vjp ignore the hooks for saved tensors, such as save_on_cpu, where stock raises.

A tensor that such a hook packs would lose its wrappers, and so the derivatives of outer levels.
"""

from functools import wraps

import torch

from ..core import internals
from ..core.type_names import Function


def ignoring_saved_tensor_hooks(refusing: Function) -> Function:
    """Decorates a transform that has doesnt_support_saved_tensors_hooks, and bypasses that.

    Only Dynamo still goes through it.
    """
    transform = getattr(refusing, "__wrapped__", refusing)

    @wraps(refusing)
    def run(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return refusing(*args, **kwargs)
        before = internals.ignore_saved_tensor_hooks(True)
        try:
            return transform(*args, **kwargs)
        finally:
            internals.ignore_saved_tensor_hooks(before)

    return run
