"""A module's parameters that are made or converted in a forward under a transform.

Module.to and its kin convert a parameter by assigning its `.data`, which a transform cannot follow.
So a weight that a transform has wrapped is replaced by its converted copy, through which
derivatives pass. The module's own weights are converted for good, as in eager code.

The weights of a layer that is built under grad or jvp are leaves only at that level. They become
ordinary ones when it ends. The levels outside have recorded nothing of their use until then, so a
backward pass that would need that raises.
"""

import functools
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..autograd import given_weights
from ..core import errors, internals, levels, rebinding, tracing, wrappers
from ..core.type_names import Function

Module = torch.nn.Module
Convert = Callable[[Tensor], Tensor]


def _make_leaf(weight: Tensor, value: Tensor) -> None:
    """Makes a parameter stand for a new leaf. It stays the object that an optimizer may hold."""
    # Autocast's cache refers to weights in a way that forbids the swap.
    torch.clear_autocast_cache()
    rebinding.rebind(weight, torch.nn.Parameter(value.detach(), weight.requires_grad))


class _Built:
    """The parameters that have been registered during one level."""

    def __init__(self) -> None:
        self.names: list[tuple[weakref.ref[Module], str]] = []
        #: After the level: the trainable weights of the layers that are kept, and those layers.
        self.kept: list[tuple[weakref.ref[Module], Tensor]] = []

    @classmethod
    def note(cls, module: Module, name: str, weight: Tensor) -> None:
        if not internals.is_gradtrackingtensor(weight):
            return
        state = levels.state(max(internals.maybe_get_level(weight), 1))
        if not (built := state.part(cls)).names:
            state.exits.append(built.unwrap)
            state.finishers.append(built.guard)
        built.names.append((weakref.ref(module), name))

    def unwrap(self) -> None:
        for alive, name in self.names:
            if (module := alive()) is None:
                continue
            x = internals.parameters_of(module).get(name)
            if x is None or not internals.is_dead_tensor_wrapper(x) or wrappers.mapping_levels(x):
                continue
            gradient = x.grad if x.is_leaf else None
            _make_leaf(x, wrappers.without_dead(x))
            if gradient is not None and not wrappers.mapping_levels(gradient):
                x.grad = gradient.detach()
            if x.requires_grad and x.layout == torch.strided and not x.is_meta:
                self.kept.append((alive, x))
            # Inside another grad or jvp, the weight is now a leaf of that level.
            self.note(module, name, x)

    def guard(self, result: Any) -> Any:
        """Returns the transform's result, which raises if it is differentiated in a kept weight."""
        if not self.kept or not torch.is_grad_enabled():
            return result
        layers = [alive for alive, _ in self.kept]

        def refuse(_: Tensor) -> None:
            # A layer that the function has dropped may only be waiting for the garbage collector.
            gc.collect()
            if kept := [module for alive in layers if (module := alive()) is not None]:
                raise errors.refusal(
                    f"A {type(kept[0]).__name__} was built inside grad, vjp or jvp, so its weights "
                    "cannot get a gradient through the results of that same call. Build or copy it "
                    "beforehand, for example by calling the model once, or detach() the results."
                )

        zero = torch.stack([x.flatten()[:0].sum().real.float().cpu() for _, x in self.kept]).sum()
        zero.register_hook(refuse)
        return _depending_on(zero, result)


def _depending_on(zero: Tensor, result: Any) -> Any:
    """Returns the same values, computed from `zero`. So does a pullback among them."""

    def changed(y: Any) -> Any:
        if isinstance(y, types.FunctionType):
            return functools.wraps(y)(lambda *args, **kw: _depending_on(zero, y(*args, **kw)))
        # Subtraction leaves the sign of a zero alone.
        is_dense = wrappers.is_inexact(y) and y.layout == torch.strided
        return y - zero.to(y.dtype) if is_dense else y

    return internals.tree_map(changed, result)


def register_parameter(stock: Function, module: Module, name: str, param: Tensor | None) -> None:
    """Handles Module.register_parameter, for a layer that is built in a forward and kept."""
    stock(module, name, param)
    if param is not None:
        _Built.note(module, name, param)


def set_state(stock: Function, module: Module, state: dict[str, Any]) -> None:
    """Handles Module.__setstate__, through which a deep copy of a layer gets its parameters."""
    stock(module, state)
    for name, param in internals.parameters_of(module).items():
        if isinstance(param, torch.nn.Parameter):
            _Built.note(module, name, param)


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
                _make_leaf(x, converted)
                converted = x
            elif table is parameters and converted is not x:
                given_weights.note_conversion(x, converted)
            table[name] = converted
    return module
