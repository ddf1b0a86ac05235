"""Runs a backward pass in which weight gradients wait as factors, or are never formed at all.

The work is done in C++; see NOTE [ Deferred gradients ] in DeferredGradients.cpp.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core import internals

T = TypeVar("T")

#: Tests turn it off, to compare it with a pass in which each node forms its own gradient.
enabled = True


class Place(NamedTuple):
    """Elements of a weight, as the arguments of as_strided on a contiguous one."""

    #: [G, m, n]: G matrices, where G is 1 except for bmm and a grouped convolution.
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Term(NamedTuple):
    """What one use of a weight adds to its gradient at a place, from T positions."""

    #: The weight's number among the inputs of the pass.
    weight: int
    place: Place
    #: [G, T, m], for the product `left.mT @ right`. Or T integers, for an embedding's gradient, in
    #: which row t of `right` is added to the row with that number.
    left: Tensor
    #: [G, T, n].
    right: Tensor


def compiles_autograd() -> bool:
    """Returns whether compiled autograd is on, without importing Dynamo, which takes seconds."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(module and module.compiled_autograd_enabled)


def _begin(outputs: Sequence[object], inputs: Sequence[object], hands_out: bool) -> bool:
    if not enabled or not all(type(x) is Tensor for x in (*outputs, *inputs)):
        return False
    return not compiles_autograd() and internals.call_run_operator(
        "begin_deferring", outputs, inputs, hands_out
    )


def _one_thread_at_a_time(outputs: Sequence[object]) -> contextlib.AbstractContextManager[object]:
    """The pullback of a vjp can be called on several threads, and deferring changes its graph."""
    first = outputs[0] if outputs else None
    if not isinstance(first, Tensor) or not internals.is_dead_tensor_wrapper(first):
        return contextlib.nullcontext()
    metadata: Any = first.grad_fn.metadata if first.grad_fn else {}
    lock: threading.RLock = metadata.setdefault("torch.func lock", threading.RLock())
    return lock


def with_one_product_each(
    backward: Callable[[], T], outputs: Sequence[object], inputs: Sequence[object]
) -> T:
    """Calls `backward`, which runs one pass. An operand with many uses gets one product in it."""
    with _one_thread_at_a_time(outputs):
        if not _begin(outputs, inputs, False):
            return backward()
        try:
            return backward()
        finally:
            internals.call_run_operator("end_deferring")


def in_factors(
    loss: Tensor, weights: Sequence[Tensor]
) -> tuple[Sequence[Tensor | None], list[Term]]:
    """Returns the gradients of the weights, as the sum of an ordinary part, or None, and terms."""
    if not loss.requires_grad or not weights:
        return [None] * len(weights), []
    is_deferring = _begin([loss], weights, True)
    try:
        ordinary = torch.autograd.grad(loss, weights, allow_unused=True)
    finally:
        handed = internals.call_run_operator("end_deferring") if is_deferring else ()
    return ordinary, [
        Term(weight, Place(tuple(layout[:3]), tuple(layout[3:]), offset), left, right)
        for (weight, offset, *layout), left, right in zip(*handed, strict=True)
    ]
