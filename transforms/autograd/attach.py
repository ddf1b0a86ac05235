"""Gives tensors that are already computed a derivative that is written in Python.

This is what autograd.Function does, but at every level of the running transforms: each grad records
a node, each jvp computes a tangent, and each vmap maps the derivative for the levels outside it.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..core import batch_dims, errors, internals, levels, modes, subclasses, tracing, wrappers
from ..core.batch_dims import Tensors
from ..core.levels import GRAD, JVP, VMAP, Level
from ..core.type_names import Args
from ..runs import ways
from . import nested_passes, summed_gradients, transposition
from .transposition import Backward, Forward


@dataclass(frozen=True)
class Derivative:
    """The derivative of some outputs in some inputs. It may also read constants."""

    name: str
    #: The tensors that the functions below get, by their positions among the inputs, the outputs
    #: and the constants, counted in that order.
    saved: Sequence[int]
    backward: Backward
    #: If None, forward mode is the transpose of `linear`, or else of `backward`.
    forward: Forward | None = None
    #: The backward without any check or refusal that would keep autograd from transposing it.
    linear: Backward | None = None
    #: Forward mode for a backward whose transposition fails.
    slow_forward: Forward | None = None
    #: If not empty, differentiating a tangent again raises this message.
    only_once: str = ""
    #: Whether `backward` runs a user's code, which need not be linear and may use autograd itself.
    is_users: bool = False
    #: The positions in `saved` that may be written to before the backward, as buffers are.
    may_change: Collection[int] = ()


@levels.with_exits
def _in_a_new_level(
    backward: Backward,
    tracked: Sequence[bool],
    saved: Sequence[Tensor],
    seeds: Tensors,
    wanted: Sequence[bool],
) -> Tensors:
    """Runs a backward inside a grad level of its own, where the `tracked` of `saved` require grad.

    In eager code a saved input requires a gradient, and a user's backward may ask that or rely on
    it. In vjp's pullback it does not, since that level has ended.
    """
    with internals.grad_level() as level:
        saved = [internals.wrap_for_grad(t, level) for t in saved]
        seeds = [g if g is None else internals.wrap_for_grad(g, level) for g in seeds]
        leaves = internals.create_differentiable([*itertools.compress(saved, tracked)])
        with nested_passes.awaiting(leaves):
            gradients = backward(saved, seeds, wanted)
        return [g if g is None else internals.unwrap_for_grad(g, level) for g in gradients]


def _with_tangent_of(dual: Tensor, primal: Tensor) -> Tensor:
    """Returns the primal with the tangent that `dual` has at its own level, if that still runs."""
    if internals.is_dead_tensor_wrapper(dual):
        return primal
    with levels.down_to(internals.maybe_get_level(dual)):
        tangent = _split(dual)[1]
        return primal if tangent is None else internals.make_dual(_split(primal)[0], tangent)


class _Node(internals.single_level_function()):  # type: ignore[misc]
    """Records a Derivative's backward at one level. Its inputs have no tangents at that level."""

    @staticmethod
    def forward(ctx: Any, call: Args, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.derivative, outputs, constants, ctx.duals = call
        everything, d = [*inputs, *outputs, *constants], ctx.derivative
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(None if i in d.may_change else everything[i] for i in d.saved))
        ctx.unchecked = {i: everything[i] for i in d.may_change}
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        d, saved = ctx.derivative, []
        for i, tensor in zip(d.saved, ctx.saved_tensors, strict=True):
            tensor = ctx.unchecked.get(i, tensor)
            is_dual = i in ctx.duals and modes.in_forward_mode()
            saved.append(_with_tangent_of(ctx.duals[i], tensor) if is_dual else tensor)
        tracked = [internals.is_dead_tensor_wrapper(t) and t.requires_grad for t in saved]
        args = list(map(wrappers.without_dead, saved)), gradients, ctx.needs_input_grad[1:]
        if d.is_users and any(tracked):
            return None, *_in_a_new_level(d.backward, tracked, *args)
        return None, *d.backward(*args)


def _leaf(tensor: Tensor) -> Tensor:
    """Returns a view that requires a gradient at the innermost level."""
    with torch.enable_grad():
        leaf = tensor.view_as(tensor)
    leaf.requires_grad = True
    return leaf


def _tangents(
    d: Derivative,
    saved: Sequence[Tensor],
    moving: Sequence[bool],
    tangents: Tensors,
    outputs: Sequence[Tensor],
) -> Tensors:
    """Returns the outputs' tangents. `moving` tells which of `saved` have tangents, or will."""
    if d.forward:
        return d.forward(saved, tangents)
    # The tangents need a graph if this level, or a grad outside it, records what they come from.
    keep_graph = torch.is_grad_enabled() and any(
        t is not None and wrappers.is_recorded(t) for t in (*saved, *tangents)
    )
    # A user's backward may skip, or fail on, a saved tensor that does not require a gradient.
    leaves = {
        i: _leaf(t) for i, t in enumerate(saved) if d.is_users and moving[i] and not t.requires_grad
    }
    saved = [leaves.get(i, t) for i, t in enumerate(saved)]
    with nested_passes.awaiting(leaves.values()):
        try:
            return transposition.transposed(
                d.linear or d.backward, saved, tangents, outputs, keep_graph
            )
        except RuntimeError as error:
            if not d.slow_forward or errors.is_refusal(error):
                raise
            what = f"{d.name} has no jvp and its backward cannot be transposed"
            errors.report_loop(f"{what}, so it must run once for each element of the result", error)
            return d.slow_forward(saved, tangents)


def _split(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the primal and the tangent. A tensor without a tangent is its own primal."""
    primal, tangent = internals.unpack_dual(tensor)
    return (tensor, None) if tangent is None else (primal, tangent)


def attach_here(
    d: Derivative, inputs: Sequence[Tensor], outputs: Sequence[Tensor], constants: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Attaches the derivative at the innermost level alone, which must not be a vmap.

    The outputs must have no history at that level.
    """
    pairs = [_split(x) if modes.in_forward_mode() else (x, None) for x in inputs]
    primals, tangents = [x for x, _ in pairs], [t for _, t in pairs]
    # autograd.grad inside a jvp runs the backward while tangents still matter. So the node gets the
    # saved tensors' tangents too, by position. They are filled in below, once the outputs have any.
    duals: dict[int, Tensor] = {}
    if is_recorded := torch.is_grad_enabled() and any(x.requires_grad for x in primals):
        with internals.single_level_functions():
            outputs = _Node.apply((d, outputs, constants, duals), *primals)
    if all(t is None for t in tangents):
        return outputs
    everything = [*primals, *outputs, *constants]
    saved = [_split(everything[i]) for i in d.saved]
    moving = [*(t is not None for t in tangents), *[True] * len(outputs), *[False] * len(constants)]
    tracked = [moving[i] or t is not None for i, (_, t) in zip(d.saved, saved, strict=True)]
    results = _tangents(d, [x for x, _ in saved], tracked, tangents, outputs)
    results = [t if t is None else _split(t)[0] for t in results]
    if d.only_once:
        results = refusing_derivatives(results, [*primals, *tangents], d.only_once)
    results = [
        t if t is None else t.expand_as(y).to(y.dtype)
        for y, t in zip(outputs, results, strict=True)
    ]
    if is_recorded:
        # Forward mode lets go of these tangents when it ends, so the node is in no lasting cycle.
        for i, tangent in enumerate([*tangents, *results]):
            if tangent is not None and i in d.saved:
                duals[i] = internals.make_dual(everything[i].detach(), tangent)
    return [
        y if t is None else internals.make_dual(y, t) for y, t in zip(outputs, results, strict=True)
    ]


def for_summed_gradients(d: Derivative, count: int) -> Derivative:
    """Returns the derivative for the levels outside vmaps of `count` samples that share it all."""

    def backward(saved: Sequence[Tensor], seeds: Tensors, wanted: Sequence[bool]) -> Tensors:
        return summed_gradients.backward_if_linear(
            lambda saved, seeds: d.backward(saved, seeds, wanted),
            saved,
            seeds,
            count,
            f"the backward of {d.name}",
        )

    return replace(d, backward=backward, linear=d.linear or d.backward)


def _over_samples(d: Derivative, level: Level, mapped: list[bool], inputs: int) -> Derivative:
    """Returns the derivative for whole batches, as the levels outside a vmap need it.

    `mapped` tells which of the inputs, the outputs and the constants have a batch dim, and `inputs`
    is the number of inputs.
    """
    count, of_saved = len(d.saved), [mapped[i] for i in d.saved]

    def backward_of(inner: Backward) -> Backward:
        def backward(saved: Sequence[Tensor], seeds: Tensors, wanted: Sequence[bool]) -> Tensors:
            gradients = batch_dims.map_again(
                lambda *ts: inner(ts[:count], ts[count:], wanted),
                [*saved, *seeds],
                of_saved + [True] * len(seeds),
                level,
            )
            pairs = zip(gradients, mapped, strict=False)
            return [g if g is None or m else g.sum(0) for g, m in pairs]

        return backward

    def forward_of(inner: Forward) -> Forward:
        return lambda saved, tangents: batch_dims.map_again(
            lambda *ts: inner(ts[:count], ts[count:]),
            [*saved, *tangents],
            of_saved + mapped[:inputs],
            level,
        )

    return replace(
        d,
        backward=backward_of(d.backward),
        linear=d.linear and backward_of(d.linear),
        forward=d.forward and forward_of(d.forward),
        slow_forward=d.slow_forward and forward_of(d.slow_forward),
    )


def _attach(d: Derivative, summing: Collection[int], *groups: Sequence[Tensor]) -> Sequence[Tensor]:
    """Attaches the derivative at the innermost level, and recursively at those outside it.

    `groups` are the inputs, the outputs and the constants. Outside the vmaps in `summing`, the
    backward gets the sum of the samples' cotangents.
    """
    if (level := levels.innermost()) is None:
        return attach_here(d, *groups)
    if level.kind == VMAP:
        with levels.outside(1):
            sums_samples = d.is_users and level.number in summing
            apart = [batch_dims.take_apart(group, level) for group in groups]
            (inputs, _), (outputs, of_outputs), (constants, _) = apart
            if not any(mapped := [*itertools.chain.from_iterable(m for _, m in apart)]):
                if not sums_samples:
                    return _attach(d, summing, *groups)
                # A compiler goes on to give each sample its own backward, which needs no check.
                if not tracing.is_being_compiled():
                    sizes = [v.size for v in (*levels.stack(), level) if v.number in summing]
                    return _attach(for_summed_gradients(d, math.prod(sizes)), (), *groups)
            # Each sample has its own derivative, even of a value that all share.
            mapped[len(inputs) : len(inputs) + len(outputs)] = [True] * len(outputs)
            outputs = [
                y.detach() if m else y.expand(level.size, *y.shape).clone()
                for y, m in zip(outputs, of_outputs, strict=True)
            ]
            d = _over_samples(d, level, mapped, len(inputs))
            outputs = list(_attach(d, summing, inputs, outputs, constants))
        return [internals.add_batch_dim(y, 0, level.number) for y in outputs]
    if level.kind not in (GRAD, JVP):
        raise NotImplementedError(f"functionalize does not support {d.name}")
    inner = [[internals.unwrap_for_grad(t, level.number) for t in group] for group in groups]
    with levels.lowered():
        outputs = list(_attach(d, summing, *inner))
    lifted = [
        x
        if internals.maybe_get_level(x) == level.number
        else internals.wrap_for_grad(x, level.number)
        for x in groups[0]
    ]
    return attach_here(
        d, lifted, [internals.wrap_for_grad(y, level.number) for y in outputs], groups[2]
    )


def is_differentiated(tensors: Sequence[Tensor]) -> bool:
    """Whether some level may take a derivative of what is computed from the tensors now."""
    return modes.in_forward_mode() or (
        torch.is_grad_enabled() and any(map(wrappers.is_recorded, tensors))
    )


def summing_levels(inputs: Sequence[Tensor]) -> set[int]:
    """Returns the vmaps that map none of the inputs, while a level outside them records one."""
    # A compiled jacfwd learns from this call that it must mark its vmap, so it always comes first.
    vmaps = levels.over_samples()
    recording = [
        internals.maybe_get_level(t) for x in inputs for t in wrappers.layers(x) if t.requires_grad
    ]
    if not recording or not torch.is_grad_enabled():
        return set()
    mapping = set().union(*map(wrappers.mapping_levels, inputs))
    return {v.number for v in vmaps if v.number > min(recording)} - mapping


def attach(
    d: Derivative,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    constants: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """Returns the outputs' values, with that derivative in the inputs and no other."""
    with modes.without_function_modes():
        values = [y.detach() for y in outputs]
        if outputs and is_differentiated(inputs):
            inputs, constants = (
                [ways.cut_off(wrappers.shadow_or_self(wrappers.without_dead(x))) for x in group]
                for group in (inputs, constants)
            )
            summing = summing_levels(inputs) if d.is_users else set()
            values = list(_attach(d, summing, inputs, values, constants))
    return list(map(subclasses.like, outputs, values))


def refusing_derivatives(results: Tensors, sources: Tensors, message: str) -> Tensors:
    """Returns the results, which raise `message` if they are differentiated in a source."""

    def refuse(*_: object) -> NoReturn:
        raise RuntimeError(message)

    inputs = [x for x in sources if x is not None and wrappers.is_inexact(x)]
    outputs = [y for y in results if y is not None]
    attached = iter(attach(Derivative(message, (), refuse, refuse), inputs, outputs))
    return [y if y is None else next(attached) for y in results]
