"""Makes transforms work on the custom operators that were defined before the import.

A later operator gets its autograd kernel from the hooked `make_autograd_impl`. The kernel of an
earlier one is already in the dispatcher, so it is made again and registered over the first.

`torch.library.get_kernel` cannot supply the first. Under a dispatch mode, such as FakeTensorMode, a
Python kernel is looked up by its operator and key, so the first would call ours without end.
"""

import functools
import inspect
import warnings
from collections import defaultdict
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


def _formulas() -> dict[str, list[tuple[OpOverload, InfoProtocol]]]:
    """Returns, by an operator's name, it and each backward that it was given, oldest first.

    torch lists these nowhere, but makes an autograd.Function for each, whose forward holds both.
    """
    found = defaultdict(list)
    for function in torch.autograd.Function.__subclasses__():
        if not function.__name__.startswith("GeneratedBackwardFor_"):
            continue
        held = inspect.getclosurevars(function.forward).nonlocals
        # An operator that takes a list of tensors has one more wrapper.
        if "orig_forward" in held:
            held = inspect.getclosurevars(held["orig_forward"]).nonlocals
        found[held["op"].name()].append((held["op"], held["info"]))
    return found


def _has_only_generated_kernels(name: str, generated: int) -> bool:
    """Returns False if the operator is gone, or if somebody has written its autograd kernel."""
    # A deleted operator leaves its Function behind until a garbage collection.
    if not torch._C._dispatch_has_kernel(name):
        return False
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Autograd"):
        return False
    return torch._C._dispatch_dump(name).count("\nAutograd[alias]") <= generated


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
    for name, formulas in _formulas().items():
        if _has_only_generated_kernels(name, len(formulas)):
            op, info = formulas[-1]
            kernel = for_every_mode(op, info, autograd.make_autograd_impl(op, info))
            steps.append(functools.partial(_register, op, info, kernel))

    def register_all() -> None:
        for step in steps:
            step()

    return register_all
