"""Runs autograd's is_grads_batched and vectorize=True on torch.vmap.

Stock runs them on the legacy vmap of torch._vmap_internals, which loops for most operators. That
one remains for what torch.func refuses, such as a C++ autograd::Function.
"""

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..core import batch_dims, internals, levels, tracing
from ..core.batch_dims import Tensors
from ..core.type_names import Function, PyTree


def vmap_gradients(backward: Function, legacy: Function, seeds: Tensors) -> Any:
    """Maps a backward pass over the cotangents in `seeds`.

    `backward` runs the engine once, and `legacy` is the same function under the legacy vmap.
    """
    # torch.autograd imports this module before it has what inner_autograd needs.
    from . import inner_autograd

    sizes = {len(seed) for seed in seeds if isinstance(seed, Tensor) and seed.dim()}
    if len(sizes) != 1 or tracing.is_being_compiled():
        return legacy(seeds)
    level = levels.Level(0, levels.VMAP, sizes.pop(), "error")

    def keeping_graph(*gradients: Tensor) -> Any:
        # If torch.vmap fails halfway, the legacy vmap needs the graph.
        inner_autograd.next_pass().keeps_graph = True
        return backward(gradients)

    try:
        return tuple(batch_dims.map_again(keeping_graph, seeds, [True] * len(seeds), level))
    except RuntimeError:
        if internals.are_transforms_active():
            raise
    finally:
        inner_autograd.next_pass().keeps_graph = False
    return legacy(seeds)


def through_jacfwd(legacy: Function) -> Function:
    """Decorates torch.autograd.functional._jacfwd, so that it tries torch.func.jacfwd first."""

    @wraps(legacy)
    def run(
        func: Function, inputs: PyTree, strict: bool = False, vectorize: bool = False
    ) -> PyTree:
        args = inputs if isinstance(inputs, tuple) else (inputs,)
        if vectorize and not strict and all(isinstance(x, Tensor) for x in args):
            argnums = tuple(range(len(args))) if isinstance(inputs, tuple) else 0
            try:
                return torch.func.jacfwd(func, argnums)(*args)
            except RuntimeError:
                if internals.are_transforms_active():
                    raise
        return legacy(func, inputs, strict, vectorize)

    return run
