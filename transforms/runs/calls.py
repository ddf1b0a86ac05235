"""Calls the user's function for one run, inside the vmap's level."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..core import internals, levels, subclasses, wrappers
from . import draws, joining, overwrites, writes
from .answers import Question
from .run import Group, Run

#: After so many runs that have missed a question, the function is taken to skip it for good.
_MOST_MISSES = 4


@functools.cache
def _listen() -> None:
    """Defines the operator for C++'s events. torch imports vmap too early to do that on import."""
    importlib.import_module(".events", __package__)


def _with_shadows(tensor: Tensor) -> Tensor:
    found = wrappers.shadow_or_self(tensor)
    if not subclasses.is_subclass(tensor):
        return found
    return subclasses.Identity.of(tensor).with_tensors(_with_shadows).given_to(found)


class _Skipped(set[Question]):
    """Of a first run: the questions that the function has asked once, and never asks again."""


def _check_that_it_has_parted(run: Run, group: Group) -> None:
    """A later run should come to the question at which its samples have parted from the others.

    If it does not, either a flag now skips that question, as it would in a loop, or a coin does.
    Only the coin will let a further run come to it.
    """
    if not group.parting or not (question := group.parting.question):
        return
    if question in run.answers:
        if group.misses:
            run.stray(group.parting.line)
    elif group.misses == _MOST_MISSES:
        run.call().part(_Skipped).add(question)
    elif question not in run.call().part(_Skipped):
        run.run_again(group._replace(misses=group.misses + 1))


class Runner:
    """Stands for the user's function, as the argument of the code that starts a level."""

    #: What the function has returned, if other runs are to follow or have gone before.
    result: joining.Result | None = None
    #: And what it has done with shared tensors, even if it has raised.
    use: overwrites.Use | None = None

    def __init__(self, func: Callable[..., Any], run: Run) -> None:
        self.func, self.run = func, run

    @property
    def __name__(self) -> str:
        """vmap's errors name the function."""
        return str(internals.function_name(self.func))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _listen()
        run = self.run
        run.level = internals.current_level()
        state = levels.state(run.level)
        state.run = run
        try:
            if run.group and run.group.has_parents_batch:
                run.set_members(run.group.places)
            if run.group and writes.Writes in run.call().parts:
                writes.before_later_run(run)
            returned = self.func(*args, **kwargs)
            return self._finish(returned) if run.is_eventful else returned
        finally:
            state.run = None
            if run.waiting or run.group:
                self.use = overwrites.Use.of(run)
            if run.has_draws or run.has_shadows or run.has_copies or run.members:
                wrappers.runs_with_shadows.discard(run)
                may_repeat = run.has_draws and bool(self.use and self.use.again)
                is_needed = may_repeat or draws.may_be_needed(run)
                kept = internals.call_run_operator("end_run", run.level, is_needed)
                if is_needed:
                    draws.collect(run, *kept)

    def _finish(self, returned: Any) -> Any:
        run = self.run
        if run.has_shadows:
            returned = internals.tree_map_only(Tensor, _with_shadows, returned)
        if not run.waiting and not run.group:
            return returned
        if run.group and run.group.is_checked:
            _check_that_it_has_parted(run, run.group)
            if run.has_draws:
                draws.check_all_inherited(run)
        self.result = joining.Result(returned, run.level, run.rows, run.members)
        if not run.group:
            self.result.find_own_memory()
        if run.members is not None and (run.must_repeat or self._may_be_differentiated()):
            # A rider's gradient is zero, but on its way back that may meet an infinity.
            run.repeat_for_members()
        return returned

    def _may_be_differentiated(self) -> bool:
        written = self.run.part(writes.Writes).mapped.values()
        has_graph = any(wrappers.is_recorded(w.target) and w.grad_mode for w in written)
        return has_graph or bool(self.result and self.result.may_be_differentiated())
