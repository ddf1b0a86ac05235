"""Runs a vmap's function again: with more of its tensors mapped, or on each group that agrees."""

import contextlib
import functools
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels
from ..core.generators import set_states
from ..core.memory import memory_of
from . import joining
from .draws import Draws
from .vmap_runs import Needs, Run, Write, is_nearly_a_loop

Function = Callable[..., Any]

#: From this size of a sample's results, computing a few samples twice costs less than copying all.
_LARGE_RESULT_BYTES = 1 << 18
_REMEMBERED_FUNCTIONS = 256

#: By a function's code, and then by that of the functions which it captures.
_remembered: dict[object, dict[object, Needs]] = {}
#: By file, the warnings that Python's filters have seen.
_registries: dict[str, Any] = {}


def _code(f: Any) -> CodeType | type:
    for _ in range(16):
        if type(f) is functools.partial:
            f = f.func
        elif hasattr(f, "__code__") and hasattr(f, "__wrapped__"):
            f = f.__wrapped__
        else:
            break
    return getattr(f, "__code__", type(f))


def _captured(f: Any, depth: int = 3) -> tuple[object, ...]:
    """Tells apart the functions that one helper, such as jacfwd's, runs for different callers."""
    found: list[object] = []
    for cell in (depth and getattr(f, "__closure__", None)) or ():
        with contextlib.suppress(ValueError):
            if callable(inner := cell.cell_contents):
                found += _code(inner), *_captured(inner, depth - 1)
    return tuple(found)


class _Warned(threading.local):
    #: None, unless a call is under way that may split several times.
    lines: set[tuple[str, int]] | None = None


_warned = _Warned()


@contextlib.contextmanager
def _warning_once() -> Iterator[set[tuple[str, int]]]:
    outer = _warned.lines
    _warned.lines = set() if outer is None else outer
    try:
        yield _warned.lines
    finally:
        _warned.lines = outer


def over_all_chunks(chunked_vmap: Function) -> Function:
    @functools.wraps(chunked_vmap)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return chunked_vmap(*args, **kwargs)
        with _warning_once():
            return chunked_vmap(*args, **kwargs)

    return run


class Call:
    """A vmap whose first run was given up."""

    def __init__(self, flat_vmap: Function, args: Sequence[Any], kwargs: Any, first: Run) -> None:
        self.flat_vmap, self.args, self.kwargs = flat_vmap, args, kwargs
        _, self.size, self.in_dims, self.inputs, _, self.out_dims, self.randomness = args
        self.level, self.needs = first.level, first.needed()
        #: The samples still to run, the fewest last, each with the draws that they have had.
        self.pending: list[tuple[Sequence[int] | None, Draws]] = []
        self.parts: list[joining.Part] = []
        #: What the groups have left in the tensors that they share.
        self.written: dict[Any, tuple[Write, Tensor]] = {}
        #: Called once all groups have run.
        self.effects: dict[Any, Callable[[], object]] = {}
        self.causes: set[str] = set()
        self.may_pad = True

    def finish(self, run: Run) -> Any:
        draws = run.draws
        with _warning_once() as self.warned:
            self._give_up(run)
            try:
                while self.pending:
                    rows, earlier = self.pending.pop()
                    if rows is not None:
                        self._run_group(rows, earlier)
                        continue
                    set_states(earlier.starts)
                    run = self._new_run()
                    result = run(self.flat_vmap, self.args, self.kwargs)
                    if not run.reason:
                        return result
                    draws = run.draws
                    self._give_up(run)
            finally:
                set_states(draws.furthest if self.parts else {})
        result = joining.join(self.parts, self.out_dims, self.size, "".join(sorted(self.causes)))
        for write, value in self.written.values():
            write.put(value)
        for effect in self.effects.values():
            effect()
        return result

    def _new_run(self) -> Run:
        run = Run(self.level)
        run.needs, run.free_bytes = self.needs, math.inf
        return run

    def _give_up(self, run: Run, rows: Sequence[int] | None = None, earlier: Any = None) -> None:
        """`earlier` is what the run inherited."""
        reason: Any = run.reason
        run.reason = None
        self._undo(run)
        if self.randomness == "different" and reason.keys is not None:
            was_recording, self.needs.records_draws = self.needs.records_draws, True
            if was_recording:
                run.draws.check_whole()
            elif run.draws.has_drawn():
                reason.keys = None
        if reason.keys is None:
            self.pending.append((rows, earlier or run.draws))
            return
        self.causes.add(joining.cause(reason.operator, *reason.line))
        groups, keys = defaultdict(list), reason.keys.tolist()
        for place, row in enumerate(rows or range(self.size)):
            key = keys[row if len(keys) == self.size else place]
            groups[bytes(key) if isinstance(key, list) else key].append(row)
        self.may_pad &= len(groups) > 1
        self.pending += [(g, run.draws) for g in sorted(groups.values(), key=len, reverse=True)]
        if is_nearly_a_loop(len(self.parts) + len(self.pending), self.size):
            self._report(*reason.line)

    def _undo(self, run: Run) -> None:
        run.undo_writes()
        for undo in reversed(run.undos):
            undo()

    def _report(self, file: str, line: int) -> None:
        what = f"{file}:{line} reads a value on which most of vmap's samples disagree"
        if not internals.is_vmap_fallback_enabled():
            raise RuntimeError(f"{what}, so they must run apart, but the vmap fallback is off")
        if not self.warned:
            self.warned.add((file, line))
            message = f"There is a performance drop because {what}, so they run apart."
            registry = _registries.setdefault(file, {})
            warnings.warn_explicit(message, UserWarning, file, line, registry=registry)

    def _is_worth_padding(self, rows: Sequence[int]) -> bool:
        """Whether the last group should leave room in its results for the others'."""
        if self.pending or not self.may_pad or 3 * len(rows) < 2 * self.size or not self.parts:
            return False
        first = self.parts[0]
        size = sum(
            y.nbytes for y in first.leaves if joining.is_ordinary(y) and isinstance(y, Tensor)
        )
        return size >= _LARGE_RESULT_BYTES * len(first.rows) and all(
            map(joining.is_ordinary, first.leaves)
        )

    def _run_group(self, rows: Sequence[int], earlier: Draws) -> None:
        run, taken = self._new_run(), rows
        if is_padded := self._is_worth_padding(rows):
            members = set(rows)
            taken = [row if row in members else rows[0] for row in range(self.size)]
        run.rows, run.call = taken, self
        run.draws = earlier.for_group(taken, range(self.size) if is_padded else rows)
        index = torch.tensor(taken, device="cpu")
        copies = {
            (id(x), dim): (x, dim, x.index_select(dim, index.to(x.device)))
            for x, dim in zip(self.inputs, self.in_dims, strict=True)
            if dim is not None
        }
        inputs = [
            x if dim is None else copies[id(x), dim][2]
            for x, dim in zip(self.inputs, self.in_dims, strict=True)
        ]
        func, _, _, _, *rest = self.args
        result = run(self.flat_vmap, (func, len(taken), self.in_dims, inputs, *rest), self.kwargs)
        if self.randomness == "same":
            earlier.starts |= run.draws.starts
        if run.reason:
            self._give_up(run, rows, earlier)
            return
        has_effects = bool(run.writes or run.undos)
        self.may_pad &= not has_effects
        if is_padded and has_effects:
            self._undo(run)
            self.pending.append((rows, earlier))
            return
        self.parts.append(joining.Part.of(rows, result, is_padded))
        if run.writes:
            self._keep_writes(run, index, {memory_of(c[2]): c for c in copies.values()})

    def _keep_writes(self, run: Run, index: Tensor, copies: dict[int, Any]) -> None:
        """Each group must find the shared tensors as the call found them."""
        for key, write in list(run.writes.items()):
            if key[0] in copies:
                del run.writes[key]
                self._write_back(index, write.grad_mode, *copies[key[0]])
                continue
            value = write.read()
            if not joining.are_alike(self.written.setdefault(key, (write, value))[1], value):
                raise RuntimeError(
                    "vmap: the samples write different values into a tensor that they share, of "
                    f"shape {tuple(value.shape)}. Map it, or return the values."
                )
        run.undo_writes()

    def _write_back(
        self, index: Tensor, grad_mode: bool, x: Tensor, dim: int, copy: Tensor
    ) -> None:
        if any(
            y is not x and isinstance(y, Tensor) and memory_of(y) == memory_of(x)
            for y in self.inputs
        ):
            raise RuntimeError(
                "vmap: the samples must run apart, but the function writes into an argument that "
                "shares its memory with another. Let it work on a clone."
            )

        def write() -> None:
            with torch.set_grad_enabled(grad_mode):
                x.index_copy_(dim, index.to(x.device), copy)

        self.effects[id(copy)] = write


def run_first(f: Function, args: Sequence[Any], kwargs: Any) -> tuple[Run, Any]:
    """`f` maps args[0], the user's function. The result is of no use if the run has a `reason`."""
    run = Run(levels.depth() + 1)
    known = _remembered and _remembered.get(_code(args[0]))
    if known and (needs := known.get(_captured(args[0]))):
        run.needs = needs.copy()
    try:
        return run, run(f, args, kwargs)
    except Exception:
        # What it once needed may be the cause.
        if known:
            known.pop(_captured(args[0]), None)
        raise


def run_again(flat_vmap: Function, args: Sequence[Any], kwargs: Any, first: Run) -> Any:
    result = Call(flat_vmap, args, kwargs, first).finish(first)
    if len(_remembered) >= _REMEMBERED_FUNCTIONS:
        _remembered.clear()
    _remembered.setdefault(_code(args[0]), {})[_captured(args[0])] = first.needed()
    return result


def with_reruns(flat_vmap: Function) -> Function:
    @functools.wraps(flat_vmap)
    def run(*args: Any, **kwargs: Any) -> Any:
        # After a graph break in a try block, Dynamo leaves the whole frame to eager.
        compiler = None
        try:
            if torch.compiler.is_dynamo_compiling():
                return flat_vmap(*args, **kwargs)
            compiler = internals.set_eval_frame(None)
            first, result = run_first(flat_vmap, args, kwargs)
            return run_again(flat_vmap, args, kwargs, first) if first.reason else result
        finally:
            if compiler is not None:
                internals.set_eval_frame(compiler)

    vars(run)["once"] = flat_vmap
    return run
