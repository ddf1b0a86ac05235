"""Lets a vmap over no samples, such as an empty Poisson batch, run any function.

Many kernels and batch rules refuse an empty batch, or cannot work out one sample's shape from it.
Its results have no values, though. So each operator is called on one made-up sample, which gives
the shapes and types, and the results are then emptied.

Python may also read a value, as in `if mask.all():`. No answer is wrong for no samples, but one may
lead to the function's own `raise`, or keep a loop from ending. Then the other answer is tried.
"""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import internals, levels, modes, tracing, wrappers
from ..core.logs import users_frame
from ..core.type_names import Function
from . import writes
from .out_arguments import by_schema

#: A file, a line, and the place of an instruction in its function.
_Place = tuple[str, int, int]

#: A place gets the other answer after this many reads, and an error after the second number.
_READS_PER_ANSWER, _MOST_READS = 64, 1024


class _Answers:
    """The made-up answers to one call of a vmap's function."""

    def __init__(self) -> None:
        #: The places whose first answer has led to an error.
        self.reversed: set[_Place] = set()
        #: How often each place has read a value. That of the latest read comes last.
        self.reads: collections.Counter[_Place] = collections.Counter()
        #: The results of `all`. With no samples it holds, as `any` does not.
        self.conjunctions: list[Tensor] = []

    def next(self, stacked: Tensor) -> bool:
        """Returns the value to read. At first that is one for a number, and True only for `all`."""
        frame = users_frame()
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_lasti
        count = self.reads[place] = self.reads.pop(place, 0) + 1
        if count > _MOST_READS:
            raise RuntimeError(
                f"vmap: {place[0]}:{place[1]} keeps reading values, but the batch has no samples. "
                "Skip the call for an empty batch."
            )
        is_late = count // _READS_PER_ANSWER % 2 == 1
        is_true = stacked.dtype != torch.bool or any(stacked is x for x in self.conjunctions)
        return is_true ^ (place in self.reversed) ^ is_late


def trying_other_answers(func: Function) -> Function:
    """Wraps the function of an empty vmap. If all tries fail, the first one's error stands."""

    @functools.wraps(func, updated=())
    def run(*args: object, **kwargs: object) -> object:
        level = internals.current_level()
        answers, errors = levels.state(level).part(_Answers), []
        while True:
            answers.reads.clear()
            try:
                return func(*args, **kwargs)
            except Exception as error:
                errors.append(error)
            untried = [place for place in answers.reads if place not in answers.reversed]
            # Another call would repeat the function's writes into shared tensors.
            written = levels.run_at(level).parts.get(writes.Writes)
            if not untried or (written and written.early):
                raise errors[0]
            answers.reversed.add(untried[-1])

    return run


def made_up_value(tensor: Tensor) -> Tensor | None:
    """Returns a plain tensor for Python to read, if an empty vmap maps this one."""
    inner = tensor
    while internals.is_functorch_wrapped_tensor(inner):
        level, dim = internals.maybe_get_level(inner), internals.maybe_get_bdim(inner)
        inner = internals.get_unwrapped(inner)
        if dim >= 0 and not inner.shape[dim]:
            value = levels.state(level).part(_Answers).next(inner)
            with levels.outside():
                return torch.full(tensor.shape, value, dtype=tensor.dtype, device=tensor.device)
    return None


def _call_on_one_sample(
    op: internals.OpOverload, values: Sequence[object], randomness: str, answer: bool | None
) -> list[Any]:
    """Makes the call one level down, in a vmap of its own. Returns its results with no samples."""
    level = levels.depth() + 1
    leaves, spec = internals.tree_flatten(list(values))
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
    operands = {i: internals.unwrap_batched(leaves[i], level) for i in places}
    arguments = zip(internals.schema(op).arguments, values, strict=False)
    # LAPACK counts pivots from one, and a zero makes it write out of bounds.
    pivots = {id(value) for argument, value in arguments if "pivots" in argument.name}

    def made_up(x: Tensor, dim: int | None, are_pivots: bool) -> Tensor:
        if dim is None:
            return x.clone() if internals.schema(op).is_mutable else x
        # Zero is a valid index, and one a valid divisor or weight. A mask selects everything.
        is_one = wrappers.is_inexact(x) or x.dtype == torch.bool
        value = are_pivots or (is_one if answer is None else answer)
        return x.new_full((1, *x.shape[:dim], *x.shape[dim + 1 :]), value)

    with modes.without_derivatives():
        samples = {i: made_up(*pair, id(leaves[i]) in pivots) for i, pair in operands.items()}
        with internals.vmap_level(1, randomness):
            for i, x in samples.items():
                samples[i] = x if operands[i][1] is None else internals.add_batch_dim(x, 0, level)
            given = [samples.get(i, x) for i, x in enumerate(leaves)]
            args, kwargs = by_schema(op, internals.tree_unflatten(given, spec))
            results = op(*args, **kwargs)

    # Sums of no elements, through which autograd outside gives each operand a gradient of zero.
    # `emptied` takes their exponential, so that this gradient has a graph of its own.
    inexact = (x for x, _ in operands.values() if wrappers.is_inexact(x))
    links = [x.unsqueeze(0)[:0].sum().real for x in inexact if x.layout == torch.strided]

    def emptied(y: Tensor) -> tuple[Tensor, int | None]:
        written = next((i for i, x in samples.items() if x is y), None)
        if written is not None and internals.schema(op).is_mutable:
            return operands[written]
        inner, dim = internals.unwrap_batched(y, level)
        if dim is None:
            return inner, None
        empty = inner.new_empty((0, *y.shape))
        if links and wrappers.is_inexact(y):
            empty = (
                empty + functools.reduce(torch.add, [x.to(y.device, y.dtype) for x in links]).exp()
            )
        return empty, 0

    def wrapped(y: Tensor) -> Tensor:
        inner, dim = emptied(y)
        return inner if dim is None else internals.add_batch_dim(inner, dim, level)

    results = internals.tree_map_only(Tensor, wrapped, results)
    return list(results) if len(internals.schema(op).returns) > 1 else [results]


def _goes_to_its_rule_first(op: internals.OpOverload) -> bool:
    """Returns whether to try the batch rule on the empty batch, before a made-up sample."""
    schema = internals.schema(op)
    # Forward mode relies on the strides of those zeros, which a made-up sample would not keep.
    if _is_read(op) or op.overloadpacket is torch.ops.aten._new_zeros_with_same_feature_meta:
        return True
    # A user's operator may have side effects, and the rule of a view, a write or a pointwise
    # operator gets no shape wrong. But a tracer would report each error of a fake kernel.
    is_alias = any(result.alias_info for result in schema.returns)
    is_safe = (
        op.namespace != "aten" or is_alias or schema.is_mutable or torch.Tag.pointwise in op.tags
    )
    return is_safe and not tracing.is_traced()


def _is_read(op: internals.OpOverload) -> bool:
    return any("Tensor" not in str(result.type) for result in internals.schema(op).returns)


def results_of(op: internals.OpOverload, values: Sequence[object], has_failed: bool) -> list[Any]:
    """Returns the results of a call at the level of an empty vmap, or [] to leave it to the rule.

    C++ asks before it tries the rule, and again if that has failed.
    """
    if not internals.schema(op).returns or torch.Tag.inplace_view in op.tags:
        return []
    if has_failed and tracing.is_traced():
        return []
    if not has_failed and _goes_to_its_rule_first(op):
        return []
    level = levels.stack()[-1]
    given = levels.state(level.number).part(_Answers)
    # What fills the sample: None leaves that to each dtype, and the second try is all ones.
    answers: list[bool | None] = [None, True]
    if _is_read(op) and isinstance(values[0], Tensor):
        answers = [given.next(internals.unwrap_batched(values[0], level.number)[0])]
    for answer in answers:
        with contextlib.suppress(Exception), levels.outside(1):
            results = _call_on_one_sample(op, values, level.randomness, answer)
            tensors = (y for y in internals.tree_leaves(results) if isinstance(y, Tensor))
            # A result that all samples share, as that of a check, may depend on the made-up one.
            is_empty = all(internals.maybe_get_level(y) == level.number for y in tensors)
            if op.overloadpacket is torch.ops.aten.all:
                given.conjunctions.append(internals.unwrap_batched(results[0], level.number)[0])
            return results if is_empty or has_failed else []
    return []
