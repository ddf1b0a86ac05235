"""Makes transforms work on the custom operators that were defined before the import.

A later operator gets its autograd kernel from the hooked `make_autograd_impl`. The kernel of an
earlier one is already in the dispatcher, so another is registered over it.
"""

import functools
import inspect
import warnings
from collections.abc import Callable

import torch
from torch._library import autograd
from torch._library.autograd import InfoProtocol
from torch._ops import OpOverload
from torch.library import Library

from ._targets import Target
from .transforms.autograd.custom_operators import for_every_mode

TARGET = "torch._library.autograd:make_autograd_impl"

#: A kernel stays registered for as long as its library lives.
_libraries: list[Library] = []


def _formulas() -> dict[str, tuple[OpOverload, InfoProtocol]]:
    """Returns each operator and the backward that was registered last for it, by its name.

    torch lists these nowhere, but makes an autograd.Function for each, whose forward holds both.
    """
    found = {}
    for function in torch.autograd.Function.__subclasses__():
        if not function.__name__.startswith("GeneratedBackwardFor_"):
            continue
        held = inspect.getclosurevars(function.forward).nonlocals
        # An operator that takes a list of tensors has one more wrapper.
        if "orig_forward" in held:
            held = inspect.getclosurevars(held["orig_forward"]).nonlocals
        found[held["op"].name()] = held["op"], held["info"]
    return found


def _is_still_registered(name: str) -> bool:
    """An operator that has been deleted leaves its Function behind until a garbage collection."""
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "Autograd"
    )


def _register(op: OpOverload, info: InfoProtocol, kernel: Callable[..., object]) -> None:
    # In the library of a `custom_op`, our kernel is removed when the operator is defined again.
    library = getattr(info, "_lib", None) or Library(op.namespace, "IMPL")
    _libraries.append(library)
    # Otherwise this override would use up the one warning that the dispatcher gives per process.
    warned_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(action="ignore"):
            # Library.impl cannot override a kernel in torch 2.6.
            library.m.impl(op.name(), "Autograd", kernel, True)  # type: ignore[union-attr]
    finally:
        torch.set_warn_always(warned_always)


def prepare(_: Target) -> Callable[[], None]:
    """Returns the step that registers the kernels."""
    steps = []
    for name, (op, info) in _formulas().items():
        if not _is_still_registered(name):
            continue
        if hasattr(torch.library, "get_kernel"):
            # It takes no alias key. The key of the rare back ends has no kernel but the alias's.
            stock = torch.library.get_kernel(op, "AutogradOther").call_boxed
        else:
            stock = autograd.make_autograd_impl(op, info)
        steps.append(functools.partial(_register, op, info, for_every_mode(op, info, stock)))

    def register_all() -> None:
        for step in steps:
            step()

    return register_all
