"""Runs TorchScript functions and methods under transforms.

Once TorchScript has optimised a function, it fuses kernels and records one autograd node for a
whole subgraph. A transform would see neither, so it runs a copy that is never optimised.
"""

from typing import Any

import torch

from ..core import internals
from ..core.type_names import Function


def call(stock: Function, scripted: Any, *args: object, **kwargs: object) -> Any:
    """Handles ScriptFunction.__call__ and ScriptMethod.__call__."""
    known = vars(scripted)
    if "_is_unoptimised" in known:
        return stock(scripted, *args, **kwargs)
    if "_unoptimised" not in known:
        copy = internals.create_script_function(scripted.name, scripted.inlined_graph.copy())
        # Marks the copy, so that calling it makes no further copy.
        vars(copy)["_is_unoptimised"] = True
        known["_unoptimised"] = copy
    values: list[object] = [scripted.owner] if isinstance(scripted, torch.ScriptMethod) else []
    values += args
    rest = scripted.schema.arguments[len(values) :]
    if kwargs.keys() - {a.name for a in rest} or not all(
        a.name in kwargs or a.has_default_value() for a in rest
    ):
        return stock(scripted, *args, **kwargs)  # It raises for those arguments.
    values += [kwargs.get(a.name, a.default_value) for a in rest]
    with internals.optimized_execution(False):
        return known["_unoptimised"](*values)
