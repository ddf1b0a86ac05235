"""Gives results that are already computed a derivative written in Python, at every level."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core import batch_dims, errors, internals, levels, modes, subclasses, tracing, wrappers
from ..core.batch_dims import Tensors
from ..core.levels import GRAD, JVP, VMAP, Level
from . import nested_passes, summed_gradients

#: From what is saved, the outputs' gradients, and which inputs want one, to theirs. None is zero.
Backward = Callable[[Sequence[Tensor], Tensors, Sequence[bool]], Tensors]
#: From what is saved and the inputs' tangents, to the outputs'.
Forward = Callable[[Sequence[Tensor], Tensors], Tensors]


@dataclass(frozen=True)
class Derivative:
    name: str
    #: Positions among the inputs, the outputs and the constants, counted in that order.
    saved: Sequence[int]
    backward: Backward
    #: Without it, forward mode is the transpose of `linear`, or else of `backward`.
    forward: Forward | None = None
    linear: Backward | None = None
    #: For when that transpose fails.
    slow_forward: Forward | None = None
    #: Unless empty, the error for a derivative of forward mode's result.
    only_once: str = ""
    #: Whether `backward` runs a user's code, which need not be linear and may use autograd itself.
    is_users: bool = False
    #: Those of `saved` that may change in place before the backward, as a module's buffers do.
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
        return primal if tangent is None else forward_ad.make_dual(_split(primal)[0], tangent)


class _Node(internals.single_level_function()):  # type: ignore[misc]
    """Records a Derivative's backward at one level. Its inputs have no tangents at that level."""

    @staticmethod
    def forward(ctx: Any, call: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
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


def _transposed(
    backward: Backward,
    saved: Sequence[Tensor],
    tangents: Tensors,
    outputs: Sequence[Tensor],
    keep_graph: bool,
) -> Tensors:
    """Returns the outputs' tangents: the backward's derivative in its incoming gradients."""
    wanted = [t is not None for t in tangents]
    with torch.enable_grad():
        seeds = [torch.zeros_like(y) for y in outputs]
        for seed in seeds:
            seed.requires_grad = True
        pairs = zip(backward(saved, seeds, wanted), tangents, strict=True)
    linear, cut_off, of_seeds = [], [], set(map(id, seeds))
    for i, (gradient, tangent) in enumerate(pairs):
        if gradient is None or tangent is None:
            continue
        if of_seeds.isdisjoint(map(id, nested_passes.leaves_of([gradient]))):
            cut_off.append(i)
        else:
            linear.append((gradient, tangent))
    if cut_off:
        probe: Any = backward(saved, [torch.ones_like(y) for y in outputs], wanted)
        if any(internals.is_any_true(probe[i].ne(0)) for i in cut_off):
            raise RuntimeError("its backward hides the incoming gradient from autograd")
    if not linear:
        return [None] * len(outputs)
    gradients, weights = zip(*linear, strict=True)
    return torch.autograd.grad(
        gradients, seeds, weights, retain_graph=True, create_graph=keep_graph, allow_unused=True
    )


def by_rows(backward: Backward, outputs: Sequence[Tensor]) -> Forward:
    """Forward mode from the Jacobian's rows, with a backward pass for each."""
    shapes = [(y.shape, y.dtype, y.device) for y in outputs]

    def forward(saved: Sequence[Tensor], tangents: Tensors) -> Tensors:
        def slope(output: int, element: int, unit: complex) -> Tensor:
            shape, dtype, device = shapes[output]
            seed = torch.zeros(shape.numel(), dtype=dtype, device=device)
            seed[element].fill_(unit)
            seeds = [seed.view(shape) if i == output else None for i in range(len(shapes))]
            row = backward(saved, seeds, [t is not None for t in tangents])
            pairs = zip(row, tangents, strict=True)
            terms = [(g.conj() * t).sum().real for g, t in pairs if g is not None and t is not None]
            return unit * sum(terms, seed.new_zeros(()))

        results = []
        for i, (shape, dtype, _) in enumerate(shapes):
            units = (1, 1j) if dtype.is_complex else (1,)
            slopes: Any = [sum(slope(i, k, u) for u in units) for k in range(shape.numel())]
            results.append(torch.stack(slopes).view(shape).to(dtype) if slopes else None)
        return results

    return forward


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
            return _transposed(d.linear or d.backward, saved, tangents, outputs, keep_graph)
        except RuntimeError as error:
            if not d.slow_forward or isinstance(error, errors.RefusalError):
                raise
            what = f"{d.name} has no jvp and its backward cannot be transposed"
            errors.report_loop(f"{what}, so it must run once for each element of the result", error)
            return d.slow_forward(saved, tangents)


def _split(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    primal, tangent = forward_ad.unpack_dual(tensor)
    return (tensor, None) if tangent is None else (primal, tangent)


def attach_here(
    d: Derivative, inputs: Sequence[Tensor], outputs: Sequence[Tensor], constants: Sequence[Tensor]
) -> Sequence[Tensor]:
    """At the innermost level alone, which is no vmap. The outputs have no history there."""
    pairs = [_split(x) if modes.in_forward_mode() else (x, None) for x in inputs]
    primals, tangents = [x for x, _ in pairs], [t for _, t in pairs]
    #: By position, tensors with the tangents of what is saved. autograd.grad inside a jvp runs the
    #: backward while those still matter. It is filled in below, once the outputs have theirs.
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
                duals[i] = forward_ad.make_dual(everything[i].detach(), tangent)
    return [
        y if t is None else forward_ad.make_dual(y, t)
        for y, t in zip(outputs, results, strict=True)
    ]


def _for_summed_gradients(d: Derivative, count: int) -> Derivative:
    """Returns the derivative for the levels outside vmaps of `count` samples that share it all."""

    def backward(saved: Sequence[Tensor], seeds: Tensors, wanted: Sequence[bool]) -> Tensors:
        return summed_gradients.if_linear(
            lambda seeds: d.backward(saved, seeds, wanted),
            seeds,
            count,
            f"the backward of {d.name}",
        )

    return replace(d, backward=backward, linear=d.linear or d.backward)


def _over_samples(d: Derivative, level: Level, mapped: list[bool], inputs: int) -> Derivative:
    """The same on whole batches. `mapped` is for the inputs, the outputs and the constants."""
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
    """Outside the vmaps in `summing`, a backward may get the sum of the samples' gradients."""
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
                # A compiler has no values to tell by that the backward is linear.
                if not tracing.is_being_compiled():
                    sizes = [v.size for v in (*levels.stack(), level) if v.number in summing]
                    return _attach(_for_summed_gradients(d, math.prod(sizes)), (), *groups)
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
    return modes.in_forward_mode() or (
        torch.is_grad_enabled() and any(map(wrappers.is_recorded, tensors))
    )


def summing_levels(inputs: Sequence[Tensor]) -> set[int]:
    """Returns the vmaps that map none of the inputs, while a level outside them records one."""
    recording = [
        internals.maybe_get_level(t) for x in inputs for t in wrappers.layers(x) if t.requires_grad
    ]
    if not recording or not torch.is_grad_enabled():
        return set()
    mapping = set().union(*map(wrappers.mapping_levels, inputs))
    return {v.number for v in levels.over_samples() if v.number > min(recording)} - mapping


def attach(
    d: Derivative,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    constants: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """The outputs' values, with that derivative in the inputs and no other."""
    with modes.without_function_modes():
        values = [y.detach() for y in outputs]
        if outputs and is_differentiated(inputs):
            inputs = list(map(wrappers.without_dead, inputs))
            constants = list(map(wrappers.without_dead, constants))
            values = list(_attach(d, summing_levels(inputs), inputs, values, constants))
    return list(map(subclasses.like, outputs, values))


def refusing_derivatives(results: Tensors, sources: Tensors, message: str) -> Tensors:
    """The results, which raise if they are differentiated in any of their sources."""

    def refuse(*_: object) -> Any:
        raise RuntimeError(message)

    inputs = [x for x in sources if x is not None and wrappers.is_inexact(x)]
    outputs = [y for y in results if y is not None]
    attached = iter(attach(Derivative(message, (), refuse, refuse), inputs, outputs))
    return [y if y is None else next(attached) for y in results]
