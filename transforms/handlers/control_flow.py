"""cond, while_loop, scan and map under transforms, as the Python that they stand for.

Where the samples disagree on a predicate, each way runs once for the samples that take it, with the
others as riders, and then each sample picks its own result. So the vmap does not split.

The handlers also get the calls in a forward_ad.dual_level, whose tangents torch's operators drop.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..autograd import checkpoint_tape
from ..core import internals, levels, tracing, wrappers
from ..core.internals import tree_leaves, tree_map, tree_map_only
from ..core.type_names import Function, PyTree
from ..runs import ways
from ..runs.run import running, unchecked
from .dropped_tangents import call_stock


def is_traced() -> bool:
    """Whether a graph is being made, which must keep both ways."""
    return tracing.is_traced() or any(v.kind == levels.FUNCTIONALIZE for v in levels.stack())


def _note_use() -> None:
    for run in running():
        run.uses_control_flow = True


def _read(predicate: Tensor) -> bool:
    """Parts the samples by the predicate. Their later runs will agree on it, and not read it."""
    with unchecked():
        return bool(predicate)


def _vote(predicate: Tensor | bool) -> tuple[ways.Takers, ways.Takers] | bool:
    """Returns what all samples say, or else those that say yes and those that say no."""
    if not isinstance(predicate, Tensor) or not wrappers.mapping_levels(predicate):
        return bool(predicate)
    if not (sides := ways.vote(predicate)):
        return bool(predicate)
    yes, no = sides
    return (yes, no) if yes and no else yes is not None


def _as_flag(predicate: Tensor | bool) -> Tensor | bool:
    return predicate.reshape(()).bool() if isinstance(predicate, Tensor) else predicate


class _RaisedForOthers(Exception):
    """A way has raised, but the run goes on with samples that do not take it."""


def _only_for(takers: ways.Takers, is_taken: Tensor, f: Callable[[], Any]) -> Any:
    try:
        # A checkpoint would replay the way's calls for all samples.
        with checkpoint_tape.paused(), ways.only_for(takers):
            return f()
    except Exception as error:
        # Only the samples that take the way may see its exception.
        if _read(is_taken):
            raise
        raise _RaisedForOthers from error


def _can_select(first: PyTree, second: PyTree) -> bool:
    def fits(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        return not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b)

    (ours, spec), (theirs, other) = internals.tree_flatten(first), internals.tree_flatten(second)
    return bool(spec == other) and all(map(fits, ours, theirs))


def _select(is_first: Tensor, first: PyTree, second: PyTree) -> Any:
    def choose(a: Any, b: Any) -> Any:
        return a.where(is_first.to(a.device), b) if isinstance(a, Tensor) else a

    return tree_map(choose, first, second)


def cond(
    stock: Function,
    pred: Any,
    true_fn: Function,
    false_fn: Function,
    operands: Sequence[Any] = (),
) -> Any:
    """Handles torch.cond."""
    is_valid = isinstance(pred, Tensor) and pred.numel() == 1 and isinstance(operands, tuple | list)
    if not is_valid or is_traced():
        return call_stock(stock, pred, true_fn, false_fn, operands)
    _note_use()
    pred, scopes, results = _as_flag(pred), ways.Scopes(), dict[bool, PyTree]()
    # Samples may leave the run during a way, so the others vote again after each.
    while not isinstance(sides := _vote(pred), bool) and len(results) < 2:
        way = not results
        call = functools.partial(true_fn if way else false_fn, *operands)
        with scopes.of(way), contextlib.suppress(_RaisedForOthers):
            results[way] = _only_for(sides[not way], pred if way else ~pred, call)
    if not isinstance(sides, bool):
        if _can_select(results[True], results[False]):
            return _select(pred, results[True], results[False])
        sides = _read(pred)
    if sides not in results:
        with scopes.of(sides):
            results[sides] = (true_fn if sides else false_fn)(*operands)
    return ways.mapped_like(pred, results[sides])


def while_loop(stock: Function, cond_fn: Function, body_fn: Function, carried_inputs: Any) -> Any:
    """Handles torch.while_loop. It goes on until all samples have stopped."""
    if not isinstance(carried_inputs, tuple | list) or is_traced():
        return call_stock(stock, cond_fn, body_fn, carried_inputs)

    def step(state: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
        state = tuple(body_fn(*state))
        return state, _as_flag(cond_fn(*state))

    _note_use()
    state = tree_map_only(Tensor, torch.clone, tuple(carried_inputs))
    goes: Any = _as_flag(cond_fn(*state))
    scopes = ways.Scopes()
    for number in itertools.count():
        state = ways.mapped_like(goes, state) if isinstance(goes, Tensor) else state
        if (sides := _vote(goes)) is False:
            break
        with scopes.of(number), contextlib.suppress(_RaisedForOthers):
            if sides is True:
                state, goes = step(state)
                continue
            after, goes_on = _only_for(sides[0], goes, functools.partial(step, state))
            if _can_select(after, state):
                state, goes = _select(goes, after, state), goes & goes_on
            elif _read(goes):
                state, goes = after, goes_on
    return state


@functools.cache
def _scan_layout(stock: Any) -> tuple[bool, bool]:
    """Releases differ on whether the steps' results go along `dim`, and in the order of `xs`."""
    with levels.outside(), torch.no_grad(), internals.DisableTorchFunction():
        xs = torch.arange(6.0, device="cpu").view(3, 2)
        ys = stock(lambda c, x: (c.clone(), x.clone()), xs[0], xs, dim=1, reverse=True)[1]
        return ys.shape == xs.shape, bool(ys[0, 0] == 0)


def scan(stock: Any, combine_fn: Any, init: Any, xs: Any, **options: Any) -> Any:
    dim, reverse, leaves = options.get("dim", 0), options.get("reverse", False), tree_leaves(xs)
    lengths = {x.size(dim) if isinstance(x, Tensor) else 0 for x in leaves}
    # From 2.14 scan also takes a length, which must be that of the inputs.
    lengths |= {options.get("length")} - {None}
    is_known = bool(leaves) and options.keys() <= {"dim", "reverse", "length"}
    if len(lengths) != 1 or 0 in lengths or not is_known or is_traced():
        return call_stock(stock, combine_fn, init, xs, **options)
    _note_use()
    dim %= leaves[0].dim()
    along_dim, as_given = _scan_layout(stock) if dim or reverse else (False, True)
    slices = {id(x): x.unbind(dim) for x in leaves}
    carry, steps = init, []
    for t in range(lengths.pop())[:: -1 if reverse else 1]:
        carry, y = combine_fn(carry, tree_map(lambda x, t=t: slices[id(x)][t], xs))
        steps.append(y)

    def stack(*ys: Any) -> Any:
        if ys[0] is None:
            return None
        return torch.stack(ys, dim if along_dim and dim <= ys[0].dim() else 0)

    return carry, tree_map(stack, *steps[:: -1 if reverse and as_given else 1])


def map_rows(stock: Function, f: Function, xs: PyTree, *args: PyTree) -> PyTree:
    """Handles torch's map, which calls `f` on each row of `xs` and stacks the results."""
    leaves, spec = internals.tree_flatten(xs)
    lengths = {len(x) if isinstance(x, Tensor) and x.dim() else 0 for x in leaves}
    if len(lengths) != 1 or 0 in lengths or is_traced():
        return call_stock(stock, f, xs, *args)
    _note_use()
    rows = zip(*(x.unbind() for x in leaves), strict=True)
    results = [f(internals.tree_unflatten(row, spec), *args) for row in rows]
    return tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *results)
