"""The operator that computes a result again, where the one from factors has failed its check.

It writes the per-sample gradients out in the program's own order, a few samples at a time. A norm
and a weighted sum that both get here therefore see the same gradients, rounding errors included, so
clipping keeps its bound whatever a sample contains. See NOTE [ Cancellation among factors ].

The expression is passed to the operator as JSON, its "recipe", so that a graph from the compiler's
cache on disk needs nothing else. The recipe names each factor and index by its place in a list.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from .algebra import (
    Deferred,
    Expression,
    Factor,
    Index,
    Indices,
    Masked,
    NanToNum,
    Number,
    Piece,
    Plus,
    Product,
    Square,
    SumOver,
    children,
    finest,
    free_indices,
    narrowed,
    walk,
    without_outer_sums,
)
from .contraction import Evaluator, GraphWriter, count, in_program_order

#: About this many elements of a gradient are written out at once, and at least one sample's.
_ELEMENTS_AT_ONCE = 1 << 20
#: The expressions that consist of nothing but their children.
_COMBINATIONS: dict[str, Callable[..., Expression]] = {
    kind.__name__: kind for kind in (Product, Plus, Square, Deferred, Masked)
}


def _indices_of_products(x: Expression) -> list[Indices]:
    return [free_indices(part) for part in walk(x) if isinstance(part, Deferred)]


def slicing_index(piece: Piece) -> Indices:
    """Returns an index along which the work can be divided, usually the samples', or none."""
    outermost = free_indices(without_outer_sums(piece.expression))
    first, *others = _indices_of_products(piece.expression)
    shared = (i for i in first if i in outermost and all(i in other for other in others))
    return tuple(i for i in shared if i.can_split)[:1]


def where_failed(failed: Tensor, piece: Piece, result: Tensor, writer: GraphWriter) -> Tensor:
    """Adds a call of the operator to the graph, and returns the corrected result.

    `failed` has one element, or one for each position along the slicing index.
    """
    factors: list[Tensor] = []
    places: dict[Index, int] = {}

    def place(indices: Indices) -> list[int]:
        return [places.setdefault(index, len(places)) for index in indices]

    def encode(x: Expression) -> list[object]:
        fields: list[object] = [encode(child) for child in children(x)]
        if isinstance(x, Factor):
            one_hot = (x.one_hot,) if x.one_hot else ()
            fields = [len(factors), place(finest(x.indices)), place(one_hot)]
            factors.append(writer.read(x))
        elif isinstance(x, Number):
            # The divisor may be symbolic, so it is passed among the sizes.
            fields = [x.scale, *place((Index(x.divisor),))]
        elif isinstance(x, SumOver):
            fields.append(place(finest(x.indices)))
        elif isinstance(x, NanToNum):
            fields += x.numbers, x.limit, x.is_count
        return [type(x).__name__, *fields]

    recipe = [encode(piece.expression), place(piece.indices), place(slicing_index(piece))]
    arguments = failed, factors, [writer.size(index.size) for index in places], json.dumps(recipe)
    if writer.may_be_differentiated:
        result = torch.ops._vmap.recompute_if.default(result, *arguments)
    else:
        # Inductor removes this copy, but cannot remove the one inside the differentiable operator.
        result = result.clone(memory_format=torch.contiguous_format)
        torch.ops._vmap.recompute_into.default(result, *arguments)
    return result


def _decode(code: list[Any], factors: list[Tensor], indices: list[Index]) -> Expression:
    match code:
        case ["Factor", place, own_places, one_hot]:
            own = tuple(indices[n] for n in own_places)
            tensor = factors[place].reshape([i.size for i in own])
            return Factor(tensor, own, one_hot=indices[one_hot[0]] if one_hot else None)
        case ["Number", scale, divisor]:
            return Number(scale, indices[divisor].size)
        case ["SumOver", part, places]:
            return SumOver(_decode(part, factors, indices), tuple(indices[n] for n in places))
        case ["NanToNum", part, numbers, *options]:
            return NanToNum(_decode(part, factors, indices), tuple(numbers), *options)
    return _COMBINATIONS[code[0]](*(_decode(part, factors, indices) for part in code[1:]))


def _recompute_in_place(
    result: Tensor, failed: Tensor, factors: list[Tensor], sizes: list[int], recipe: str
) -> None:
    flags = failed.tolist()
    if not any(flags):
        return
    code, kept_places, sliced_places = json.loads(recipe)
    indices = [Index(size) for size in sizes]
    kept = [indices[n] for n in kept_places]
    whole = _decode(code, factors, indices)
    # Products of narrower numbers are exact in float64, but not every device has that type.
    ev = Evaluator(torch.float64 if result.device.type in ("cpu", "cuda") else result.dtype)

    def compute(x: Expression, order: list[Index]) -> Tensor:
        with internals.disable_autocast():
            return ev.run(in_program_order(x), [finest([i]) for i in order])

    if not sliced_places:
        result.copy_(compute(whole, kept))
        return
    index = indices[sliced_places[0]]
    largest = max(map(count, _indices_of_products(whole)))
    step = max(1, _ELEMENTS_AT_ONCE * index.size // largest)
    slices = [(at, Index(min(step, index.size - at))) for at in range(0, index.size, step)]
    if index not in kept:
        partial_sums = (compute(narrowed(whole, index, *part), kept) for part in slices)
        result.copy_(functools.reduce(torch.add, partial_sums))
        return
    for start, shorter in slices:
        if len(flags) == 1 or any(flags[start : start + step]):
            order = [shorter if i is index else i for i in kept]
            found = compute(narrowed(whole, index, start, shorter), order)
            result.narrow(kept.index(index), start, shorter.size).copy_(found)


def _recompute(result: Tensor, *args: Any) -> Tensor:
    result = result.clone(memory_format=torch.contiguous_format)
    _recompute_in_place(result, *args)
    return result


def _count_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.factor_count = len(inputs[2])


def _backward(ctx: Any, cotangent: Tensor) -> tuple[object, ...]:
    """Passes the cotangent on to the result from factors, which computes the same function."""
    return cotangent, None, [None] * ctx.factor_count, None, None


def _define(
    name: str, signature: str, kernel: Callable[..., object], fake: Callable[..., object]
) -> None:
    # The kernel reads a value, which a CUDA graph cannot record. Older releases have no tag for it.
    tags = [getattr(torch.Tag, tag, None) for tag in ("flexible_layout", "cudagraph_unsafe")]
    _library.define(name + signature, tags=[tag for tag in tags if tag is not None])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"_vmap::{name}", fake, lib=_library)


_library = torch.library.Library("_vmap", "FRAGMENT")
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
