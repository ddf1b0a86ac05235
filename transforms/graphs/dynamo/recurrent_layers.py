"""Lets Dynamo trace nn.RNN, nn.GRU and nn.LSTM under a transform, with no graph break."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ...core import internals
from .. import compiler_internals
from ..compiler_internals import RNN_WEIGHT_CACHES


def allowing_recurrent_layers(wrap_module: Callable[..., object]) -> Callable[..., object]:
    """Decorates VariableBuilder.wrap_module, which refuses a recurrent layer.

    Under a transform the layer is one operator, and with fullgraph=True a break is an error.
    Setting `allow_rnn` for good would also make every other compiled layer unroll its time steps.
    """

    @functools.wraps(wrap_module)
    def run(builder: compiler_internals.VariableBuilder, module: torch.nn.Module) -> object:
        is_needed = builder.tx.output.root_tx.one_graph or internals.are_transforms_active()
        if not isinstance(module, torch.nn.RNNBase) or not is_needed:
            return wrap_module(builder, module)
        with compiler_internals.allowing_rnn():
            return wrap_module(builder, module)

    return run


def restoring_flat_weights(call: Callable[..., object]) -> Callable[..., object]:
    """Decorates functional_call, so that it leaves the module's recurrent layers as they were.

    A layer caches the weights of its last call. Dynamo would make those outputs of the graph, which
    fails for the wrappers of a transform that has ended.
    """

    @functools.wraps(call)
    def run(module: torch.nn.Module, *args: object, **kwargs: object) -> object:
        if not torch.compiler.is_dynamo_compiling():
            return call(module, *args, **kwargs)
        layers = [m for m in module.modules() if isinstance(m, torch.nn.RNNBase)]
        if not layers:
            return call(module, *args, **kwargs)
        before = [(m, name, getattr(m, name)) for m in layers for name in RNN_WEIGHT_CACHES]
        result = call(module, *args, **kwargs)
        for layer, name, value in before:
            setattr(layer, name, value)
        return result

    return run
