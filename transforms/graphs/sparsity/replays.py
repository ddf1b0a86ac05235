"""Eager's fast path for a function that keeps making the same calls of torch.

Recording a tape costs several times the arithmetic of a small problem. So after some calls, the
function is run under plain autograd, and its calls of torch are listed. If they are all known to be
pure, and twice the same, the ATen calls of their sparse Jacobian are traced. A later call sees that
the function makes the same calls on the same indices, and runs that trace. If it has not, its
autograd graph goes the general way. In either case the function runs once, and to its end.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ...autograd import nested_passes
from ...core import internals, memory, stock_functions, wrappers
from ...core.eager_modes import EagerMode
from ...core.type_names import Function
from .. import compiler_internals
from . import planning, plans
from .plans import Entries, FlatFunction, Plan
from .tapes import tensors_in

#: Tests turn the fast path off, to compare it with the general way.
enabled = True

#: Tracing costs about as much as this many calls save. The wait doubles after each trace in vain.
_FIRST_WAIT = 8

#: With the pointwise operators, these draw nothing, write into nothing, and give shapes that depend
#: on no value. Indexing with a mask is the exception, which `_Watch` rules out.
_PURE = {
    "__getitem__", "__eq__", "__invert__", "__pow__", "__rdiv__", "__rmatmul__", "__rpow__",
    "__rsub__", "__rtruediv__", "addmm", "arange", "bmm", "cat", "chunk", "concatenate",
    "contiguous", "conv1d", "conv2d", "conv3d", "cross", "cumsum", "detach", "diag", "diagonal",
    "diff", "dot", "double", "einsum", "expand", "expand_as", "eye", "flatten", "flip", "float",
    "full_like", "gather", "index_add", "index_select", "linalg_cross", "linalg_norm",
    "linalg_vector_norm", "linear", "linspace", "matmul", "mean", "mm", "movedim", "mv", "narrow",
    "new_ones", "new_zeros", "norm", "ones", "ones_like", "outer", "pad", "permute", "prod",
    "repeat", "reshape", "roll", "scatter_add", "select", "split", "squeeze", "stack", "sum", "t",
    "tile", "to", "transpose", "tril", "triu", "unbind", "unflatten", "unfold", "unsqueeze", "view",
    "view_as", "where", "zeros", "zeros_like", "T", "mT",
}  # fmt: skip
#: Questions about shapes and dtypes need no record, since the other calls determine the answers.
_QUESTIONS = {
    *("__len__", "device", "dim", "dtype", "is_complex", "is_floating_point", "layout", "ndim"),
    *("numel", "shape", "size"),
}
_LITERALS = {bool, int, float, complex, str, type(None), type(...), torch.dtype, torch.device}
_SEQUENCES = {tuple, list, torch.Size}

#: An argument as a pair of its type and its content. A tensor's content is its number.
_Code = tuple[type, Any]
#: Finds the plan of a function by the general way.
PlanFor = Callable[[FlatFunction], Plan]


def _name(function: Any) -> str:
    """Returns the name of one of torch's own functions or properties, and "" for any other."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return str(getattr(function.__self__, "__name__", ""))
    return name if stock_functions.is_stock(function) else ""


@functools.lru_cache(maxsize=1024)
def _kind(function: Function) -> str:
    """Returns "pure", "question", or "" for a function that a replay must not stand for."""
    name = _name(function)
    if name in _PURE or name in _QUESTIONS:
        return "pure" if name in _PURE else "question"
    if not name or name.endswith("_") or not hasattr(torch.ops.aten, name):
        return ""
    packet = getattr(torch.ops.aten, name)
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    is_pure = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return "pure" if is_pure and name != "equal" else ""


class _Program(NamedTuple):
    """The calls of one run. Tensors are numbered in the order in which the run meets them."""

    calls: list[tuple[Function, _Code, _Code]]
    #: The number, shape, strides, dtype and device of each argument and each captured tensor.
    inputs: list[tuple[object, ...]]
    #: The number of the first result of each call.
    firsts: list[int]
    results: _Code
    default_dtype: torch.dtype


class _Departure(Exception):
    """Says that a replay cannot stand for a call. It never reaches the user's function."""


def _is_integer(x: Tensor) -> bool:
    return not wrappers.is_inexact(x) and x.dtype not in (torch.bool, torch.uint8)


class _Watch(TorchFunctionMode):
    """Lists a run's calls of torch, up to the first that a replay cannot stand for."""

    def __init__(self, is_checked: bool) -> None:
        super().__init__()
        #: Whether the calls will be compared with a program that has passed all checks.
        self.is_checked = is_checked
        self.wants_gradients = torch.is_grad_enabled()
        self.dtype = torch.get_default_dtype()
        self.has_departed = False
        self.calls: list[tuple[Function, _Code, _Code]] = []
        self.firsts: list[int] = []
        self.inputs: list[Tensor] = []
        self.descriptions: list[tuple[object, ...]] = []
        #: By id. `held` keeps the ids taken.
        self.codes: dict[int, _Code] = {}
        self.held: list[Tensor] = []
        self.made: list[Tensor] = []

    def number(self, x: Tensor) -> _Code:
        code = self.codes[id(x)] = Tensor, len(self.held)
        self.held.append(x)
        return code

    def add_input(self, x: Tensor) -> _Code:
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
            raise _Departure
        # A tensor with a history may have come from the arguments by a way that no mode sees.
        if x.grad_fn is not None or x.is_conj() or x.is_neg():
            raise _Departure
        # A constant that an earlier call has cached is still in that call's wrapper.
        self.inputs.append(wrappers.without_dead(x))
        self.descriptions.append((len(self.held), x.shape, x.stride(), x.dtype, x.device))
        return self.number(x)

    def encode(self, x: Any) -> _Code:
        kind = type(x)
        if kind in _LITERALS:
            # -0.0 equals 0.0.
            return kind, repr(x) if kind is float and not x else x
        if code := self.codes.get(id(x)):
            return code
        if kind in _SEQUENCES:
            return kind, [self.encode(y) for y in x]
        if kind is slice:
            return slice, [self.encode(y) for y in (x.start, x.stop, x.step)]
        if not isinstance(x, Tensor) or (x.requires_grad and self.wants_gradients):
            raise _Departure
        return self.add_input(x)

    def __torch_function__(
        self, f: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if self.has_departed or (kind := _kind(f)) == "question":
            return f(*args, **kwargs or {})
        try:
            self._add_call(kind, f, args, kwargs)
        except _Departure:
            self.has_departed = True
        result = f(*args, **kwargs or {})
        made = [result] if type(result) is Tensor else tensors_in([result])
        for x in made:
            # `to` and `contiguous` may return their argument.
            if id(x) not in self.codes:
                self.made.append(x)
            self.number(x)
        if not self.is_checked and not _has_fixed_indices(
            f, [*args, *(kwargs or {}).values()], made
        ):
            self.has_departed = True
        return result

    def _add_call(self, kind: str, f: Function, args: Any, kwargs: Any) -> None:
        # The forward of a custom Function runs with gradients off.
        if not kind or not torch.is_grad_enabled() or internals.are_transforms_active():
            raise _Departure
        if compiler_internals.is_any_autocast_enabled() or torch.get_default_dtype() != self.dtype:
            raise _Departure
        if kwargs and (kwargs.get("out") is not None or kwargs.get("inplace")):
            raise _Departure
        options = self.encode([*kwargs.items()]) if kwargs else (list, [])
        self.calls.append((f, self.encode(args), options))
        self.firsts.append(len(self.held))

    def program(self, results: list[Tensor]) -> _Program | None:
        if self.has_departed or not all(id(y) in self.codes for y in results):
            return None
        # TorchScript or an extension may have written into a tensor unseen.
        written = {memory.memory_of(x) for x in self.made if internals.version(x)}
        if written and not written <= set(map(memory.memory_of, self.inputs)):
            return None
        return _Program(
            self.calls, self.descriptions, self.firsts, self.encode(results), self.dtype
        )


def _has_fixed_indices(f: Function, args: list[object], made: list[Tensor]) -> bool:
    """Rules out an index or a shape that depends on anything but the captured integers."""
    operands = tensors_in(args)
    if not made or (any(map(_is_integer, made)) and not all(map(_is_integer, operands))):
        return False
    if _name(f) == "__getitem__":
        return all(_is_integer(x) and x.dim() for x in operands[1:])
    return _name(f) != "where" or len(operands) > 1 or len(args) > 1


def _plain_vjp(f: Function, *primals: Tensor, has_aux: bool = False) -> tuple[Any, ...]:
    """Does what torch.func.vjp does for lists of tensors, but with plain autograd."""
    leaves = [x.detach().requires_grad_() for x in primals]
    with torch.enable_grad():
        results, aux = f(*leaves) if has_aux else (f(*leaves), None)

    def pull(cotangents: list[Tensor]) -> Sequence[Tensor]:
        live = [(y, v) for y, v in zip(results, cotangents, strict=True) if y.requires_grad]
        if not live:
            return [*map(torch.zeros_like, leaves)]
        ys, vs = zip(*live, strict=True)
        return torch.autograd.grad(
            ys, leaves, vs, True, torch.is_grad_enabled(), materialize_grads=True
        )

    return results, pull, aux


class Watched:
    """One call of the function under plain autograd, and its program if a replay can have one."""

    def __init__(self, f: FlatFunction, primals: Sequence[Tensor], is_checked: bool) -> None:
        watch = _Watch(is_checked)

        def watched(*leaves: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            self._leaves = leaves
            try:
                for x in leaves:
                    watch.add_input(x)
            except _Departure:
                watch.has_departed = True
            with watch:
                return f(*leaves)

        self.run = plans.Run(watched, primals, _plain_vjp)
        self.program = watch.program(self.run.results)
        self.inputs = watch.inputs

    def without_own_history(self, found: Entries) -> Entries:
        """Detaches the values and the aux, unless they need a gradient in a captured tensor."""
        blocks, values, aux = found
        leaves = set(map(id, nested_passes.leaves_of([*self.run.results, *aux])))
        if torch.is_grad_enabled() and not leaves <= set(map(id, self._leaves)):
            return found
        return blocks, [x.detach() for x in values], self.detached_aux()

    def detached_aux(self) -> list[Tensor]:
        """Returns the aux without its history. A captured tensor stays as it is."""
        own = set(map(id, self._leaves))
        return [x.detach() if x.grad_fn or id(x) in own else x for x in self.run.aux]


def _decode(code: _Code, tensors: dict[int, Tensor]) -> Any:
    kind, content = code
    if kind is Tensor:
        return tensors[content]
    if kind in _LITERALS:
        return float(content) if kind is float else content
    items = [_decode(x, tensors) for x in content]
    return slice(*items) if kind is slice else kind(items)


def _function_of(program: _Program, captured: Sequence[Tensor]) -> FlatFunction:
    def run(*primals: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        numbers: list[Any] = [description[0] for description in program.inputs]
        tensors = dict(zip(numbers, [*primals, *captured], strict=True))
        for (f, args, kwargs), first in zip(program.calls, program.firsts, strict=True):
            result = f(*_decode(args, tensors), **dict(_decode(kwargs, tensors)))
            tensors.update(enumerate(tensors_in([result]), first))
        return _decode(program.results, tensors), []

    return run


def _indices(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in inputs if not wrappers.is_inexact(x)]


class _Tracer(EagerMode):
    """Builds the graph of the ATen calls inside it. make_fx would disturb the other threads."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.root = fx.Graph(), torch.nn.Module()
        #: By a tensor's address. The node's value keeps that taken.
        self.nodes: dict[int, fx.Node] = {}
        self.constants: dict[fx.Node, Tensor] = {}
        for i, x in enumerate(inputs):
            self._name(x, self.graph.placeholder(f"input{i}"))

    def _name(self, value: object, node: fx.Node) -> None:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self.nodes[internals.address(value)] = node
        elif isinstance(value, list | tuple):
            for i, x in enumerate(value):
                self._name(x, self.graph.call_function(operator.getitem, (node, i)))
        elif value is not None and node.all_input_nodes:
            # It has read a value.
            raise _Departure

    def node_of(self, x: Tensor) -> fx.Node:
        if internals.address(x) not in self.nodes:
            if not planning.role_of(x):
                raise _Departure
            setattr(self.root, name := f"plan{len(self.constants)}", x)
            self._name(x, node := self.graph.create_node("get_attr", name))
            self.constants[node] = x
        return self.nodes[internals.address(x)]

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        given = internals.tree_map_only(Tensor, self.node_of, (args, kwargs or {}))
        with internals.with_lazy_values():
            result = op(*args, **kwargs or {})
        self._name(result, self.graph.call_function(op, *given))
        return result


class Trace:
    """The ATen calls that compute the entries of one program, for one set of indices."""

    def __init__(self, watched: Watched, program: _Program, plan_for: PlanFor) -> None:
        from . import entrywise

        inputs, count = [x.detach() for x in watched.inputs], len(watched.run.primals)
        function = _function_of(program, inputs[count:])
        self._program, self._plan = program, plan_for(function)
        self._indices = [x.clone() for x in _indices(inputs)]
        with _Tracer(inputs) as tracer:
            run = plans.Run(function, inputs[:count], torch.func.vjp)
            values = plans.entries(run, self._plan)[1]
        tracer.graph.output([tracer.node_of(wrappers.plain(x)) for x in values])

        module = fx.GraphModule(tracer.root, tracer.graph)
        entrywise.gather_early(module, tracer.constants, lift=False)
        for node in module.graph.nodes:
            node.meta.clear()
            if node.target in (torch.ops.aten.alias.default, torch.ops.aten.detach.default):
                node.replace_all_uses_with(node.args[0])
        module.graph.eliminate_dead_code()
        module.recompile()
        self._compute = module.forward

    def applies_to(self, watched: Watched) -> bool:
        if watched.program != self._program:
            return False
        return all(map(torch.equal, _indices(watched.inputs), self._indices))

    def entries(self, watched: Watched) -> Entries:
        with torch.no_grad():
            values = self._compute(*watched.inputs)
        return self._plan.blocks, values, watched.detached_aux()


def _is_ordinary_call(primals: Sequence[Tensor]) -> bool:
    return not (
        internals.are_transforms_active()
        or internals.has_dual_level()
        or internals.function_mode_count()
        or internals.dispatch_mode_count()
        or compiler_internals.is_any_autocast_enabled()
        or any(type(x) not in (Tensor, torch.nn.Parameter) or x.is_inference() for x in primals)
        or (torch.is_grad_enabled() and any(x.requires_grad for x in primals))
    )


class Replayer:
    """The fast path of one function."""

    def __init__(self) -> None:
        self._wait = self._calls_left = _FIRST_WAIT
        #: The program of the last call, which is traced if the next call has it too.
        self._candidate: _Program | None = None
        self.trace: Trace | None = None
        #: Set where plain autograd would not do: for a custom Function, which vmap must take as a
        #: whole, and for an object in the aux, whose tensors would keep their history.
        self.is_ruled_out = False

    def is_due(self, primals: Sequence[Tensor]) -> bool:
        """Returns whether this call is to be watched."""
        if not enabled or self.is_ruled_out or not _is_ordinary_call(primals):
            return False
        self._calls_left -= 1
        return self._calls_left < 0

    def learn_from(self, watched: Watched, plan_for: PlanFor) -> None:
        """Takes note of a call for which there was no trace."""
        program, candidate, self._candidate = watched.program, self._candidate, None
        if program and not candidate and not self.trace:
            self._candidate = program
            return
        self.trace = None
        if program and program == candidate:
            # A few formulas read a value, or make a tensor that the tracer does not see.
            with contextlib.suppress(_Departure, RuntimeError), torch.no_grad():
                self.trace = Trace(watched, program, plan_for)
                return
        self._wait = self._calls_left = max(2 * self._wait, 1)
