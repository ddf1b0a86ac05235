"""Gives results that are already computed a derivative written in Python, at every level."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from . import levels, samples
from .levels import GRAD, JVP, VMAP, C, Level
from .samples import Tensors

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


class _Node(torch.autograd.function._SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        derivative, outputs, constants = call
        everything = [*inputs, *outputs, *constants]
        ctx.derivative = derivative
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(everything[i] for i in derivative.saved))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = [C.unwrap_if_dead(t) for t in ctx.saved_tensors]
        return None, *ctx.derivative.backward(saved, gradients, ctx.needs_input_grad[1:])


def _transposed(
    backward: Backward, saved: Sequence[Tensor], tangents: Tensors, outputs: Sequence[Tensor]
) -> Tensors:
    wanted = [t is not None for t in tangents]
    # Under a jvp's wrappers, other levels may be recording.
    keep_graph = torch.is_grad_enabled() and any(
        t is not None and levels.is_recorded(t) for t in (*saved, *tangents)
    )
    with torch.enable_grad():
        seeds = [torch.zeros_like(y) for y in outputs]
        for seed in seeds:
            seed.requires_grad = True
        pairs = zip(backward(saved, seeds, wanted), tangents, strict=True)
    linear, cut_off = [], []
    for i, (gradient, tangent) in enumerate(pairs):
        if gradient is not None and tangent is not None:
            linear += [(gradient, tangent)] * gradient.requires_grad
            cut_off += [i] * (not gradient.requires_grad)
    if cut_off:
        probe: Any = backward(saved, [torch.ones_like(y) for y in outputs], wanted)
        if any(probe[i].ne(0)._is_any_true() for i in cut_off):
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
    d: Derivative, saved: Sequence[Tensor], tangents: Tensors, outputs: Sequence[Tensor]
) -> Tensors:
    if d.forward:
        return d.forward(saved, tangents)
    try:
        return _transposed(d.linear or d.backward, saved, tangents, outputs)
    except RuntimeError as error:
        if not d.slow_forward:
            raise
        what = f"{d.name} has no jvp and its backward cannot be transposed"
        levels.report_loop(f"{what}, so it must run once for each element of the result", error)
        return d.slow_forward(saved, tangents)


def _split(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    primal, tangent = forward_ad.unpack_dual(tensor)
    return (tensor, None) if tangent is None else (primal, tangent)


def attach_here(
    d: Derivative, inputs: Sequence[Tensor], outputs: Sequence[Tensor], constants: Sequence[Tensor]
) -> Sequence[Tensor]:
    """At the innermost level alone, which is no vmap. The outputs have no history there."""
    pairs = [_split(x) if levels.in_forward_mode() else (x, None) for x in inputs]
    primals, tangents = [x for x, _ in pairs], [t for _, t in pairs]
    if torch.is_grad_enabled() and any(x.requires_grad for x in primals):
        with enable_single_level_autograd_function():
            outputs = _Node.apply((d, outputs, constants), *primals)  # type: ignore[attr-defined]
    if all(t is None for t in tangents):
        return outputs
    everything = [*primals, *outputs, *constants]
    results = _tangents(d, [_split(everything[i])[0] for i in d.saved], tangents, outputs)
    results = [t if t is None else _split(t)[0] for t in results]
    if d.only_once:
        results = refusing_derivatives(results, [*primals, *tangents], d.only_once)
    return [
        y if t is None else forward_ad.make_dual(y, t.expand_as(y).to(y.dtype))
        for y, t in zip(outputs, results, strict=True)
    ]


def _over_samples(d: Derivative, level: Level, mapped: list[bool], inputs: int) -> Derivative:
    """The same on whole batches. `mapped` is for the inputs, the outputs and the constants."""
    count, of_saved = len(d.saved), [mapped[i] for i in d.saved]

    def backward_of(inner: Backward) -> Backward:
        def backward(saved: Sequence[Tensor], seeds: Tensors, wanted: Sequence[bool]) -> Tensors:
            gradients = samples.map_again(
                lambda *ts: inner(ts[:count], ts[count:], wanted),
                [*saved, *seeds],
                of_saved + [True] * len(seeds),
                level,
            )
            pairs = zip(gradients, mapped, strict=False)
            return [g if g is None or m else g.sum(0) for g, m in pairs]

        return backward

    def forward_of(inner: Forward) -> Forward:
        return lambda saved, tangents: samples.map_again(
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


def _attach(d: Derivative, *groups: Sequence[Tensor]) -> Sequence[Tensor]:
    if (level := levels.innermost()) is None:
        return attach_here(d, *groups)
    if level.kind == VMAP:
        with levels.outside(1):
            apart = [samples.take_apart(group, level) for group in groups]
            (inputs, _), (outputs, of_outputs), (constants, _) = apart
            if not any(mapped := [*itertools.chain.from_iterable(m for _, m in apart)]):
                return _attach(d, *groups)
            # Each sample has its own derivative, even of a value that all share.
            mapped[len(inputs) : len(inputs) + len(outputs)] = [True] * len(outputs)
            outputs = [
                y.detach() if m else y.expand(level.size, *y.shape).clone()
                for y, m in zip(outputs, of_outputs, strict=True)
            ]
            d = _over_samples(d, level, mapped, len(inputs))
            outputs = list(_attach(d, inputs, outputs, constants))
        return [C._add_batch_dim(y, 0, level.number) for y in outputs]
    if level.kind not in (GRAD, JVP):
        raise NotImplementedError(f"functionalize does not support {d.name}")
    inner = [[C._unwrap_for_grad(t, level.number) for t in group] for group in groups]
    with torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter().lower():
        outputs = list(_attach(d, *inner))
    lifted = [
        x if C.maybe_get_level(x) == level.number else C._wrap_for_grad(x, level.number)
        for x in groups[0]
    ]
    return attach_here(d, lifted, [C._wrap_for_grad(y, level.number) for y in outputs], groups[2])


def is_differentiated(tensors: Sequence[Tensor]) -> bool:
    return levels.in_forward_mode() or (
        torch.is_grad_enabled() and any(map(levels.is_recorded, tensors))
    )


def attach(
    d: Derivative,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    constants: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """The outputs' values, with that derivative in the inputs and no other."""
    outputs = [y.detach() for y in outputs]
    if not outputs or not is_differentiated(inputs):
        return outputs
    return _attach(d, [C.unwrap_if_dead(x) for x in inputs], outputs, constants)


def refusing_derivatives(results: Tensors, sources: Tensors, message: str) -> Tensors:
    """The results, which raise if they are differentiated in any of their sources."""

    def refuse(*_: object) -> Any:
        raise RuntimeError(message)

    inputs = [x for x in sources if x is not None and levels.is_inexact(x)]
    outputs = [y for y in results if y is not None]
    attached = iter(attach(Derivative(message, (), refuse, refuse), inputs, outputs))
    return [y if y is None else next(attached) for y in results]
