"""Ends the transforms and modes that a graph of Dynamo's has begun, if running it raises.

A back end runs the graph to trace it. Each call runs it too, with backend="eager" or where one of
our hooks skips the back end.

The graph has a call for each entry and exit of a `with` block, and an error skips the exits. Every
later jvp in the process would then fail, or `no_grad` or autocast would stay on.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import fx

from .. import compiler_internals
from ..nodes import function_name

_ENTRIES = {
    "_enter_autocast",
    "_enter_dual_level",
    "_set_grad_enabled",
    *(f"_{x}_increment_nesting" for x in ("grad", "jvp", "vmap")),
}


def _autocast_depth() -> int:
    """torch tells the number of open autocast blocks only as it changes that number."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextlib.contextmanager
def _unwinding_autocast(devices: Iterable[str]) -> Iterator[None]:
    before = [(x, torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in devices]
    depth, had_cache = _autocast_depth(), torch.is_autocast_cache_enabled()
    try:
        yield
    except BaseException:
        for device, was_enabled, dtype in before:
            torch.set_autocast_enabled(device, was_enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(had_cache)
        while _autocast_depth() > depth:
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        raise


def unwinding_after_errors(call_backend: Callable[..., object]) -> Callable[..., object]:
    """Decorates OutputGraph.call_user_compiler, last, so as to see what our other hooks return."""

    @functools.wraps(call_backend)
    def run(
        output: compiler_internals.OutputGraph,
        module: fx.GraphModule,
        *args: object,
        **kwargs: object,
    ) -> object:
        entries = [node for node in module.graph.nodes if function_name(node) in _ENTRIES]
        if not entries:
            return call_backend(output, module, *args, **kwargs)
        with compiler_internals.unwinding_transforms():
            compiled = call_backend(output, module, *args, **kwargs)
        if getattr(compiled, "__self__", compiled) is not module:
            return compiled
        devices = {str(x.args[0]) for x in entries if function_name(x) == "_enter_autocast"}

        def run_graph(*inputs: object) -> object:
            with compiler_internals.unwinding_transforms(), _unwinding_autocast(devices):
                return module.forward(*inputs)

        return run_graph

    return run
