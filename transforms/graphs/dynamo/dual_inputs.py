"""Runs a graph eagerly inside forward_ad.dual_level, since compiled code would drop tangents."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import fx

from ...core import internals
from .. import compiler_internals


def eager_for_duals(call_backend: Callable[..., object]) -> Callable[..., object]:
    """Decorates OutputGraph.call_user_compiler, the one place where every back end is called."""

    @functools.wraps(call_backend)
    def run(
        output: compiler_internals.OutputGraph,
        module: fx.GraphModule,
        *args: object,
        **kwargs: object,
    ) -> object:
        if not output.export:
            compiler_internals.guard_dual_level()
            # In newer releases that guard is on the level at which the frame began.
            level = getattr(output, "dual_level", None)
            if internals.has_dual_level() if level is None else level >= 0:
                return module.forward
        return call_backend(output, module, *args, **kwargs)

    return run
