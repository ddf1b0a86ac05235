"""Keeps Dynamo out of a function that torch.autograd.functional differentiates twice.

torch imports this module before it can import torch.fx, so it is apart from `double_backward`.
"""

import functools
import inspect
import sys
from collections.abc import Callable

from .. import compiler_internals


def with_uncompiled_function(differentiate: Callable[..., object]) -> Callable[..., object]:
    """Decorates hessian, jvp and the others of torch.autograd.functional.

    Inside a compiled function, Dynamo would compile the function that they are given. They then
    differentiate it twice, except for a `jacobian` or `vjp` without `create_graph`.
    """
    uncompiled = compiler_internals.without_dynamo(differentiate)
    is_first_order = differentiate.__name__ in ("jacobian", "vjp")
    place = list(inspect.signature(differentiate).parameters).index("create_graph")

    @functools.wraps(differentiate)
    def run(*args: object, **kwargs: object) -> object:
        create_graph = args[place] if place < len(args) else kwargs.get("create_graph")
        if (is_first_order and not create_graph) or "torch._dynamo" not in sys.modules:
            return differentiate(*args, **kwargs)
        return uncompiled(*args, **kwargs)

    return run
