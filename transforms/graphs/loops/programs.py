"""Puts a loop into a graph, as one call of the operator `_vmap::loop`.

The call names a `Program` by a hash of its traced step. So Inductor's caches tell loops apart, but
only a process that has traced a loop can run it; see `compiling_with_inductor`.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
import itertools
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from .. import compiler_internals, sizes
from ..nodes import aten_name, tensors_of
from . import hoisting, lowering, step_graphs
from .loop import (
    Kind,
    Loop,
    Values,
    one_steps_results,
    results_like,
    run_in_python,
    takes_no_step,
    without_steps,
)
from .step_graphs import StepGraph

#: A branch with at most this many multiplications costs less to run than to skip.
_SMALL_BRANCH = 1 << 20

_is_for_inductor = contextvars.ContextVar("is_for_inductor", default=False)


@contextlib.contextmanager
def compiling_with_inductor() -> Iterator[None]:
    """Has Inductor compile the loops that are traced meanwhile. Other back ends run them in Python.

    A hit in AOTAutograd's cache would skip tracing the backward pass, and leave its loops unknown.
    """
    token = _is_for_inductor.set(True)
    try:
        with compiler_internals.without_autograd_cache():
            yield
    finally:
        _is_for_inductor.reset(token)


@dataclasses.dataclass
class Program:
    kind: Kind
    step: StepGraph
    #: The loop that autograd outside differentiates.
    source: Loop
    compiled: lowering.CompiledLoop | None

    def operands(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Values:
        given = {True: iter(tensors), False: iter(numbers)}
        return self.step.inputs.map(lambda node: next(given[bool(tensors_of(node))]))

    def of_a_step(self, operands: Values) -> Values:
        """Returns fake tensors with the shapes and dtypes of a step's results."""
        traced = self.step.outputs.map(_value)
        if all(isinstance(size, int) for x in traced for size in x.shape):
            return traced
        return one_steps_results(Loop(self.kind, self.step), operands)

    def is_cheap_branch(self) -> bool:
        """Whether it is a branch that does no harm if it runs when it is not taken."""
        if self.kind != Kind.WHEN or not all(map(step_graphs.never_raises, self.step.nodes)):
            return False
        products = (x for x in self.step.nodes if aten_name(x) in ("addmm", "bmm", "mm", "mv"))
        shapes = ((*x.meta["val"].shape, x.args[-2].meta["val"].shape[-1]) for x in products)  # type: ignore[union-attr]
        return sum(map(sizes.numel_hint, shapes)) <= _SMALL_BRANCH

    def without_branching(self, operands: Values) -> Values:
        is_taken = operands.whole[0]
        return self.step(operands).map(lambda x: x.where(is_taken.to(x.device), x.new_zeros(())))


by_name: dict[str, Program] = {}


def _run(name: str, tensors: list[Tensor], numbers: list[int], *_: object) -> list[Tensor]:
    program = by_name[name]
    operands = program.operands([x.contiguous() for x in tensors], numbers)
    if takes_no_step(program.kind, operands):
        results = without_steps(program.kind, operands, program.of_a_step(operands))
    elif program.compiled:
        results = program.compiled(operands)
    else:
        results = run_in_python(Loop(program.kind, program.step), operands)
    # An operator's results may share memory with nothing, and must have the strides of `_fake_run`.
    seen = {x.untyped_storage().data_ptr() for x in tensors}

    def own(x: Tensor) -> Tensor:
        is_shared = (address := x.untyped_storage().data_ptr()) in seen
        seen.add(address)
        if is_shared or x.storage_offset() or not x.is_contiguous():
            return x.clone(memory_format=torch.contiguous_format)
        return x

    return [*map(own, results)]


def _fake_run(name: str, tensors: list[Tensor], numbers: list[int], *_: object) -> list[Tensor]:
    program = by_name[name]
    operands = program.operands(tensors, numbers)
    return [*results_like(program.kind, operands, program.of_a_step(operands))]


def _value(node: torch.fx.Node) -> Any:
    return node.meta["val"]


def _inline_cheap_branch(name: str, tensors: list[Tensor], numbers: list[int]) -> Any:
    if not (program := by_name[name]).is_cheap_branch():
        return NotImplemented
    return [x.contiguous() for x in program.without_branching(program.operands(tensors, numbers))]


library = torch.library.Library("_vmap", "FRAGMENT")


def _define(name: str, more: str, *tags: torch.Tag) -> internals.OpOverload:
    # The host decides how often the step runs. torch 2.6 lacks this tag.
    tags += (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
    library.define(
        f"{name}(str name, Tensor[] tensors, SymInt[] numbers{more}) -> Tensor[]", tags=tags
    )
    library.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"_vmap::{name}", _fake_run, lib=library)
    operator: internals.OpOverload = getattr(torch.ops._vmap, name).default
    return operator


loop_operator = _define("loop", "")
#: For an operator with this tag a checkpoint restores a generator: that of the device of `like`.
#: The serial number keeps the compiler from merging two calls with the same operands.
random_loop_operator = _define(
    "random_loop", ", Tensor like, int serial", torch.Tag.nondeterministic_seeded
)
_serial_numbers = itertools.count()


def _name(kind: Kind, step: StepGraph, is_for_inductor: bool) -> str:
    """Returns a hash of all that decides what the operator computes."""

    def describe(x: Any) -> str:
        return f"{x.dtype} {x.device} {[*x.shape]}" if isinstance(x, Tensor) else str(x)

    attributes = step.module.graph.find_nodes(op="get_attr", sort=False)
    with internals.disable_dispatch_modes():
        values = (getattr(step.module, node.target) for node in attributes)
        constants = [(describe(x), x.tolist()) if isinstance(x, Tensor) else id(x) for x in values]
    inputs, outputs = step.inputs.map(lambda node: describe(_value(node))), step.outputs.map(str)
    facts = (
        kind,
        is_for_inductor,
        step.module.code,
        inputs,
        outputs,
        constants,
        torch.get_default_dtype(),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _call(kind: Kind, step: StepGraph, operands: Values, source: Loop | None = None) -> Values:
    """`source` is given where the traced step has lost a custom backward or a no_grad."""
    # Inductor makes no code for complex numbers, and its loops fail on them.
    is_real = not any(x.is_complex() for node in step.nodes for x in tensors_of(node))
    is_compiled = is_real and lowering.enabled and _is_for_inductor.get() and kind != Kind.SIZED
    # Two such loops may differ in what they have lost, so a hash of the step cannot name them.
    name = uuid.uuid4().hex if source else _name(kind, step, is_compiled)
    if name not in by_name:
        decompositions = {loop_operator: _inline_cheap_branch}
        compiled = lowering.CompiledLoop(kind, step, decompositions) if is_compiled else None
        by_name[name] = Program(kind, step, source or Loop(kind, step), compiled)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    numbers = [x for x in operands if not isinstance(x, Tensor)]
    with internals.below_autograd():
        if not any(map(step_graphs.is_draw, step.nodes)):
            return step.outputs.like(loop_operator(name, tensors, numbers))
        like, serial = next((x for x in tensors if not x.is_cpu), tensors[0]), next(_serial_numbers)
        return step.outputs.like(random_loop_operator(name, tensors, numbers, like, serial))


def add_to_graph(loop: Loop, operands: Values) -> Values:
    """Traces a loop's step, and makes the calls that the running tracer records for the loop."""
    is_recorded = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in operands
    )
    step, is_faithful = step_graphs.trace(loop, operands, is_recorded)
    with internals.disable_autocast():
        if not is_faithful:
            return _call(loop.kind, step, operands, source=loop)
        if loop.kind in (Kind.SCAN, Kind.WHILE):
            return hoisting.run_hoisted(
                step, loop.kind, operands, lambda *args: _call(loop.kind, *args)
            )
        # A derivative of the branch could be NaN where it is not taken.
        if not is_recorded and (program := Program(loop.kind, step, loop, None)).is_cheap_branch():
            return program.without_branching(operands)
        return _call(loop.kind, step, operands)
