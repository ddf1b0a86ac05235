"""Lets Dynamo trace a recurrent layer, where it would break the graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..core import internals

Function = Callable[..., Any]


def allowing_recurrent_layers(wrap_module: Function) -> Function:
    """VariableBuilder.wrap_module. Under a transform a recurrent layer is one operator."""

    @functools.wraps(wrap_module)
    def run(builder: Any, module: Any) -> Any:
        is_needed = builder.tx.output.root_tx.one_graph or internals.are_transforms_active()
        if not isinstance(module, torch.nn.RNNBase) or not is_needed:
            return wrap_module(builder, module)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap_module(builder, module)

    return run


def restoring_flat_weights(call: Function) -> Function:
    """functional_call. A recurrent layer keeps the weights of its last call, and a graph cannot
    return the wrappers of a transform for that."""

    @functools.wraps(call)
    def run(module: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return call(module, *args, **kwargs)
        layers = [m for m in module.modules() if isinstance(m, torch.nn.RNNBase)]
        if not layers:
            return call(module, *args, **kwargs)
        before = [(layer._flat_weights, layer._flat_weight_refs) for layer in layers]
        result = call(module, *args, **kwargs)
        for layer, (weights, references) in zip(layers, before):  # noqa: B905
            layer._flat_weights, layer._flat_weight_refs = weights, references
        return result

    return run
