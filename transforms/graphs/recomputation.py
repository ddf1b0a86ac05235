"""The operator that computes a result again, where the one from factors has failed its check.

It writes the per-sample gradients out in the program's own order, a few samples at a time. A norm
and a weighted sum that both get here therefore see the same gradients, rounding errors included, so
clipping keeps its bound whatever a sample contains. See NOTE [ Cancellation among factors ].

The expression travels as text in the call, so a graph from the compiler's cache needs nothing else.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import internals
from .contraction import Evaluator, Writer, count, in_program_order
from .factors import (
    Expression,
    Factor,
    Index,
    Indices,
    Number,
    Plus,
    Product,
    Seed,
    Square,
    Sum,
    Total,
    children,
    free_indices,
    leaves,
    narrowed,
    walk,
    without_outer_sums,
)

#: About this many elements of a gradient are written out at once, and at least one sample's.
_ELEMENTS_AT_ONCE = 1 << 20
_KINDS: list[Any] = [Factor, Number, Product, Plus, Square, Total, Seed]


def _seeds(x: Expression) -> list[Seed]:
    return [part for part in walk(x) if isinstance(part, Seed)]


def slicing_index(piece: Sum) -> Indices:
    """Returns an index along which the work can be divided, usually the samples', or none."""
    outermost = free_indices(without_outer_sums(piece.expression))
    first, *others = map(free_indices, _seeds(piece.expression))
    shared = (i for i in first if i in outermost and all(i in other for other in others))
    return tuple(i for i in shared if i.can_split)[:1]


def where_failed(failed: Any, piece: Sum, result: Any, w: Writer) -> Any:
    """Adds the call. `failed` has one element, or one for each place along the slicing index."""
    factors: list[Any] = []
    numbers: dict[Index, int] = {}

    def number(indices: Indices) -> list[int]:
        return [numbers.setdefault(index, len(numbers)) for index in indices]

    def encode(x: Expression) -> list[Any]:
        fields: list[Any] = [encode(child) for child in children(x)]
        if isinstance(x, Factor):
            fields = [len(factors), number(leaves(x.indices)), number((x.hot,) if x.hot else ())]
            factors.append(w.read(x))
        elif isinstance(x, Number):
            fields = [x.scale, *number((Index(x.divisor),))]
        elif isinstance(x, Total):
            fields.append(number(leaves(x.indices)))
        return [_KINDS.index(type(x)), *fields]

    recipe = json.dumps(
        [encode(piece.expression), number(piece.indices), number(slicing_index(piece))]
    )
    sizes = [w.size(index.size) for index in numbers]
    if w.may_be_differentiated:
        return torch.ops._vmap.recompute_if.default(result, failed, factors, sizes, recipe)
    # Inductor removes this copy, but cannot remove the one inside the differentiable operator.
    result = torch.ops.aten.clone.default(result, memory_format=torch.contiguous_format)
    torch.ops._vmap.recompute_into.default(result, failed, factors, sizes, recipe)
    return result


def _decode(code: list[Any], factors: list[Tensor], indices: list[Index]) -> Expression:
    kind, fields = _KINDS[code[0]], code[1:]
    if kind is Factor:
        own, hot = (tuple(indices[n] for n in run) for run in fields[1:])
        return Factor(factors[fields[0]].reshape([i.size for i in own]), own, (), *hot)
    if kind is Number:
        return Number(fields[0], indices[fields[1]].size)
    first = _decode(fields[0], factors, indices)
    if kind is Total:
        return Total(first, tuple(indices[n] for n in fields[1]))
    if kind is Seed:
        return Seed(first, None)
    return kind(first, *(_decode(field, factors, indices) for field in fields[1:]))  # type: ignore[no-any-return]


def _recompute_in_place(
    result: Tensor, failed: Tensor, factors: list[Tensor], sizes: list[int], recipe: str
) -> None:
    flags = failed.tolist()
    if not any(flags):
        return
    code, *runs = json.loads(recipe)
    indices = [Index(size) for size in sizes]
    kept, sliced = ([indices[n] for n in run] for run in runs)
    whole = _decode(code, factors, indices)
    # Products of narrower numbers are exact in float64, but not every device has that type.
    w = Evaluator(torch.float64 if result.device.type in ("cpu", "cuda") else result.dtype)

    def compute(x: Expression, order: list[Index]) -> Any:
        with internals.disable_autocast():
            return w.grouped(in_program_order(x), [leaves([i]) for i in order])

    if not sliced:
        result.copy_(compute(whole, kept))
        return
    (index,) = sliced
    largest = max(count(free_indices(seed)) for seed in _seeds(whole))
    step = max(1, _ELEMENTS_AT_ONCE * index.size // largest)
    parts = {at: Index(min(step, index.size - at)) for at in range(0, index.size, step)}
    if index not in kept:
        result.copy_(sum(compute(narrowed(whole, index, *part), kept) for part in parts.items()))  # type: ignore[arg-type]
        return
    for start, part in parts.items():
        if len(flags) == 1 or any(flags[start : start + step]):
            order = [part if i is index else i for i in kept]
            found = compute(narrowed(whole, index, start, part), order)
            result.narrow(kept.index(index), start, part.size).copy_(found)


def _recompute(result: Tensor, *args: Any) -> Tensor:
    result = result.clone(memory_format=torch.contiguous_format)
    _recompute_in_place(result, *args)
    return result


def _count_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.factor_count = len(inputs[2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Both ways compute one function, so the derivative is that of the result from factors."""
    return gradient, None, [None] * ctx.factor_count, None, None


def _define(
    name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    # The kernel reads a value, which a CUDA graph cannot record. Older releases have no tag for it.
    tags = [getattr(torch.Tag, tag, None) for tag in ("flexible_layout", "cudagraph_unsafe")]
    _library.define(name + signature, tags=[tag for tag in tags if tag is not None])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"_vmap::{name}", fake, lib=_library)


_library: Any = torch.library.Library("_vmap", "FRAGMENT")
_ARGUMENTS = "result, Tensor failed, Tensor[] factors, SymInt[] sizes, str recipe"
_define("recompute_into", f"(Tensor(a!) {_ARGUMENTS}) -> ()", _recompute_in_place, lambda *_: None)
_define(
    "recompute_if",
    f"(Tensor {_ARGUMENTS}) -> Tensor",
    _recompute,
    lambda x, *_: x.new_empty(x.shape),
)
torch.library.register_autograd(
    "_vmap::recompute_if", _backward, setup_context=_count_factors, lib=_library
)
