"""Ends the transforms that a graph of Dynamo's has begun, if it raises while it runs uncompiled.

The graph has a call for each entry and exit of a `with` block, and an error skips the exits. Every
later jvp in the process would then fail, and so would `checkpoint`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import fx

from .. import compiler_internals
from ..nodes import function_name

_ENTRIES = {"_enter_dual_level", *(f"_{x}_increment_nesting" for x in ("grad", "jvp", "vmap"))}


def unwinding_after_errors(call_backend: Callable[..., object]) -> Callable[..., object]:
    """Decorates OutputGraph.call_user_compiler, outside the hooks that keep a graph uncompiled."""

    @functools.wraps(call_backend)
    def run(
        output: compiler_internals.OutputGraph,
        module: fx.GraphModule,
        *args: object,
        **kwargs: object,
    ) -> object:
        compiled = call_backend(output, module, *args, **kwargs)
        is_uncompiled = getattr(compiled, "__self__", compiled) is module
        if not is_uncompiled or _ENTRIES.isdisjoint(map(function_name, module.graph.nodes)):
            return compiled

        def run_graph(*inputs: object) -> object:
            with compiler_internals.unwinding_transforms():
                return module.forward(*inputs)

        return run_graph

    return run
