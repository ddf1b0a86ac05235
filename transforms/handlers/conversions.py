"""Module.to, float, cuda and their relatives, called in a forward under a transform.

They convert each parameter by assigning its `.data`, which a transform cannot follow. So a weight
that a transform has wrapped is replaced by its converted copy, through which derivatives pass. The
module's own weights are converted for good, as in eager code.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..autograd import given_weights
from ..core import internals, levels, tracing, wrappers

Module = torch.nn.Module
Convert = Callable[[Tensor], Tensor]


def convert(
    stock: Callable[..., Module], module: Module, fn: Convert, recurse: bool = True
) -> Module:
    """Handles Module._apply, through which all those methods go."""
    if tracing.is_being_compiled():
        return stock(module, fn, recurse)
    for child in module.children() if recurse else ():
        internals.convert_module(child, fn)
    parameters = internals.parameters_of(module)
    wrapped = [
        (table, name, x)
        for table in (parameters, internals.buffers_of(module))
        for name, x in table.items()
        if x is not None and internals.is_functorch_wrapped_tensor(x)
    ]
    # Stock skips an entry that is None.
    blanks = [(table, name, None) for table, name, _ in wrapped]
    with given_weights.replaced(blanks), levels.outside():
        stock(module, fn, False)
    # A weight that is converted under no_grad is trained all the same.
    with torch.enable_grad(), internals.fwd_grad_mode(True):
        for table, name, x in wrapped:
            converted = fn(wrappers.without_dead(x))
            if table is parameters and converted is not x:
                given_weights.note_conversion(x, converted)
            table[name] = converted
    return module
