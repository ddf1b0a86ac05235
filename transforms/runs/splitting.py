"""Runs a vmap's function on all samples, and then on each group that has left an earlier run."""

import contextlib
import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import generators, internals, levels, logs, memory, quick_trees, wrappers
from ..core.logs import Line
from ..core.type_names import Function, Kwargs, PyTree
from . import collectives, draws, joining, no_samples, overwrites, plain_loop, writes
from .answers import Question
from .calls import Runner
from .run import Endings, Group, LoopStarts, Parting, Run, is_nearly_a_loop

#: By file, the warnings that Python's filters have seen.
_registries: dict[str, dict[Any, Any]] = {}


class Arguments(NamedTuple):
    """Those of a vmap's function, flattened as _flat_vmap has them."""

    in_dims: list[int | None]
    leaves: list[Any]
    spec: internals.TreeSpec
    #: Whether all are ordinary, and no library has replaced the functions that wrap them.
    are_ordinary: bool = False

    def mapped(self, leaves: list[Any], level: int) -> Sequence[Any]:
        """Returns the arguments of a run, given the leaves for its samples."""
        if not self.are_ordinary:
            return list(internals.create_batched_inputs(self.in_dims, leaves, level, self.spec))
        pairs = zip(leaves, self.in_dims, strict=True)
        leaves = [x if dim is None else internals.add_batch_dim(x, dim, level) for x, dim in pairs]
        return self.unflattened(leaves)

    def unflattened(self, leaves: Sequence[Any]) -> Sequence[Any]:
        is_flat = self.spec.num_nodes == len(leaves) + 1
        return leaves if is_flat else quick_trees.tree_unflatten(leaves, self.spec)


class _Warned:
    #: None, unless a call is under way on this thread that may split several times.
    lines: set[Line] | None = None


@contextlib.contextmanager
def _warning_once() -> Iterator[set[Line]]:
    warned = levels.state(0).part(_Warned)
    outer = warned.lines
    warned.lines = set() if outer is None else outer
    try:
        yield warned.lines
    finally:
        warned.lines = outer


def _report_loop(line: Line, warned: set[Line]) -> None:
    file, number = line
    what = f"{line} reads a value on which most of vmap's samples disagree"
    if not internals.is_vmap_fallback_enabled():
        raise RuntimeError(f"{what}, so they must run apart, but the vmap fallback is off")
    if not warned:
        warned.add(line)
        message = f"There is a performance drop because {what}, so they run apart."
        registry = _registries.setdefault(file, {})
        warnings.warn_explicit(message, UserWarning, file, number, registry=registry)


def _tensors_in(tree: object) -> list[Tensor]:
    return [x for x in internals.tree_leaves(tree) if isinstance(x, Tensor)]


def _gather(whole: Any, dim: int, batches: Sequence[Sequence[int]]) -> list[Any]:
    """Returns a copy of each of those batches of samples."""
    if not isinstance(whole, Tensor):
        # A container that vmap takes as one leaf, such as a TensorDict, is indexed as a tensor is.
        before = (slice(None),) * dim
        return [whole[(*before, torch.tensor(rows, device="cpu"))] for rows in batches]
    # The backward of each index_select fills a tensor of the whole size, so there is only one.
    index = torch.tensor([row for rows in batches for row in rows], device=whole.device)
    # The copy has its dimensions in the same order in memory, on which `view` depends.
    order = sorted(range(whole.dim()), key=lambda d: (d != dim, -whole.stride()[d]))
    gathered = whole.permute(order).index_select(0, index).movedim(list(range(whole.dim())), order)
    if len(batches) == 1:
        return [gathered]
    sizes = [len(rows) for rows in batches]
    # A run may write into its part. So each needs its own version counter, and autograd allows no
    # write into the views that split returns.
    if levels.depth() or writes.has_derivative(gathered) or internals.has_dual_level():
        return [part.clone() for part in gathered.split(sizes, dim)]
    return list(gathered.unsafe_split_with_sizes(sizes, dim))


@levels.with_exits
def _run_in_a_level(
    runner: Runner, arguments: Arguments, leaves: list[Any], kwargs: Kwargs
) -> None:
    level = internals.vmap_increment_nesting(runner.run.size, runner.run.randomness)
    try:
        runner(*arguments.mapped(leaves, level), **kwargs)
    finally:
        internals.vmap_decrement_nesting()


class _Split:
    """A call of vmap whose first run has not done for all samples."""

    def __init__(
        self, first: Runner, arguments: Arguments, kwargs: Kwargs, collectives_before: int
    ) -> None:
        self.func, self.first = first.func, first.run
        self.arguments, self.kwargs = arguments, kwargs
        self.collectives_before = collectives_before
        self.first.is_split = True
        #: The groups for the next round, and how many groups have no result yet.
        self.waiting: list[Group] = []
        self.unfinished = 1
        self.results: list[joining.Result] = []
        self.uses: list[overwrites.Use] = []
        self.causes: set[str] = set()
        #: How often the function has been called, and how many of those runs were void.
        self.calls = self.void = 0
        self.may_loop = plain_loop.suits(self.first, arguments.leaves, arguments.in_dims)
        #: The real numbers for which a group will get the old batch in the next round.
        self.being_proved: set[Question] = set()

    def finish(self, first: Runner, out_dims: PyTree) -> Any:
        with _warning_once() as self.warned:
            if writes.Writes in self.first.parts:
                mapped = _tensors_in([x for x, dim in self._pairs() if dim is not None])
                writes.put_back_rows(self.first, set(map(memory.memory_of, mapped)))
            self._take_over(first)
            # A group is at most half of the run that it has left, so there are few rounds.
            while (groups := self.waiting) and not self._is_plain_loop():
                self.waiting = []
                self._run_round(groups)
        if self._is_plain_loop():
            self._loop_plainly()
        if writes.Writes in self.first.parts:
            overwrites.check_order(self.first, self.uses, self._repeat)
            writes.compare_overlapping_views(self.first)
        causes = "".join(sorted(self.causes))
        self._log(causes)
        return joining.join(self.results, out_dims, self.first.randomness, causes)

    def _log(self, causes: str) -> None:
        logger = logs.about("runs")
        if logger.isEnabledFor(logging.INFO):
            name, size = internals.function_name(self.func), self.first.size
            void = f", and discarded {self.void} of those runs" if self.void else ""
            logger.info(
                "vmap ran %s %d times for %d samples%s.%s", name, self.calls, size, void, causes
            )

    def _pairs(self) -> Iterator[tuple[Any, int | None]]:
        return zip(self.arguments.leaves, self.arguments.in_dims, strict=True)

    def _is_nearly_a_loop(self) -> bool:
        return is_nearly_a_loop(len(self.results) + self.unfinished, self.first.size)

    def _is_plain_loop(self) -> bool:
        return self.may_loop and self.unfinished > 0 and self._is_nearly_a_loop()

    def _loop_plainly(self) -> None:
        in_dims, leaves, *_ = self.arguments
        self.results.clear()
        self.calls, self.void = self.calls + self.first.size, self.calls
        for row, sample in enumerate(plain_loop.samples(leaves, in_dims, self.first.size)):
            returned = self.func(*self.arguments.unflattened(sample), **self.kwargs)
            self.results.append(joining.Result(returned, self.first.level, [row]))
        self._refuse_collectives()

    def _refuse_collectives(self) -> None:
        if collectives.count() != self.collectives_before:
            raise RuntimeError(
                "vmap: the samples must run apart, but the function calls a collective of "
                "torch.distributed, which the other ranks would not call as often. Call it outside "
                "vmap."
            )

    def _with_leaves(self, groups: Sequence[Group]) -> Iterator[tuple[Run, list[Any]]]:
        """Yields each group's run, and the leaves of its arguments."""
        runs = list(map(Run.of, groups))
        batches = [run.rows for run in runs]
        # An argument that is passed twice stays one tensor.
        mapped = {(id(x), dim): (x, dim) for x, dim in self._pairs() if dim is not None}
        parts = {key: _gather(x, dim, batches) for key, (x, dim) in mapped.items()}
        columns = [
            itertools.repeat(x) if dim is None else parts[id(x), dim] for x, dim in self._pairs()
        ]
        for run, *leaves in zip(runs, *columns, strict=False):
            yield run, leaves

    def _repeat(self, group: Group) -> overwrites.Use | None:
        """Runs samples that have their results already. Returns None if they take another path."""
        ((run, leaves),) = self._with_leaves([group])
        _run_in_a_level(runner := Runner(self.func, run), self.arguments, leaves, self.kwargs)
        # The samples' updates of running statistics have been counted in their earlier run.
        run.is_void = True
        self.calls, self.void = self.calls + 1, self.void + 1
        return None if run.strayed_at else runner.use

    def _run_round(self, groups: Sequence[Group]) -> None:
        self.being_proved.clear()
        for run, leaves in self._with_leaves(groups):
            runner = Runner(self.func, run)
            try:
                _run_in_a_level(runner, self.arguments, leaves, self.kwargs)
            except Exception as error:
                if not run.is_void:
                    error.add_note(f"vmap raised this in a run of the samples {run.rows[:8]}.")
                    raise
            self._take_over(runner)
            if writes.Writes in run.parts and not run.is_void:
                pairs = zip(self._pairs(), leaves, strict=True)
                own = {id(copy): (x, dim, copy) for (x, dim), copy in pairs if dim is not None}
                for x, dim, copy in own.values():
                    self._write_back(run, x, dim, copy)
            run.parts.pop(writes.Writes, None)

    def _take_over(self, runner: Runner) -> None:
        """Takes a finished run's result, and the groups that have left it."""
        run = runner.run
        self.calls, self.void = self.calls + 1, self.void + run.is_void
        self._refuse_collectives()
        self.may_loop &= plain_loop.leaves_no_trace(run)
        if writes.Writes in run.parts and not (run.is_void and run.group):
            writes.refuse_counts(run)
            if not run.is_void:
                writes.compare_with_earlier_runs(run)
        if runner.result and not run.is_void:
            self.results.append(runner.result)
        if runner.use:
            self.uses.append(runner.use)
        runner.result = None
        groups = [self._second_chance(run, run.strayed_at)] if run.strayed_at else run.waiting
        self.waiting += groups
        self.unfinished += len(groups) - 1
        if run.waiting:
            self._explain([group.parting for group in run.waiting if group.parting])
            run.waiting.clear()

    def _explain(self, partings: Sequence[Parting]) -> None:
        self.causes.update(map(joining.cause, {p[:2]: p for p in partings}.values()))
        if partings and self._is_nearly_a_loop():
            _report_loop(partings[-1].line, self.warned)

    def _second_chance(self, run: Run, line: Line) -> Group:
        """A smaller batch may just have rounded differently, which the old batch would not."""
        if not run.group or run.group.has_parents_batch or run.group.misses:
            raise RuntimeError(
                "vmap: the samples must run apart, but the function did not repeat itself when it "
                f"ran again for some of them, at {line}. Its path depends on state "
                "that it changes, or on random numbers that vmap cannot replay: those of NumPy, of "
                "`random` or of a fused kernel, or over 32 MiB of torch's. Draw them "
                "before vmap, and pass them in."
            )
        if run.strayed_number in self.being_proved:
            return run.group
        self.being_proved.update([run.strayed_number] if run.strayed_number else [])
        return run.group._replace(has_parents_batch=True)

    def _write_back(self, run: Run, whole: Any, dim: int, copy: Any) -> None:
        """Passes on what a later run has written into its copy of an argument."""
        written = {view[0]: write for view, write in run.part(writes.Writes).mapped.items()}
        for x, part in zip(_tensors_in(whole), _tensors_in(copy), strict=True):
            if not (write := written.get(memory.memory_of(part))):
                continue
            places = torch.tensor(run.places(), device=x.device)
            rows = torch.tensor([run.rows[place] for place in run.places()], device=x.device)
            is_new, new = memory.version_of(part) != 0, part.index_select(dim, places)
            # A norm's kernel and NumPy leave the version alone, and NumPy may only have read.
            if not is_new and joining.are_alike(new, x.index_select(dim, rows)):
                continue
            storage = memory.memory_of(x)
            others = (y for y in _tensors_in(self.arguments.leaves) if y is not x)
            if any(memory.memory_of(y) == storage for y in others):
                raise RuntimeError(
                    "vmap: the samples must run apart, but the function writes into an argument "
                    "that shares its memory with another. Let it work on a clone."
                )
            with torch.set_grad_enabled(write.grad_mode):
                has_derivative = write.grad_mode and writes.has_derivative(part)
                target = x if has_derivative else x.data
                target.index_copy_(dim, rows, new)
            if not has_derivative and is_new and not x.is_inference():
                torch.autograd.graph.increment_version(wrappers.plain(x))


def run_all(
    func: Function,
    run: Run,
    run_first: Callable[[Runner], Any],
    arguments: Callable[[], Arguments],
    out_dims: PyTree,
    kwargs: Kwargs,
) -> Any:
    """Returns a vmap's result. `run_first` maps the runner over all samples, as stock vmap does."""
    if type(run.size) is int and not run.size:
        func = no_samples.trying_other_answers(func)
    runner, before = Runner(func, run), collectives.count()
    try:
        result = run_first(runner)
        if not run.waiting:
            if writes.Writes in run.parts:
                writes.refuse_counts(run)
            return result
        del result
        return _Split(runner, arguments(), kwargs, before).finish(runner, out_dims)
    finally:
        if run.parts:
            for ending in run.part(Endings):
                ending()
            # The runs of a call refer to each other, so its tensors would linger.
            run.parts.clear()


class _Chunks:
    """A call of vmap with chunk_size. It is kept in the state of the level around it."""

    func: Function | None = None
    #: With randomness="same", once a chunk has read a value: what all chunks have drawn, and the
    #: default generator's state after the last one.
    drawn: tuple[draws.SameDraws, LoopStarts, Tensor] | None = None


def over_all_chunks(chunked_vmap: Function) -> Function:
    """Decorates _chunked_vmap."""

    @functools.wraps(chunked_vmap)
    def run(func: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return chunked_vmap(func, *args, **kwargs)
        chunks = levels.state(levels.depth()).part(_Chunks)
        outer, (chunks.func, chunks.drawn) = (chunks.func, chunks.drawn), (func, None)
        try:
            with _warning_once():
                return chunked_vmap(func, *args, **kwargs)
        finally:
            chunks.func, chunks.drawn = outer

    return run


@contextlib.contextmanager
def _drawing_as_other_chunks(func: Function, run: Run) -> Iterator[None]:
    """Lets chunks that may take different paths share their random numbers as runs do.

    Stock sets the generator back for each chunk. The last one may draw less than another has, and
    then the next call would repeat numbers.
    """
    chunks = levels.state(levels.depth()).part(_Chunks)
    if chunks.func is not func:
        yield
        return
    if chunks.drawn:
        run.parts[draws.SameDraws], run.parts[LoopStarts], state = chunks.drawn
        generators.set_states({torch.device("cpu"): state})
    shared = run.part(draws.SameDraws), run.part(LoopStarts)
    yield
    if chunks.drawn or (run.reads and shared[0].is_complete):
        chunks.drawn = *shared, torch.get_rng_state()


def with_later_runs(flat_vmap: Function) -> Function:
    """Decorates _flat_vmap."""

    def run_eagerly(args: Sequence[Any], kwargs: Kwargs) -> Any:
        func, size, in_dims, leaves, spec, out_dims, randomness = args
        run = Run(size, randomness)
        is_same = randomness == "same"
        with _drawing_as_other_chunks(func, run) if is_same else contextlib.nullcontext():
            return run_all(
                func,
                run,
                lambda runner: flat_vmap(runner, *args[1:], **kwargs),
                lambda: Arguments(in_dims, leaves, spec),
                out_dims,
                kwargs,
            )

    @functools.wraps(flat_vmap)
    def run(*args: Any, **kwargs: Any) -> Any:
        # After a graph break in a try block, Dynamo leaves the whole frame to eager.
        compiler = None
        try:
            if torch.compiler.is_dynamo_compiling():
                return flat_vmap(*args, **kwargs)
            compiler = internals.set_eval_frame(None)
            return run_eagerly(args, kwargs)
        finally:
            if compiler is not None:
                internals.set_eval_frame(compiler)

    return run
