"""Finds the pattern of a sparse Jacobian while Dynamo traces it.

Dynamo first traces the function under vjp, and the probe. The nodes that this adds to the graph are
run under the recorder, with real indices and without floating point values. Dynamo then goes on
with the products, to which the plan's tensors are inputs. Guards on the indices' values make it
compile again when they change, and a back end drops the probe, whose result nothing uses.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from ...core import internals, logs, memory, wrappers
from .. import compiler_internals
from . import finding, matrices, patterns, planning, plans
from .planning import Sizes, log
from .plans import FlatFunction, Plan
from .tapes import Memory, Recorder, Tape, tensors_in

if TYPE_CHECKING:
    from ..compiler_internals import Translator, Variable


class _DryRun(Recorder):
    """Computes only what is the same at every point. Other results get a shape and no values."""

    has_values = False

    def __init__(self) -> None:
        super().__init__(log.isEnabledFor(logging.INFO))
        self.fake_mode = compiler_internals.new_fake_mode()
        #: The node that is running, and whether it takes a Python number that is not known.
        self.node: fx.Node | None = None
        self.has_unknown_number = False

    def users_line(self) -> str:
        trace = self.node.meta.get("stack_trace") if self.node else None
        return logs.users_line_in(trace or "")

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


def _is_unknown_integer(value: object) -> bool:
    return isinstance(value, torch.SymInt) and not _is_size(value)


class _Interpreter:
    """Runs the nodes of a probe, and those before it from which its indices are computed."""

    def __init__(self, tx: Translator) -> None:
        self.tx = tx
        self.recorder = _DryRun()
        self.values: dict[fx.Node, Any] = {}
        #: The graph's inputs that were given their real values.
        self.inputs: dict[Memory, tuple[fx.Node, Tensor]] = {}
        examples = tensors_in(
            map(_example, [*tx.output.root_tracer.graph.nodes, *tx.output.graph.nodes])
        )
        self.written = {memory.memory_of(x) for x in examples if memory.version_of(x)}
        self.is_constant = functools.cache(self._is_constant)

    def _is_constant(self, node: fx.Node) -> bool:
        """Returns whether an earlier node is computed only from sizes and integer inputs.

        Dynamo guards the sizes, and `guard_indices` the values of those inputs.
        """
        node, example = compiler_internals.outermost_node(self.tx, node), _example(node)
        if not (tensors := tensors_in([example])):
            return _is_size(example)
        # Replaying a node's ancestors would miss a write into it.
        if any(wrappers.mapping_levels(x) or memory.memory_of(x) in self.written for x in tensors):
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
            return 0 if isinstance(example, torch.SymInt) else 1.0
        if outer.op == "get_attr" and not isinstance(example, Tensor):
            return self.tx.output.nn_modules[str(outer.target)]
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
        if (
            isinstance(_example(node), torch.SymInt | torch.SymFloat | torch.SymBool)
            or node.op == "get_attr"
        ):
            return self.value(node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value)
        # A run-time check on a number that is not known.
        if _example(node) is None and "assert" in str(node.target):
            return None
        self.recorder.node = node
        self.recorder.has_unknown_number = any(
            _is_unknown_number(_example(x)) for x in node.all_input_nodes
        )
        self.values[node] = compiler_internals.run_node(self.tx, node, args, kwargs)
        return self.values[node]

    def record(self, nodes: list[fx.Node], cotangents: list[fx.Node], gradient: fx.Node) -> Tape:
        with compiler_internals.unwinding_transforms(), self.recorder:
            for node in nodes:
                self.run(node)
                if node is cotangents[-1]:
                    self.recorder.begin([*map(self.value, cotangents)])
            self.recorder.end(self.value(gradient))
        if any(_is_unknown_integer(_example(node)) for node in self.values):
            self.recorder.tape.loss = "an index or a size that is read from a tensor"
        return self.recorder.tape

    def guard_indices(self) -> None:
        for read in self.recorder.read_inputs & self.inputs.keys():
            node, values = self.inputs[read]
            compiler_internals.guard_values(compiler_internals.source_of(node), values)


def _probe(f: FlatFunction, primals: Sequence[Tensor]) -> tuple[object, ...]:
    run = plans.Run(f, primals, torch.func.vjp)
    cotangents = run.ones()
    return run, cotangents, [run.probe(cotangents)], list(primals)


def _plan(tx: Translator, nodes: list[fx.Node], probed: Sequence[Variable]) -> Plan:
    cotangents, (gradient,), primals = (
        [x.as_proxy().node for x in compiler_internals.items_of(part)] for part in probed
    )
    interpreter = _Interpreter(tx)
    tape = interpreter.record(nodes, cotangents, gradient)
    interpreter.guard_indices()
    sizes = Sizes.of([*map(_example, cotangents)], [*map(_example, primals)])
    with planning.aside():
        found = patterns.find(tape, log.isEnabledFor(logging.INFO))
        # Dynamo could not go back to reverse mode if an operator had no derivative.
        planned = planning.make_plan(
            found.pattern, sizes, found.can_transpose and found.has_only_rules
        )
    if log.isEnabledFor(logging.INFO):
        planned.report(found)
    for part in planned.plan, *planned.plan.blocks:
        for x in tensors_in(vars(part).values()):
            compiler_internals.mark_static(x)
    return planned.plan


def _is_transforms_own(module: str) -> bool:
    package = __name__.partition(".graphs.")[0].removesuffix(".transforms")
    return module.startswith((package, "torch._functorch", "torch.utils._pytree", "torch.autograd"))


def _trace(tx: Translator, f: Variable, primals: Variable) -> Variable:
    variable = functools.partial(compiler_internals.global_variable, tx)
    before = set(tx.output.graph.nodes)
    run, *probed = compiler_internals.items_of(variable(_probe).call_function(tx, [f, primals], {}))
    nodes = [x for x in tx.output.graph.nodes if x not in before and x.op != "placeholder"]
    result = variable(plans.entries).call_function(
        tx, [run, variable(_plan(tx, nodes, probed))], {}
    )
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
        tx.push(_trace(tx, args[0], args[1]))
        return None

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
        compiler_internals.drop_guards_on_code(codegen.tx, _is_transforms_own)
        attribute = functools.partial(codegen.tx.output.side_effects.load_attr, value)
        codegen(attribute("block"))
        compiler_internals.skip_frames_of(matrices.Block.tensor_after_graph.__code__)
        codegen.load_method("tensor_after_graph")
        codegen(attribute("entries"))
        codegen.call_method(1)

    return run
