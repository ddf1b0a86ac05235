"""Computes a sparse Jacobian in eager, with the plan that belongs to this very call's tape."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...core import errors, internals, levels, tracing
from ...core.type_names import Function
from . import patterns, planning, plans, replays
from .patterns import Finding
from .planning import Planned, Sizes, log
from .plans import Entries, FlatFunction, Plan, Run
from .tapes import Recorder, Tape

T = TypeVar("T")

#: How many tapes are kept for one function. Each branch and each shape has its own.
_KEPT = 8


class _Known(NamedTuple):
    tape: Tape
    finding: Finding
    planned: Planned


class Cache:
    """The work of earlier calls. It only saves time, so any function may use any cache."""

    def __init__(self, function: Function | None = None, options: object = None) -> None:
        """Begins with the work for an earlier function with the same code, if there was one."""
        #: The last is the most recent. Threads replace the list, and never change it.
        self.known: list[_Known] = []
        #: The plan of which the log has last been told.
        self.reported: Planned | None = None
        self.replayer = replays.Replayer()
        # A function that is made anew for each call, as inside vmap, has the same code each time.
        with contextlib.suppress(TypeError):
            inner = inspect.unwrap(function)  # type: ignore[arg-type]
            caches = _latest.setdefault(getattr(inner, "__code__", inner), {})
            if earlier := caches.get(options):
                self.known, self.replayer = earlier.known, earlier.replayer
            caches[options] = self

    def _keep(self, known: _Known, instead_of: _Known | None) -> _Known:
        self.known = [*(x for x in self.known if x is not instead_of), known][-_KEPT:]
        return known

    def look_up(self, tape: Tape, sizes: Sizes) -> _Known:
        alike = [x for x in reversed(self.known) if x.planned.sizes == sizes]
        if old := next((x for x in alike if x.tape == tape), None):
            return self._keep(old, old)
        finding = patterns.find(tape, log.isEnabledFor(logging.INFO))
        for old in alike:
            is_usable = finding.can_transpose or not old.planned.plan.forward
            if is_usable and old.finding.pattern.equals(finding.pattern):
                return self._keep(_Known(tape, finding, old.planned), None)
        planned = planning.make_plan(finding.pattern, sizes, finding.can_transpose)
        return self._keep(_Known(tape, finding, planned), None)

    def without_forward_mode(self, old: _Known) -> _Known:
        planned = planning.make_plan(old.finding.pattern, old.planned.sizes, False)
        return self._keep(old._replace(planned=planned), old)


#: By a function's code, or by a callable object: the latest cache for each choice of options.
_latest: WeakKeyDictionary[object, dict[object, Cache]] = WeakKeyDictionary()


def _recorded(recorder: Recorder, primals: Sequence[Tensor], call: Callable[[], T]) -> T:
    recorder.vary(primals)
    with recorder:
        return call()


def _entries(run: Run, recorder: Recorder, cache: Cache) -> tuple[Entries, Plan]:
    cotangents = run.ones()
    # A custom backward may read its cotangent by `tolist`, which calls no operator. Our handler
    # shows that to the recorder, but runs only inside a transform, so this starts an idle one.
    with recorder, internals.vmap_level(1, "same"):
        recorder.begin(cotangents)
        recorder.end(run.probe(cotangents))
    cache.replayer.is_ruled_out |= recorder.tape.has_python_backward
    with planning.aside():
        known = cache.look_up(recorder.tape, Sizes.of(run.results, run.primals))
    try:
        found = plans.entries(run, known.planned.plan)
    except RuntimeError:
        # A few backward operators have no derivative, and so cannot be transposed.
        if not known.planned.plan.forward:
            raise
        with planning.aside():
            known = cache.without_forward_mode(known)
        found = plans.entries(run, known.planned.plan)
    if log.isEnabledFor(logging.INFO) and known.planned is not cache.reported:
        cache.reported = known.planned
        known.planned.report(known.finding)
    return found, known.planned.plan


def _general(f: FlatFunction, primals: Sequence[Tensor], cache: Cache) -> tuple[Entries, Plan]:
    recorder = Recorder(log.isEnabledFor(logging.INFO))
    run = _recorded(recorder, primals, lambda: Run(f, primals, torch.func.vjp))
    return _entries(run, recorder, cache)


def _evaluate(f: FlatFunction, primals: Sequence[Tensor], cache: Cache) -> Entries:
    replayer, wants_lines = cache.replayer, log.isEnabledFor(logging.INFO)
    # The log is told of a plan by the general way.
    if (wants_lines and not cache.reported) or not replayer.is_due(primals):
        return _general(f, primals, cache)[0]
    trace, recorder = replayer.trace, Recorder(wants_lines)
    if trace is None:
        watched = _recorded(recorder, primals, lambda: replays.Watched(f, primals, False))
    else:
        # If the function has changed, the recorder has missed which indices depend on the point.
        # It then takes this call's values for them, which is right for this call.
        watched = replays.Watched(f, primals, is_checked=True)
        if trace.applies_to(watched):
            return trace.entries(watched)
    found = watched.without_own_history(_entries(watched.run, recorder, cache)[0])
    replayer.learn_from(watched, lambda program: _general(program, primals, cache)[1])
    return found


def evaluate(f: FlatFunction, primals: Sequence[Tensor], cache: Cache | None) -> Entries:
    """Returns the entries of the Jacobian of `f`. Under Dynamo, `compiling` takes this call."""
    # After a graph break Dynamo would compile the frames below this one.
    dynamo = internals.set_eval_frame(None)
    try:
        if tracing.is_traced() or not all(map(tracing.has_values, primals)):
            raise errors.refusal(
                "A sparse Jacobian needs the values of indices, which make_fx, non-strict export "
                "and fake or meta tensors do not have. Use torch.compile, or call it in eager."
            )
        if any(level.kind == levels.FUNCTIONALIZE for level in levels.stack()):
            raise errors.refusal("A sparse Jacobian cannot be taken under functionalize.")
        if not torch.is_inference_mode_enabled():
            return _evaluate(f, primals, cache or Cache())
        with torch.inference_mode(False), torch.no_grad():
            return _evaluate(f, [x.clone() for x in primals], cache or Cache())
    finally:
        internals.set_eval_frame(dynamo)
