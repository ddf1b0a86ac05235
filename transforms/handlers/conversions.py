"""A module's parameters that are made or converted in a forward under a transform.

Module.to and its kin convert a parameter by assigning its `.data`, which a transform cannot follow.
So a weight that a transform has wrapped is replaced by its converted copy, through which
derivatives pass. The module's own weights are converted for good, as in eager code.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..autograd import given_weights
from ..core import internals, levels, rebinding, tracing, wrappers
from ..core.type_names import Function

Module = torch.nn.Module
Convert = Callable[[Tensor], Tensor]

#: For a weight that a graph still holds: its replacements, by dtype and device.
_successors = WeakIdKeyDictionary()


def _as_parameter(old: Tensor, value: Tensor) -> Tensor:
    """Returns a leaf with that value: the old object if possible, which an optimizer may hold."""
    new = torch.nn.Parameter(value.detach(), old.requires_grad)
    if not rebinding.can_rebind(old):
        # A weight that is tied comes here once for each of its names.
        known: dict[object, Tensor] = _successors.setdefault(old, {})
        return known.setdefault((new.dtype, new.device), new)
    rebinding.rebind(old, new)
    return old


def register_parameter(stock: Function, module: Module, name: str, param: Tensor | None) -> None:
    """Handles Module.register_parameter, for a layer that is built in a forward and kept.

    Its weight is a leaf only in the wrapper of a grad or a jvp, and would get no gradient later.
    """
    stock(module, name, param)
    alive = weakref.ref(module)

    def unwrap() -> None:
        table = internals.parameters_of(owner) if (owner := alive()) is not None else {}
        x = table.get(name)
        if x is not None and internals.is_dead_tensor_wrapper(x) and not wrappers.mapping_levels(x):
            table[name] = _as_parameter(x, wrappers.plain(x))

    if param is not None and internals.is_gradtrackingtensor(param):
        levels.at_exit(1, unwrap)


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
            if isinstance(x, torch.nn.Parameter) and converted is not x:
                # A layer that the function has made trains its own weights, which stay leaves.
                converted = _as_parameter(x, converted)
            elif table is parameters and converted is not x:
                given_weights.note_conversion(x, converted)
            table[name] = converted
    return module
