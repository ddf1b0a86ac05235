"""Keeps clipped_grad's guard against leaks in force while Dynamo traces the loss.

Dynamo runs each operator on fake tensors, under the real levels, so the guard sees the same writes
as in eager. A graph that has been traced once needs no guard when it runs.
"""

import weakref

from ...core import levels, tracing, wrappers
from ...runs import private_calls
from .. import compiler_internals


class _TracedCall(private_calls.PrivateCall):
    def __init__(self) -> None:
        super().__init__(levels.depth() - 1)
        self.translator = weakref.ref(compiler_internals.current_translator())

    def is_running(self) -> bool:
        """A trace that fails never comes to `end`."""
        now = compiler_internals.current_translator()
        return now is not None and now is self.translator()

    def layer(self) -> private_calls.Layer | None:
        found = compiler_internals.innermost_traced_module()
        return private_calls.Layer(*found) if found else None


@tracing.run_while_tracing
def begin() -> None:
    private_calls.set_current(_TracedCall())


@tracing.run_while_tracing
def end() -> None:
    """Breaks the graph if the loss has stored a mapped tensor. Eager code knows what to do then."""
    private_calls.set_current(None)
    for source, value in compiler_internals.tensors_stored_outside():
        if levels.depth() - 1 in wrappers.mapping_levels(value):
            raise compiler_internals.graph_break_class()(
                f"clipped_grad: the loss writes sample data into {source}, which outlives the "
                "call. Turn that update off, or return the values as aux."
            )
