"""Finds the pattern of a sparse Jacobian while Dynamo traces it.

Dynamo first traces a probe, which is a single jvp. The nodes that this adds to the graph are run
under the recorder, with real indices and without floating point values. Dynamo then traces the
frame again, with the plan's tensors as inputs. So the graph holds only jvps, vjps and a gather, and
guards on the indices' values make it compile again when they change.
"""

from __future__ import annotations

import functools
import itertools
import logging
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from ...core import internals, logs, memory, wrappers
from .. import compiler_internals
from . import finding, matrices, patterns, planning, plans
from .planning import Planned, Sizes, log
from .plans import FlatFunction, Plan
from .tapes import Memory, Recorder, Tape, tensors_in

if TYPE_CHECKING:
    from ..compiler_internals import Translator, Variable


class _DryRun(Recorder):
    """Computes only what is the same at every point. Other results get a shape and no values."""

    def __init__(self) -> None:
        super().__init__(log.isEnabledFor(logging.INFO))
        self.fake_mode = compiler_internals.new_fake_mode()
        #: The node that is running, and whether it takes a Python number that is not known.
        self.node: fx.Node | None = None
        self.has_unknown_number = False

    def users_line(self) -> str:
        trace = self.node.meta.get("stack_trace") if self.node else None
        frames = re.findall(r'File "(.*?)", line (\d+)', trace or "")
        return logs.users_line(traceback.FrameSummary(path, int(n), "") for path, n in frames)

    def run(self, op: Any, args: Any, kwargs: Any) -> object:
        tensors = tensors_in(internals.tree_leaves((args, kwargs)))
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if not (
            is_random or self.has_unknown_number or any(self.memory(x).varies for x in tensors)
        ):
            return super().run(op, args, kwargs)
        with self.fake_mode:
            fakes = {id(x): _empty_like(x) for x in tensors}
            args, kwargs = internals.tree_map_only(Tensor, lambda x: fakes[id(x)], (args, kwargs))
            result = op(*args, **kwargs)
        # An in-place operator returns its argument.
        originals = {id(fakes[id(x)]): x for x in tensors}
        result = internals.tree_map_only(
            Tensor, lambda y: originals[id(y)] if id(y) in originals else _empty_like(y), result
        )
        for y in tensors_in(internals.tree_leaves(result)):
            self.memory(y, is_new=True).varies = True
        return result


def _empty_like(x: Tensor) -> Tensor:
    """Returns a tensor laid out like `x`. Making symbolic sizes concrete adds guards on them."""
    shape, strides = ([int(n) for n in sizes] for sizes in (x.shape, x.stride()))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_size(value: object) -> bool:
    """Returns whether it is a symbolic integer whose value Dynamo knows, and can guard."""
    return isinstance(value, torch.SymInt) and value.node.has_hint()


def _is_unknown_number(value: object) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat) and not _is_size(value)


class _Interpreter:
    """Runs the nodes of a probe, and those before it from which its indices are computed."""

    def __init__(self, tx: Translator) -> None:
        self.tx = tx
        self.recorder = _DryRun()
        self.values: dict[fx.Node, Any] = {}
        #: The graph's inputs that were given their real values.
        self.inputs: dict[Memory, tuple[fx.Node, Tensor]] = {}
        self.is_constant = functools.cache(self._is_constant)

    def _is_constant(self, node: fx.Node) -> bool:
        """Returns whether a node before the probe has a value that guards can pin down."""
        node, example = compiler_internals.outermost_node(self.tx, node), _example(node)
        if not (tensors := tensors_in([example])):
            return _is_size(example)
        # Replaying a node's ancestors would miss a write into it.
        if any(wrappers.mapping_levels(x) or memory.version_of(x) for x in tensors):
            return False
        if node.op == "placeholder":
            # An exported program has no guards.
            is_guarded = compiler_internals.is_guardable(node) and not self.tx.export
            return is_guarded and not wrappers.is_inexact(example)
        return node.op != "get_attr" and all(map(self.is_constant, node.all_input_nodes))

    def _unknown(self, example: Any) -> Any:
        """Returns a tensor with the example's shape and wrappers, whose values mean nothing."""
        if not isinstance(example, Tensor):
            return example
        with planning.aside():
            inner = _empty_like(wrappers.plain(example))
        self.recorder.vary([inner])
        return wrappers.wrapped_like(example, inner)

    def _earlier(self, node: fx.Node) -> Any:
        """Returns a value for a node that is not run."""
        example, outer = _example(node), compiler_internals.outermost_node(self.tx, node)
        if _is_size(example):
            return int(example)
        if _is_unknown_number(example):
            return 1 if isinstance(example, torch.SymInt) else 1.0
        if outer.op == "get_attr" and not isinstance(example, Tensor):
            return self.tx.output.nn_modules[outer.target]
        if not self.is_constant(node):
            return internals.tree_map(self._unknown, example)
        if outer.op != "placeholder":
            return self.run(outer)
        with planning.aside():
            value = wrappers.plain(compiler_internals.real_input(outer)).clone()
        self.inputs[self.recorder.memory(value)] = outer, value
        return value

    def value(self, node: fx.Node) -> Any:
        if node not in self.values:
            self.values[node] = self._earlier(node)
        return self.values[node]

    def run(self, node: fx.Node) -> Any:
        if isinstance(_example(node), torch.SymInt | torch.SymFloat) or node.op == "get_attr":
            return self._earlier(node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value)
        self.recorder.node = node
        self.recorder.has_unknown_number = any(
            _is_unknown_number(_example(x)) for x in node.all_input_nodes
        )
        self.values[node] = compiler_internals.run_node(self.tx, node, args, kwargs)
        return self.values[node]

    def record(
        self, nodes: list[fx.Node], mode: str, directions: list[fx.Node], matrix: fx.Node
    ) -> Tape:
        with compiler_internals.unwinding_transforms(), self.recorder:
            for node in nodes:
                self.run(node)
                if node is directions[-1]:
                    self.recorder.begin(mode, [*map(self.value, directions)])
            self.recorder.end(mode, self.value(matrix))
        return self.recorder.tape


@dataclass
class _Call:
    """What is known of one sparse Jacobian in a frame. It outlives Dynamo's restarts."""

    modes: set[str] = field(default_factory=lambda: {"forward", "reverse"})
    planned: Planned | None = None
    #: The source and the values of each input that the pattern depends on.
    indices: list[tuple[object, Tensor]] = field(default_factory=list)


def _probe(f: FlatFunction, primals: Sequence[Tensor], plan: Plan) -> tuple[object, ...]:
    found = plans.products(f, primals, plan)
    return found.directions[0], found.matrices, found.results, list(primals)


def _compute(f: FlatFunction, primals: Sequence[Tensor], plan: Plan) -> plans.Entries:
    return plans.entries(plans.products(f, primals, plan), primals, plan)


def _analyse(tx: Translator, call: _Call, nodes: list[fx.Node], probed: Variable) -> None:
    """Gives the call its plan, or else rules out the mode of this probe."""
    directions, (matrix,), results, primals = (
        [x.as_proxy().node for x in compiler_internals.items_of(part)]
        for part in compiler_internals.items_of(probed)
    )
    interpreter = _Interpreter(tx)
    tape = interpreter.record(nodes, min(call.modes), directions, matrix)
    if patterns.ignores_no_grad(tape):
        call.modes = {"reverse"}
        return
    for read in interpreter.recorder.read_inputs & interpreter.inputs.keys():
        node, values = interpreter.inputs[read]
        call.indices.append((compiler_internals.source_of(node), values))
    sizes = Sizes.of([*map(_example, results)], [*map(_example, primals)])
    notes: list[str] | None = [] if log.isEnabledFor(logging.INFO) else None
    with planning.aside():
        call.planned = planning.make_plan(patterns.find(tape, notes), sizes, call.modes)
    if notes is not None:
        call.planned.notes = notes
        call.planned.report()


def _fix_sizes(nodes: list[fx.Node]) -> None:
    """Adds guards on all symbolic sizes that the nodes use, since a pattern holds for one shape."""
    for value in (_example(x) for node in nodes for x in node.all_input_nodes):
        for size in value.shape if isinstance(value, Tensor) else [value]:
            if _is_size(size):
                int(size)


def _is_transforms_own(module: str) -> bool:
    package = __name__.partition(".graphs.")[0].removesuffix(".transforms")
    return module.startswith((package, "torch._functorch", "torch.utils._pytree", "torch.autograd"))


def _trace(tx: Translator, f: Variable, primals: Variable) -> Variable:
    # The calls are numbered in the order in which they begin, which is the same after a restart.
    number = next(vars(tx.output).setdefault("sparse_jacobian_numbers", itertools.count()))
    calls = vars(tx.output.root_tx.speculation_log).setdefault("sparse_jacobians", {})
    call: _Call = calls.setdefault(number, _Call())
    plan = call.planned.plan if call.planned else plans.PROBES[min(call.modes)]
    tensors = [plan.column_colours, plan.row_colours, *(vars(b).values() for b in plan.blocks)]
    for x in tensors_in([*tensors[:2], *map(list, tensors[2:])]):
        compiler_internals.mark_static(x)

    before = set(tx.output.graph.nodes)
    function = compiler_internals.global_variable(tx, _compute if call.planned else _probe)
    result = function.call_function(
        tx, [f, primals, compiler_internals.global_variable(tx, plan)], {}
    )
    nodes = [x for x in tx.output.graph.nodes if x not in before and x.op != "placeholder"]
    if call.planned is None:
        _analyse(tx, call, nodes, result)
        # The next trace takes other branches of `plans`, so the log no longer applies.
        tx.output.root_tx.speculation_log.clear()
        raise compiler_internals.restart_of_frame("the pattern of a sparse Jacobian is known")
    _fix_sizes(nodes)
    for source, values in call.indices:
        compiler_internals.guard_values(source, values)
    # Checking those hundreds of guards takes as long as a Jacobian of thousands of rows.
    compiler_internals.drop_guards_on_code(tx, _is_transforms_own)
    return result


def with_patterns(call_function: Callable[..., object]) -> Callable[..., object]:
    """Decorates InstructionTranslatorBase.call_function, to trace calls of `finding.evaluate`.

    The pattern decides the shapes in the rest of the graph, so a back end would come too late.
    """

    @functools.wraps(call_function)
    def run(
        tx: Translator, callee: Variable, args: Sequence[Variable], kwargs: dict[str, Variable]
    ) -> object:
        if getattr(callee, "fn", None) is not finding.evaluate:
            return call_function(tx, callee, args, kwargs)
        return tx.push(_trace(tx, args[0], args[1]))

    return run


def with_sparse_results(generate: Callable[..., None]) -> Callable[..., None]:
    """Decorates PyCodegen.__call__, which writes the code that hands a value out of a graph.

    A graph cannot hold a sparse tensor. So this code makes it, from the graph's dense results.
    """

    @functools.wraps(generate)
    def run(codegen: Any, value: object, *args: object, **kwargs: object) -> None:
        if type(getattr(value, "__dict__", {}).get("value")) is not matrices.TracedSparseTensor:
            generate(codegen, value, *args, **kwargs)
            return
        attribute = functools.partial(codegen.tx.output.side_effects.load_attr, value)
        codegen(attribute("block"))
        codegen.load_method("tensor")
        codegen(attribute("entries"))
        codegen.call_method(1)

    return run
