"""TorchScript under transforms.

Once it has optimised a function it records one autograd node for a whole subgraph, and fuses
kernels, and no level sees either. So transforms run a copy that is never optimised.
"""

from typing import Any

import torch

from ..core import internals


def call(stock: Any, scripted: Any, *args: Any, **kwargs: Any) -> Any:
    """ScriptFunction.__call__ and ScriptMethod.__call__."""
    known = vars(scripted)
    if "_is_unoptimised" in known:
        return stock(scripted, *args, **kwargs)
    if "_unoptimised" not in known:
        copy = internals.create_script_function(scripted.name, scripted.inlined_graph.copy())
        # Marks the copy, so that calling it makes no further copy.
        vars(copy)["_is_unoptimised"] = True
        known["_unoptimised"] = copy
    values = [scripted.owner] if isinstance(scripted, torch.ScriptMethod) else []
    values += args
    rest = scripted.schema.arguments[len(values) :]
    if kwargs.keys() - {a.name for a in rest} or not all(
        a.name in kwargs or a.has_default_value() for a in rest
    ):
        return stock(scripted, *args, **kwargs)  # It says what is wrong with them.
    values += [kwargs.get(a.name, a.default_value) for a in rest]
    with torch.jit.optimized_execution(False):
        return known["_unoptimised"](*values)
