"""Compiles a traced loop with Inductor, when it first runs.

On the CPU the whole loop becomes torch's own scan or while_loop operator, for which Inductor's C++
wrapper writes a C++ loop. Elsewhere Python calls a compiled step.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...core import internals, logs
from .. import compiler_internals, sizes
from ..nodes import aten_name, tensors_of
from . import paddings, small_operators
from .loop import Kind, Loop, Parts, Step, Values, one_steps_results, run_in_python
from .step_graphs import StepGraph

#: Tests turn these off: to run the traced steps as they are, or as other devices than the CPU do.
enabled = loops_in_cpp = True

#: Threads cost more than they save on tensors up to this size.
_SMALL_NUMEL = 1 << 14

_OPTIONS = {
    # `programs` makes the operands contiguous, and `_Version` has checked their shapes.
    "size_asserts": False,
    # `hoisting` has already moved the constants, so this pass would only take time.
    "joint_graph_constant_folding": False,
    "unroll_reductions_threshold": small_operators.MAX_TERMS + 1,
    "cpp.min_chunk_size": _SMALL_NUMEL // 2,
}

Decompositions = Mapping[internals.OpOverload, Callable[..., object]]


def _fresh(values: Sequence[Tensor]) -> list[Tensor]:
    """torch's loop operators need results that share no memory, and that keep their strides."""
    return [x.clone(memory_format=torch.contiguous_format) for x in values]


class _Checks:
    """Takes the checks of LAPACK's error codes out of a step, since torch's loops allow no effect.

    The loop carries the first code that is not zero, which is checked when it has ended.
    """

    def __init__(self, step: StepGraph) -> None:
        self.nodes = [x for x in step.checks() if aten_name(x) == "_linalg_check_errors"]
        codes = Parts([node.all_input_nodes[0] for node in self.nodes])
        others = [node for node in step.checks() if node not in self.nodes]
        self.step = step.part(step.inputs, step.outputs + codes, others)

    def raise_any(self, codes: Sequence[Tensor]) -> None:
        for node, code in zip(self.nodes, codes, strict=True):
            node.target(code, *node.args[1:], **node.kwargs)  # type: ignore[operator]


def _whole_loop(kind: Kind, step: Step, operands: Values) -> list[Tensor]:
    """Calls torch's operator for a loop. `step` returns error codes after the state."""
    count, first = len(operands.carry), one_steps_results(Loop(kind, step), operands)
    zeros = [
        torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        for x in (*first.carry[count:], *first.whole)
    ]
    state, end_of_codes = [*operands.carry, *zeros], len(first.carry)

    # Inductor's loops fail on an operand that is a constant int or a product of sizes, and on a
    # size that is no operand. So the body captures the sizes, and is passed only their symbols.
    is_tensor = operands.map(lambda x: isinstance(x, Tensor))
    numbers = (n for x in operands for n in (x.shape if isinstance(x, Tensor) else [x]))
    symbols = {str(n): n for n in numbers if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol}
    others = [*operands.where(is_tensor).whole, *symbols.values()]

    def body(*flat: Any) -> list[Tensor]:
        old = Parts(state, operands.rows, others).like(flat)
        tensors = iter(old.whole)
        whole = [next(tensors) if isinstance(x, Tensor) else x for x in operands.whole]
        new = step(Parts(old.carry[:count], old.rows, whole))
        codes = zip(old.carry[count:end_of_codes], new.carry[count:], strict=True)
        carry = [*new.carry[:count], *(a.where(a != 0, b) for a, b in codes)]
        if kind == Kind.WHILE:
            for code in carry[count:]:
                carry[0] = carry[0] & (code == 0).all()
        sums = map(torch.add, old.carry[end_of_codes:], new.whole)
        return _fresh([*carry, *sums, *new.rows])

    if kind == Kind.WHILE:
        flat = compiler_internals.while_operator(
            lambda goes, *_: goes.clone(), lambda *args: (*body(*args),), state, others
        )
    else:
        # Inductor fails on a scan with a single result, so each gets a spare state.
        _, *flat = compiler_internals.scan_operator(
            lambda spare, *args: [spare + 1, *body(*args)],
            [torch.zeros((), device="cpu"), *state],
            operands.rows,
            others,
        )
    return [*flat[:end_of_codes], *flat[len(state) :], *flat[end_of_codes : len(state)]]


class _Version(NamedTuple):
    """The compiled code for some sizes."""

    call: Callable[..., Sequence[Tensor]]
    accepts: Callable[[Sequence[object]], bool]


def _on_a_new_thread(function: Callable[[], _Version]) -> _Version:
    """Calls a function without this thread's modes and dispatch keys, which are a kernel's."""
    with compiler_internals.compile_lock(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, function).result()


class CompiledLoop:
    """A loop with its compiled versions, each of which is for some sizes."""

    def __init__(self, kind: Kind, step: StepGraph, decompositions: Decompositions) -> None:
        self.kind, self.step = kind, step
        self.decompositions = {**small_operators.decompositions(), **decompositions}
        self.is_on_cpu = all(x.is_cpu for node in step.nodes for x in tensors_of(node))
        shapes = (x.shape for node in step.nodes for x in tensors_of(node))
        self.has_small_steps = all(
            not free_unbacked_symbols(shape) and sizes.numel_hint(shape) <= _SMALL_NUMEL
            for shape in shapes
        )
        self.versions: dict[bool, list[_Version]] = {True: [], False: []}
        self.by_sizes: dict[object, _Version] = {}
        self.has_failed = False

    @functools.cached_property
    def checks(self) -> _Checks:
        return _Checks(self.step)

    def __call__(self, operands: Values) -> Values:
        is_whole = self.is_on_cpu and loops_in_cpp
        is_long = self.kind == Kind.WHILE or (self.kind == Kind.SCAN and len(operands.rows[0]) > 1)
        if is_whole and is_long and (version := self._version(operands, is_whole=True)):
            with self._threads(operands):
                return self._checked(version.call(*operands))
        is_worth_it = self.kind == Kind.WHEN or (is_long and not is_whole)
        return run_in_python(
            Loop(self.kind, self._one_step if is_worth_it else self.step), operands
        )

    def _one_step(self, operands: Values) -> Values:
        if not (version := self._version(operands, is_whole=False)):
            return self.step(operands)
        return self._checked(version.call(*operands))

    def _checked(self, flat: Sequence[Tensor]) -> Values:
        results, codes = self.checks.step.outputs.like(flat).split(self.step.outputs)
        self.checks.raise_any(codes.carry)
        return results

    @contextlib.contextmanager
    def _threads(self, operands: Values) -> Iterator[None]:
        """Keeps MKL on one thread for small steps, whose products take twice as long on two."""
        of_a_step = (x for x in (*operands.carry, *operands.whole) if isinstance(x, Tensor))
        if not self.has_small_steps or any(x.numel() > _SMALL_NUMEL for x in of_a_step):
            yield
            return
        before = compiler_internals.set_mkl_threads()(1)
        try:
            yield
        finally:
            compiler_internals.set_mkl_threads()(before)

    def _version(self, operands: Values, is_whole: bool) -> _Version | None:
        """Returns the code for a whole loop or for one step, or None if Inductor cannot make it."""
        key = is_whole, *(x.shape if isinstance(x, Tensor) else x for x in operands)
        if key in self.by_sizes or self.has_failed:
            return self.by_sizes.get(key)
        versions = self.versions[is_whole]
        if not (version := next((v for v in versions if v.accepts([*operands])), None)):
            try:
                version = _on_a_new_thread(functools.partial(self._compile, operands, is_whole))
            except Exception as error:
                self.has_failed = True
                reason = f"Inductor cannot compile a loop, which runs in Python instead: {error}"
                warnings.warn(f"There is a performance drop because {reason}", stacklevel=2)
                return None
            versions.append(version)
        self.by_sizes[key] = version
        return version

    def _examples(self, operands: Values, is_whole: bool) -> list[Any]:
        """Returns fake operands, with the number of steps symbolic.

        Constant sizes make quicker code. So a scan's first version fixes the others, unless they
        may be lengths too. Otherwise they are symbolic wherever they were in the trace.
        """
        symbols: dict[str, int] = {}
        has_inner_loop = any(getattr(x.target, "namespace", "") == "_vmap" for x in self.step.nodes)
        is_first_scan = is_whole and self.kind == Kind.SCAN and not self.versions[is_whole]
        is_fixed = is_first_scan and not has_inner_loop

        def size(value: int, traced: object) -> int:
            if isinstance(traced, int) or value < 2:
                return value
            if is_fixed and abs(value - len(operands.rows[0])) > 1:
                return value
            if str(traced) not in symbols:
                symbols[str(traced)] = compiler_internals.new_symbol(value, f"size{len(symbols)}")
            return symbols[str(traced)]

        def example(x: Any, node: fx.Node) -> object:
            if not isinstance(x, Tensor):
                return size(x, node.meta["val"])
            has_steps = is_whole and node in self.step.inputs.rows
            traced = ("steps", *node.meta["val"].shape) if has_steps else node.meta["val"].shape
            return torch.empty([*map(size, x.shape, traced)], dtype=x.dtype, device=x.device)

        return [*operands.map(example, self.step.inputs)]

    def _compile(self, operands: Values, is_whole: bool) -> _Version:
        start, fake_mode = time.perf_counter(), compiler_internals.fake_mode_for([])
        step = paddings.with_concatenations(self.checks.step)
        with fake_mode:
            examples = self._examples(operands, is_whole)
        # Inductor's C++ wrapper miscounts its inputs if one is a constant.
        is_input = [not isinstance(x, int) for x in examples]
        constants = [None if flag else x for x, flag in zip(examples, is_input, strict=True)]
        inputs = [*itertools.compress(examples, is_input)]

        def function(*flat: object) -> list[Tensor]:
            given = iter(flat)
            values = operands.like(next(given) if x is None else x for x in constants)
            return _whole_loop(self.kind, step, values) if is_whole else _fresh([*step(values)])

        in_cpp = self.is_on_cpu
        with torch.no_grad():
            with fake_mode, compiler_internals.python_dispatcher():
                module = make_fx(function, self.decompositions)(*inputs)
            options = _OPTIONS | {"cpp_wrapper": in_cpp}
            code = compiler_internals.compile_with_inductor(module, inputs, fake_mode, options)
        shape_env = fake_mode.shape_env
        guards = shape_env.produce_guards_expression(inputs, ignore_static=False) or "True"
        logs.about("loops").info(
            "Compiled a %s with %d operators in its step, in %.1f s.",
            *(self.kind.name.lower(), len(self.step.nodes), time.perf_counter() - start),
        )

        def accepts(flat: Sequence[object]) -> bool:
            if [None if flag else x for x, flag in zip(flat, is_input, strict=True)] != constants:
                return False
            given = [*itertools.compress(flat, is_input)]
            return bool(shape_env.evaluate_guards_expression(guards, given))

        return _Version(lambda *flat: code(*itertools.compress(flat, is_input)), accepts)
