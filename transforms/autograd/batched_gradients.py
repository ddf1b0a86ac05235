"""is_grads_batched and vectorize=True, on the rules of torch.vmap.

The older vmap loops for most operators. It remains for what torch.func refuses, such as a
C++ autograd::Function.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, tracing


def vmap_gradients(backward: Callable[..., Any], older: Callable[..., Any], seeds: Any) -> Any:
    """`backward` runs the engine once, and `older` is the same under the older vmap."""
    # torch.autograd imports this module before it has what inner_autograd needs.
    from . import inner_autograd

    sizes = {len(seed) for seed in seeds if isinstance(seed, Tensor) and seed.dim()}
    if len(sizes) != 1 or tracing.is_being_compiled():
        return older(seeds)
    level = levels.Level(0, levels.VMAP, sizes.pop(), "error")

    def keeping_graph(*gradients: Tensor) -> Any:
        inner_autograd.next_pass().keeps_graph = True
        return backward(gradients)

    try:
        return tuple(batch_dims.map_again(keeping_graph, seeds, [True] * len(seeds), level))
    except RuntimeError:
        if internals.are_transforms_active():
            raise
    finally:
        inner_autograd.next_pass().keeps_graph = False
    return older(seeds)


def through_jacfwd(older: Callable[..., Any]) -> Callable[..., Any]:
    """torch.autograd.functional._jacfwd."""

    @wraps(older)
    def run(func: Any, inputs: Any, strict: bool = False, vectorize: bool = False) -> Any:
        args = inputs if isinstance(inputs, tuple) else (inputs,)
        if vectorize and not strict and all(isinstance(x, Tensor) for x in args):
            argnums = tuple(range(len(args))) if isinstance(inputs, tuple) else 0
            try:
                return torch.func.jacfwd(func, argnums)(*args)
            except RuntimeError:
                if internals.are_transforms_active():
                    raise
        return older(func, inputs, strict, vectorize)

    return run
