"""Forward mode for a function that has only a backward.

A backward is linear in its cotangents, so differentiating it in those gives the tangents.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import internals, modes, wrappers
from ..core.batch_dims import Tensors
from ..core.type_names import Args, Function, Kwargs
from . import nested_passes

#: Takes the saved tensors, the outputs' cotangents, and which inputs want a gradient. Returns the
#: inputs' gradients. In all these sequences None stands for zeros.
Backward = Callable[[Sequence[Tensor], Tensors, Sequence[bool]], Tensors]
#: Takes the saved tensors and the inputs' tangents, and returns the outputs' tangents.
Forward = Callable[[Sequence[Tensor], Tensors], Tensors]


_HIDDEN = "its backward hides the incoming gradient from autograd"


class _Following(modes.Observer):
    """Notices when numbers from the seeds leave autograd's record, as by item or detach."""

    def __init__(self, seeds: Sequence[Tensor]) -> None:
        super().__init__()
        self.derived, self.has_lost_some = {id(seed): seed for seed in seeds}, False

    def __torch_function__(
        self, f: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result, name = f(*args, **kwargs or {}), getattr(f, "__name__", "")
        takes_only_the_shape = name.startswith("new_") or name.endswith("_like")
        operands = internals.tree_leaves((args, kwargs))
        if takes_only_the_shape or self.derived.keys().isdisjoint(map(id, operands)):
            return result
        for y in internals.tree_leaves(args[0] if name == "__setitem__" else result):
            if isinstance(y, Tensor) and y.requires_grad:
                self.derived[id(y)] = y
            elif (
                wrappers.is_inexact(y)
                or isinstance(y, float | complex)
                or name in ("numpy", "__array__")
            ):
                self.has_lost_some = True
        return result


def _agree(
    backward: Callable[[Sequence[Tensor]], Tensors],
    tangents: Tensors,
    found: Tensors,
    outputs: Sequence[Tensor],
) -> bool:
    """Whether <backward(u), tangents> equals <u, found>, for one arbitrary cotangent u."""
    probes = [
        torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in outputs
    ]

    def terms(first: Tensors, second: Tensors) -> Tensor:
        pairs = (
            (a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None
        )
        return torch.cat(
            [probes[0].real.flatten()[:0], *((a.conj() * b).real.flatten() for a, b in pairs)]
        )

    left, right = terms(backward(probes), tangents), terms(probes, found)
    tolerance = max(torch.finfo(y.dtype).eps for y in outputs) ** 0.5
    size = left.abs().sum() + right.abs().sum()
    return not internals.is_any_true((left.sum() - right.sum()).abs() > tolerance * size)


def transposed(
    backward: Backward,
    saved: Sequence[Tensor],
    tangents: Tensors,
    outputs: Sequence[Tensor],
    keep_graph: bool,
) -> Tensors:
    """Returns the outputs' tangents, as the derivative of the backward in its cotangents."""
    wanted = [t is not None for t in tangents]
    with torch.enable_grad():
        seeds = [torch.zeros_like(y) for y in outputs]
        for seed in seeds:
            seed.requires_grad = True
        with _Following(seeds) as following:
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
        # Such a gradient is either zero, or computed from the cotangent behind autograd's back.
        probe: Any = backward(saved, [torch.ones_like(y) for y in outputs], wanted)
        if any(internals.is_any_true(probe[i].ne(0)) for i in cut_off):
            raise RuntimeError(_HIDDEN)
    if not linear:
        return [None] * len(outputs)
    gradients, weights = zip(*linear, strict=True)
    found = torch.autograd.grad(
        gradients, seeds, weights, retain_graph=True, create_graph=keep_graph, allow_unused=True
    )
    # What has left the record may only have been logged, or may be a part of the gradient.
    if following.has_lost_some and not _agree(
        lambda u: backward(saved, u, wanted), tangents, found, outputs
    ):
        raise RuntimeError(_HIDDEN)
    return found


def by_rows(backward: Backward, outputs: Sequence[Tensor]) -> Forward:
    """Returns a slow forward mode, which runs the backward once for each row of the Jacobian."""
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
