"""TorchScript under transforms.

Once it has optimised a function it records one autograd node for a whole subgraph, and fuses
kernels, and no level sees either. So transforms run a copy that is never optimised.
"""

from typing import Any

import torch


def call(stock: Any, scripted: Any, *args: Any, **kwargs: Any) -> Any:
    """ScriptFunction.__call__ and ScriptMethod.__call__."""
    if vars(scripted).get("_unoptimised", False) is None:
        return stock(scripted, *args, **kwargs)
    if "_unoptimised" not in vars(scripted):
        graph = scripted.inlined_graph.copy()
        scripted._unoptimised = torch._C._create_function_from_graph(scripted.name, graph)
        scripted._unoptimised._unoptimised = None  # It is its own.
    values = [scripted.owner] if isinstance(scripted, torch._C.ScriptMethod) else []
    values += args
    rest = scripted.schema.arguments[len(values) :]
    if kwargs.keys() - {a.name for a in rest} or not all(
        a.name in kwargs or a.has_default_value() for a in rest
    ):
        return stock(scripted, *args, **kwargs)  # It says what is wrong with them.
    values += [kwargs.get(a.name, a.default_value) for a in rest]
    with torch.jit._fuser.optimized_execution(False):
        return scripted._unoptimised(*values)
