"""Runs a graph eagerly if it returns the pullback of a vjp, or calls one that it is given.

The pullback holds the autograd graph of the vjp's level, which hangs on that level's wrappers. A
back end would compile only the values inside them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import fx

from ...core import internals, wrappers
from .. import compiler_internals
from ..nodes import function_name, tensors_of


def _returns_history(module: fx.GraphModule) -> bool:
    if "_grad_increment_nesting" not in map(function_name, module.graph.nodes):
        return False
    (output,) = module.graph.find_nodes(op="output")
    results = (x for node in output.all_input_nodes for x in tensors_of(node))
    layers = (layer for x in results for layer in wrappers.layers(x))
    return any(internals.is_dead_tensor_wrapper(layer) for layer in layers)


def _calls_a_given_pullback(module: fx.GraphModule) -> bool:
    calls = (node for node in module.graph.nodes if function_name(node) == "_autograd_grad")
    inputs = (x for node in calls for x in internals.tree_leaves(node.args[1]))
    return any(x.op == "placeholder" for x in inputs)


def eager_for_pullbacks(call_backend: Callable[..., object]) -> Callable[..., object]:
    """Decorates OutputGraph.call_user_compiler, the one place where every back end is called."""

    @functools.wraps(call_backend)
    def run(
        output: compiler_internals.OutputGraph,
        module: fx.GraphModule,
        *args: object,
        **kwargs: object,
    ) -> object:
        if not output.export and (_returns_history(module) or _calls_a_given_pullback(module)):
            return module.forward
        return call_backend(output, module, *args, **kwargs)

    return run
