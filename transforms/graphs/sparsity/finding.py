"""Computes a sparse Jacobian in eager, with a plan that the computation's own tape confirms."""

import contextlib
import inspect
import logging
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from ...core import errors, generators, internals, levels, tracing
from ...core.type_names import Function
from . import patterns, planning, plans, replays
from .patterns import Pattern
from .planning import Planned, Sizes, log
from .plans import Entries, FlatFunction, Plan, Products
from .tapes import Recorder, Tape

#: How many tapes, and how many plans, are kept for one function. Each branch needs its own.
_KEPT = 8
#: A stale plan, a probe in each mode, a plan, and two corrections of it.
_MOST_RUNS = 6


class _Analysis(NamedTuple):
    tape: Tape
    pattern: Pattern
    notes: list[str]
    ignores_no_grad: bool


class Cache:
    """The work of earlier calls. It only saves time, so any function may use any cache."""

    def __init__(self, function: Function | None = None, options: object = None) -> None:
        """Begins with the work for an earlier function with the same code, if there was one."""
        #: In each list the last is the most recent. Threads replace a list, and never change it.
        self.analyses: list[_Analysis] = []
        #: Each plan comes with the pattern of its own computation, which may have fewer entries.
        self.plans: list[tuple[Planned, Pattern]] = []
        #: The plan of which the log has last been told.
        self.reported: Planned | None = None
        self.replayer = replays.Replayer()
        # A function that is made anew for each call, as inside vmap, has the same code each time.
        with contextlib.suppress(TypeError):
            inner = inspect.unwrap(function)  # type: ignore[arg-type]
            caches = _latest.setdefault(getattr(inner, "__code__", inner), {})
            if earlier := caches.get(options):
                self.analyses, self.plans = earlier.analyses, earlier.plans
                self.replayer = earlier.replayer
            caches[options] = self

    def analysis(self, tape: Tape) -> _Analysis:
        found = next((x for x in reversed(self.analyses) if x.tape == tape), None)
        if found is None:
            notes: list[str] = []
            pattern = patterns.find(tape, notes if log.isEnabledFor(logging.INFO) else None)
            found = _Analysis(tape, pattern, notes, patterns.ignores_no_grad(tape))
        self.analyses = [*(x for x in self.analyses if x is not found), found][-_KEPT:]
        return found

    def last_plan(self, primals: Sequence[Tensor]) -> tuple[Planned, Pattern] | None:
        sizes = Sizes.of((), primals)[1:]
        return next((x for x in reversed(self.plans) if x[0].sizes[1:] == sizes), None)

    def plan(self, pattern: Pattern, sizes: Sizes, modes: set[str]) -> Planned:
        for old, _ in reversed(self.plans):
            if old.sizes == sizes and _modes_of(old.plan) <= modes and old.pattern.equals(pattern):
                return old
        return planning.make_plan(pattern, sizes, modes)

    def keep(self, planned: Planned, own_pattern: Pattern) -> None:
        others = (x for x in self.plans if x[0] is not planned)
        self.plans = [*others, (planned, own_pattern)][-_KEPT:]


#: By a function's code, or by a callable object: the latest cache for each choice of options.
_latest: WeakKeyDictionary[object, dict[object, Cache]] = WeakKeyDictionary()


def _modes_of(plan: Plan) -> set[str]:
    return {mode for mode, count in (("forward", plan.forward), ("reverse", plan.reverse)) if count}


class _Search:
    """Chooses the plan of each run of one call, until a run confirms its plan."""

    def __init__(self, cache: Cache, primals: Sequence[Tensor]) -> None:
        self.cache = cache
        self.modes = {"forward", "reverse"}
        self.notes: list[str] = []
        #: The plan to run, or None for a probe. `old_pattern` is set if it is an earlier call's.
        self.planned, self.old_pattern = cache.last_plan(primals) or (None, None)

    def plan(self) -> Plan:
        return self.planned.plan if self.planned else plans.PROBES[min(self.modes)]

    def give_up(self, mode: str) -> bool:
        """Starts again without that mode. Returns False if there is no other."""
        if self.modes == {mode}:
            return False
        self.modes -= {mode}
        self.planned = self.old_pattern = None
        return True

    def confirms(self, tape: Tape, sizes: Sizes) -> Planned | None:
        """Returns the plan if it was right for this run. Otherwise chooses the next."""
        analysis, last, old_pattern = self.cache.analysis(tape), self.planned, self.old_pattern
        if analysis.ignores_no_grad and self.give_up("forward"):
            return None
        pattern, self.old_pattern = analysis.pattern, None
        fits = last is not None and last.sizes == sizes
        if (
            last
            and (pattern.equals(old_pattern) if old_pattern else last.pattern.covers(pattern))
            and fits
        ):
            last.notes = analysis.notes or self.notes
            self.cache.keep(last, pattern)
            return last

        if last and last.plan.reverse and old_pattern:
            # Starting as a first call does makes the pattern the same, whatever came before.
            self.planned = None
            return None
        if last and fits and not old_pattern:
            # A rule for a backward operator may be coarser than that for the forward one.
            is_coarse = len(pattern.rows) > 2 * len(last.pattern.rows)
            if is_coarse and last.plan.reverse and self.give_up("reverse"):
                pattern = last.pattern
            else:
                pattern = pattern.joined(last.pattern)
        self.planned, self.notes = self.cache.plan(pattern, sizes, self.modes), analysis.notes
        return None


def _confirmed(f: FlatFunction, primals: Sequence[Tensor], cache: Cache) -> tuple[Products, Plan]:
    """Runs the function until a run confirms its plan."""
    search, states = _Search(cache, primals), generators.default_states(primals)
    wants_lines = log.isEnabledFor(logging.INFO)
    for _ in range(_MOST_RUNS):
        plan, recorder = search.plan(), Recorder(wants_lines)
        recorder.vary(primals)
        try:
            with recorder:
                found = plans.products(f, primals, plan, recorder)
        except RuntimeError:
            # Some functions have only one mode. An error of the function's own will come again.
            if not search.give_up("reverse" if plan.reverse else "forward"):
                raise
        else:
            with planning.aside():
                planned = search.confirms(recorder.tape, Sizes.of(found.results, primals))
            if planned:
                if wants_lines and planned is not cache.reported:
                    cache.reported = planned
                    planned.report()
                return found, plan
        with planning.aside():
            recorder.undo_writes()
        generators.set_states(states)
    raise errors.refusal(
        "The pattern of this Jacobian changes each time that the function runs. Finding a pattern "
        "takes several runs, so choose random or changing indices outside the function."
    )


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
        own = cache or Cache()
        # The log is told of a plan by the general way.
        is_told = own.reported or not log.isEnabledFor(logging.INFO)
        quick = is_told and own.replayer.entries(
            f, primals, lambda g: _confirmed(g, primals, own)[1]
        )
        if quick:
            return quick
        found, plan = _confirmed(f, primals, own)
        return plans.entries(found, primals, plan)
    finally:
        internals.set_eval_frame(dynamo)
