"""The stack of running transforms, and the Python state that belongs to each level of it.

Each running vmap, grad, jvp or functionalize is a level. The outermost has the number 1.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from . import internals
from .internals import TransformType

GRAD, JVP, VMAP = TransformType.Grad, TransformType.Jvp, TransformType.Vmap
FUNCTIONALIZE = TransformType.Functionalize

P = ParamSpec("P")
T = TypeVar("T")


class Level(NamedTuple):
    number: int
    kind: TransformType
    #: The batch size and the `randomness` argument, if it is a vmap.
    size: int = 0
    randomness: str = ""


def _describe(interpreter: internals.Interpreter) -> Level:
    if interpreter.key() != VMAP:
        return Level(interpreter.level(), interpreter.key())
    vmap = internals.VmapInterpreter(interpreter)
    return Level(vmap.level(), VMAP, vmap.batchSize(), vmap.randomness().name.lower())


def stack() -> list[Level]:
    """Returns the running levels, the outermost first."""
    return [_describe(interpreter) for interpreter in internals.get_interpreter_stack() or ()]


def innermost() -> Level | None:
    interpreter = internals.peek_interpreter_stack()
    return None if interpreter is None else _describe(interpreter)


def depth() -> int:
    """Returns the number of the innermost level, or 0 outside all transforms."""
    return internals.maybe_current_level() or 0


class State:
    """What Python keeps for one level, for as long as that level runs.

    The states belong to the thread that runs the transform. A device's own autograd thread would
    not find them, so a backward pass under a transform stays on the thread that starts it; see
    `backward_on_this_thread`.
    """

    #: The run of a vmap's function that is under way. The `runs` package sets it.
    run: Any = None
    #: False if the transform was called under no_grad.
    began_with_grad = True
    #: Whether the level's autograd graph will be read node by node, as `laplacian` does.
    reads_graph = False

    def __init__(self) -> None:
        self.exits: list[Callable[[], object]] = []
        self._parts: dict[type, Any] = {}

    def part(self, kind: type[T]) -> T:
        """Returns this level's one instance of a class, in which a module keeps its own state."""
        if kind not in self._parts:
            self._parts[kind] = kind()
        found: T = self._parts[kind]
        return found


class _Thread:
    def __init__(self) -> None:
        #: By a level's number. Most levels never need a state, so each is made on first use.
        self.states: dict[int, State] = {}
        #: How many calls of functions that have `with_exits` are under way.
        self.transforms = 0


class _Local(threading.local):
    # Reading a thread-local is slow, so there is only one attribute.
    def __init__(self) -> None:
        self.thread = _Thread()


_local = _Local()


def state(number: int) -> State:
    """Returns a level's state. That of number 0 belongs to no level, and lasts with the thread."""
    states = _local.thread.states
    if number not in states:
        states[number] = State()
    return states[number]


def run_at(number: int) -> Any:
    """Returns `state(number).run`, without making a state."""
    found = _local.thread.states.get(number)
    return found and found.run


def is_inside_transform() -> bool:
    """Whether a transform is under way, even if the dispatcher has left its level for a kernel."""
    return _local.thread.transforms > 0


def at_exit(number: int, callback: Callable[[], object]) -> None:
    """Calls `callback` once that level has ended, even by an error. The last added runs first."""
    state(number).exits.append(callback)


def _set_aside(above: int) -> dict[int, State]:
    """Removes the states of the levels above a number, since a new transform reuses the numbers."""
    states = _local.thread.states
    return {number: states.pop(number) for number in [*states] if number > above}


def _end(above: int, hidden: dict[int, State] | None = None) -> None:
    """Drops the states of the levels above a number, calls their exits, and puts `hidden` back."""
    states = _local.thread.states
    try:
        while states and (number := max(states)) > above:
            for callback in reversed(states.pop(number).exits):
                callback()
    finally:
        if hidden:
            states.update(hidden)


def _make_room(above: int) -> dict[int, State]:
    """Removes the states whose numbers a new level needs. Returns those to put back after it."""
    if _local.thread.transforms:
        # The dispatcher has left those levels to run a Python kernel, which starts a transform.
        return _set_aside(above)
    # Those levels began without `with_exits`, as functionalize's does, and have ended.
    _end(above)
    return {}


def with_exits(transform: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that runs one level, so that the level's state lasts for the call."""

    @wraps(transform)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        outer = hidden = None
        # After a graph break in a try block, Dynamo leaves the whole frame to eager.
        try:
            if not torch.compiler.is_dynamo_compiling():
                thread, outer = _local.thread, internals.maybe_current_level() or 0
                if thread.states and max(thread.states) > outer:
                    hidden = _make_room(outer)
                thread.transforms += 1
                if not torch.is_grad_enabled():
                    state(outer + 1).began_with_grad = False
            return transform(*args, **kwargs)
        finally:
            if outer is not None:
                thread.transforms -= 1
                if thread.states or hidden:
                    _end(outer, hidden)

    return run


@contextlib.contextmanager
def outside(count: int | None = None) -> Iterator[list[internals.DynamicLayer]]:
    """Leaves `count` of the innermost levels, or all, for a while. Yields them, outermost first."""
    count = depth() if count is None else count
    left = [internals.pop_dynamic_layer_stack() for _ in range(count)][::-1]
    hidden = _set_aside(depth()) if count else {}
    try:
        yield left
    finally:
        for layer in left:
            internals.push_dynamic_layer_stack(layer)
        for number, kept in hidden.items():
            if added := _local.thread.states.get(number):
                kept.exits += added.exits
            _local.thread.states[number] = kept


def down_to(number: int) -> contextlib.AbstractContextManager[object]:
    """Leaves the levels above a number for a while. A plain tensor's negative level counts as 0."""
    return outside(depth() - max(number, 0))


def lowered() -> contextlib.AbstractContextManager[object]:
    """Leaves the innermost level as an operator does, with the grad modes of its caller."""
    context: internals.Context = internals.current_interpreter().lower()
    return context


def backward_on_this_thread() -> contextlib.AbstractContextManager[object]:
    """Keeps a backward pass off the devices' own threads, where its hooks would find no state."""
    return torch.autograd.set_multithreading_enabled(False)


class Mark:
    """Says whether a vmap maps over the directions of a derivative, and not over samples."""

    is_set = False
    #: How often `is_over_samples` has asked.
    reads = 0


def mark(number: int) -> Mark:
    """Returns a vmap's mark. The level outside keeps it, as it is set before the vmap begins."""
    return state(number - 1).part(Mark)


@contextlib.contextmanager
def as_directions(number: int) -> Iterator[None]:
    """Sets the mark of the vmap with that number for a while."""
    own = mark(number)
    before, own.is_set = own.is_set, True
    try:
        yield
    finally:
        own.is_set = before


def over_directions(jacobian: Callable[..., T], *args: object) -> T:
    """Returns jacobian(*args), whose first level is a vmap over the directions of a derivative."""
    # For Dynamo, graphs.dynamo.mapped_jvps sets the marks.
    if torch.compiler.is_dynamo_compiling():
        return jacobian(*args)
    with as_directions(depth() + 1):
        return jacobian(*args)


def is_over_samples(number: int) -> bool:
    """Whether a vmap stands for a loop over calls. jacfwd's stands for a single call."""
    own = mark(number)
    own.reads += 1
    return not own.is_set


def over_samples() -> list[Level]:
    return [level for level in stack() if level.kind == VMAP and is_over_samples(level.number)]
