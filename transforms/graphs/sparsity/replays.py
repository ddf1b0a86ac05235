"""Eager's fast path for a function that keeps making the same calls of torch.

Recording a tape under vmap and jvp costs several times the arithmetic of a small problem. So after
some calls, the function is run once on plain tensors, and its calls of torch are listed. If they
are all known to be pure, the ATen calls of their sparse Jacobian are traced. A later call runs the
function on plain tensors, sees that it makes the same calls on the same indices, and runs that
trace. Any other call takes the general way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core import internals, stock_functions, wrappers
from ...core.type_names import Function
from .. import compiler_internals
from . import plans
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
#: These tell only what the list of calls already determines.
_QUESTIONS = {
    *("__len__", "device", "dim", "dtype", "is_complex", "is_floating_point", "layout", "ndim"),
    *("numel", "shape", "size"),
}
_LITERALS = {bool, int, float, complex, str, type(None), type(...), torch.dtype, torch.device}
_SEQUENCES = {tuple, list, torch.Size}

#: An argument as a pair of its type and its content. A tensor's content is its number.
_Code = tuple[type, Any]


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


class _Departure(BaseException):
    """Ends a run before a call that may have an effect, so that the general way can start anew."""


def _is_integer(x: Tensor) -> bool:
    return not wrappers.is_inexact(x) and x.dtype not in (torch.bool, torch.uint8)


class _Watch(TorchFunctionMode):
    """Lists a run's calls of torch, and ends the run at one that a replay cannot stand for."""

    def __init__(self, is_checked: bool) -> None:
        super().__init__()
        #: Whether the calls will be compared with a program that has passed `_check`.
        self.is_checked = is_checked
        self.wants_gradients = torch.is_grad_enabled()
        self.has_departed = False
        self.calls: list[tuple[Function, _Code, _Code]] = []
        self.firsts: list[int] = []
        self.inputs: list[Tensor] = []
        self.descriptions: list[tuple[object, ...]] = []
        #: By id. `held` keeps the ids taken.
        self.codes: dict[int, _Code] = {}
        self.held: list[Tensor] = []
        self.made: list[Tensor] = []

    def depart(self) -> _Departure:
        self.has_departed = True
        return _Departure()

    def number(self, x: Tensor) -> _Code:
        code = self.codes[id(x)] = Tensor, len(self.held)
        self.held.append(x)
        return code

    def add_input(self, x: Tensor) -> _Code:
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
            raise self.depart()
        # A tensor with a history may have come from the arguments by a way that no mode sees.
        if x.grad_fn is not None or x.is_conj() or x.is_neg():
            raise self.depart()
        self.inputs.append(x)
        self.descriptions.append((len(self.held), x.shape, x.stride(), x.dtype, x.device))
        return self.number(x)

    def encode(self, x: Any) -> _Code:
        kind = type(x)
        if kind in _LITERALS:
            return kind, x
        if code := self.codes.get(id(x)):
            return code
        if kind in _SEQUENCES:
            return kind, [self.encode(y) for y in x]
        if kind is slice:
            return slice, [self.encode(y) for y in (x.start, x.stop, x.step)]
        if not isinstance(x, Tensor) or (x.requires_grad and self.wants_gradients):
            raise self.depart()
        return self.add_input(x)

    def __torch_function__(
        self, f: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kind = _kind(f)
        if kind == "question":
            return f(*args, **kwargs or {})
        # The forward of a custom Function runs with gradients off.
        if not kind or not torch.is_grad_enabled() or internals.are_transforms_active():
            raise self.depart()
        if kwargs and (kwargs.get("out") is not None or kwargs.get("inplace")):
            raise self.depart()
        options = self.encode([*kwargs.items()]) if kwargs else (list, [])
        self.calls.append((f, self.encode(args), options))
        self.firsts.append(len(self.held))
        result = f(*args, **kwargs or {})
        made = [result] if type(result) is Tensor else tensors_in([result])
        for x in made:
            # `to` and `contiguous` may return their argument.
            if id(x) not in self.codes:
                self.made.append(x)
            self.number(x)
        if not self.is_checked:
            self._check(f, tensors_in([*args, *(kwargs or {}).values()]), made)
        return result

    def _check(self, f: Function, operands: list[Tensor], made: list[Tensor]) -> None:
        """Rules out an index or a shape that depends on anything but the captured integers."""
        if not made or (any(map(_is_integer, made)) and not all(map(_is_integer, operands))):
            raise self.depart()
        is_plain_index = all(_is_integer(x) and x.dim() for x in operands[1:])
        if _name(f) == "__getitem__" and not is_plain_index:
            raise self.depart()
        if _name(f) == "where" and len(made) > 1:
            raise self.depart()


class _Run(NamedTuple):
    program: _Program
    inputs: list[Tensor]
    aux: list[Tensor]


def _watched(f: FlatFunction, primals: Sequence[Tensor], is_checked: bool) -> _Run | None:
    """Runs the function on plain tensors. Returns None if a replay cannot stand for that run."""
    watch = _Watch(is_checked)
    try:
        leaves = [x.detach().requires_grad_() for x in primals]
        for x in leaves:
            watch.add_input(x)
        with torch.enable_grad(), watch:
            results, aux = f(*leaves)
        codes = watch.encode(results)
    except _Departure:
        return None
    # TorchScript or an extension may have written into a tensor unseen.
    shared = {internals.address(x.untyped_storage()) for x in watch.inputs}
    if watch.has_departed or any(
        internals.version(x) and internals.address(x.untyped_storage()) not in shared
        for x in watch.made
    ):
        return None
    program = _Program(
        watch.calls, watch.descriptions, watch.firsts, codes, torch.get_default_dtype()
    )
    return _Run(program, [*primals, *watch.inputs[len(primals) :]], [x.detach() for x in aux])


def _decode(code: _Code, tensors: dict[int, Tensor]) -> Any:
    kind, content = code
    if kind is Tensor:
        return tensors[content]
    if kind in _LITERALS:
        return content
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


class _Trace(NamedTuple):
    program: _Program
    plan: Plan
    #: The values of the inputs that are neither real nor complex.
    indices: list[Tensor]
    #: Takes the inputs, and returns the values of the plan's blocks.
    compute: Callable[..., list[Tensor]]


def _indices(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in inputs if not wrappers.is_inexact(x)]


def _traced(run: _Run, count: int, plan_for: Callable[[FlatFunction], Plan]) -> _Trace:
    from torch.fx.experimental.proxy_tensor import make_fx

    from . import entrywise

    inputs = [x.detach() for x in run.inputs]
    plan = plan_for(_function_of(run.program, inputs[count:]))

    def compute(*given: Tensor) -> list[Tensor]:
        found = plans.products(_function_of(run.program, given[count:]), given[:count], plan)
        return plans.entries(found, given[:count], plan)[1]

    module = make_fx(compute)(*inputs)
    attributes = module.graph.find_nodes(op="get_attr", sort=False)
    entrywise.gather_early(module, {x: getattr(module, x.target) for x in attributes}, lift=False)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.alias.default):
        node.replace_all_uses_with(node.args[0])
    module.graph.eliminate_dead_code()
    module.recompile()
    return _Trace(run.program, plan, [x.clone() for x in _indices(inputs)], module.forward)


def _is_ordinary_call(primals: Sequence[Tensor]) -> bool:
    return not (
        internals.are_transforms_active()
        or internals.has_dual_level()
        or internals.function_mode_count()
        or internals.dispatch_mode_count()
        or compiler_internals.is_any_autocast_enabled()
        or torch.is_inference_mode_enabled()
        or any(x.is_inference() for x in primals)
        or (torch.is_grad_enabled() and any(x.requires_grad for x in primals))
    )


class Replayer:
    """The fast path of one function."""

    def __init__(self) -> None:
        self._wait = self._calls_left = _FIRST_WAIT
        #: The program of the last call, which is traced if the next call has it too.
        self._candidate: _Program | None = None
        self._trace: _Trace | None = None

    def _back_off(self) -> None:
        self._wait = self._calls_left = 2 * self._wait
        self._candidate = self._trace = None

    def entries(
        self, f: FlatFunction, primals: Sequence[Tensor], plan_for: Callable[[FlatFunction], Plan]
    ) -> Entries | None:
        """Returns the Jacobian's entries, or None if the caller must take the general way."""
        if not enabled or not _is_ordinary_call(primals):
            return None
        if self._calls_left > 0:
            self._calls_left -= 1
            return None
        trace = self._trace
        run = _watched(f, primals, is_checked=trace is not None)
        if run and trace is None and self._candidate is None:
            self._candidate = run.program
            return None
        if run and trace is None and run.program == self._candidate:
            # make_fx refuses to read a value, as a few formulas do.
            try:
                trace = self._trace = _traced(run, len(primals), plan_for)
            except RuntimeError:
                trace = None
        if not (run and trace and run.program == trace.program) or not all(
            map(torch.equal, _indices(run.inputs), trace.indices)
        ):
            self._back_off()
            return None
        with torch.no_grad():
            return trace.plan.blocks, trace.compute(*run.inputs), run.aux
