"""Checks that a backward is linear while it is being traced, when no value can be read.

The graph calls the backward on three probes besides its gradient, and raises when it runs if the
results do not add up. `summed_gradients` says why, and has the check that eager code uses.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core import internals, wrappers
from ..core.batch_dims import Tensors
from ..core.type_names import Args, Kwargs
from .linearity_probes import LARGE, LEAST_TOLERANCE, tolerance_of


class _Rounding(internals.TorchDispatchMode):
    """Finds the tolerance that suits the narrowest dtype in which the running code computes."""

    tolerance = LEAST_TOLERANCE

    def __torch_dispatch__(
        self, op: internals.OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = op(*args, **kwargs or {})
        for y in filter(wrappers.is_inexact, internals.tree_leaves(result)):
            self.tolerance = max(self.tolerance, tolerance_of(y.dtype))
        return result


def _wide(x: Tensor) -> Tensor:
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def _magnitudes(x: Tensor) -> Tensor:
    """Where a probe has overflowed, or a gradient is not finite, nothing can be compared."""
    return x.abs().nan_to_num(0, 0, 0)


def _irregular_like(g: Tensor) -> Tensor:
    """Returns numbers of both signs and of the size of g's, without drawing from a generator.

    The sines of the squares follow no pattern, and float32 holds these squares exactly.
    """
    size = _magnitudes(g).mean()
    places = torch.arange(g.numel(), device=g.device).view(g.shape) % 4093 + 1
    return (places * places).to(size.dtype).sin() * size.where(size > 0, 1)


def _scales(gradients: list[Tensor], others: list[Tensor]) -> tuple[float | Tensor, Tensor]:
    """Returns a factor that shows a threshold, and a negative one that shows clipping."""
    sizes = torch.stack([u.abs().mean().nan_to_num(1) for u in others])
    if all(g.dtype != torch.float16 for g in gradients):
        return 2.0**-10, -LARGE / sizes.max().clamp(2**-60, 1)
    return (2**-10 / sizes.min()).clamp(2**-10, 1), -(2**10 / sizes.max()).clamp(1, 2**15)


def if_linear(
    backward: Callable[[Sequence[Tensor], Tensors], Tensors],
    saved: Sequence[Tensor],
    gradients: Tensors,
    message: str,
) -> Tensors:
    """Returns backward(saved, gradients). The graph raises `message` if that is not linear."""
    given = [g for g in gradients if g is not None]

    def on(saved: Sequence[Tensor], values: list[Tensor]) -> Tensors:
        rest = iter(values)
        return backward(saved, [g if g is None else next(rest).to(g.dtype) for g in gradients])

    def probe(values: list[Tensor]) -> Tensors:
        # The backward may write into what it has saved. A compiler removes the needless copies.
        return on([x.detach().clone() for x in saved], values)

    wide = list(map(_wide, given))
    others = list(map(_irregular_like, wide))
    small, large = _scales(given, others)
    with _Rounding() as rounding:  # type: ignore[no-untyped-call]
        of_zero = probe([torch.zeros_like(g) for g in wide])
    of_small = probe([small * u for u in others])
    of_large = probe([large * (g + u) for g, u in zip(wide, others, strict=True)])
    results = on(saved, [g.clone() for g in given])

    def failed(*of_each: Tensor) -> Tensor:
        y, y_zero, y_small, y_large = map(_wide, of_each)
        error = _magnitudes(y_large / large - y_small / small - y)
        size = _magnitudes(y).max().maximum(_magnitudes(y_small / small).max())
        # The small probe's result may underflow.
        kind = torch.finfo(of_each[0].dtype)
        floor = 4 * kind.tiny * kind.eps / small
        is_wrong = (error > rounding.tolerance * size + floor) | (_magnitudes(y_zero) > 0)
        # A copy to the CPU tells the compiler not to record the check in a CUDA graph.
        condition = internals.is_any_true(is_wrong).cpu()
        zero: Tensor = torch.ops._vmap.zero_or_raise(condition, message)
        return zero

    found = zip(results, of_zero, of_small, of_large, strict=True)
    return [y if y is None or not y.numel() else y + failed(y, *rest) for y, *rest in found]  # type: ignore[arg-type]
