"""Checks that a hook or a custom backward is linear, where it gets the sum of samples' gradients.

That happens if it acts on a tensor that the samples share, and the derivative is taken outside
vmap. In a loop it would get each sample's gradient, which gives the same result only if it is
linear. So it is also given a few other gradients, the probes, whose results must add up.

`linearity_probes` does that within the one real call, so that side effects happen once. The user's
code itself is called on the probes only if it reads a value of the gradient, which may steer it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..core import batch_dims, errors, generators, internals, levels, modes, tracing, wrappers
from ..core.batch_dims import Tensors
from . import traced_probes
from .linearity_probes import LARGE, PROBES, Probing, noticing_reads

#: So many random numbers are drawn for a probe, and then repeated.
_DRAWS = 4099


class _Passes:
    #: Whether the running backward pass is that of one sample, whose gradient is then no sum.
    are_apart = False


@contextlib.contextmanager
def one_sample_at_a_time() -> Iterator[None]:
    """Marks backward passes in which all samples but one have a gradient of zero."""
    passes = levels.state(0).part(_Passes)
    before, passes.are_apart = passes.are_apart, True
    try:
        yield
    finally:
        passes.are_apart = before


@contextlib.contextmanager
def _on_plain_tensors() -> Iterator[None]:
    with levels.outside(), modes.without_derivatives(), internals.disable_dispatch_modes():
        yield


class _Probes:
    """The probes of some plain gradients, and the test of what a linear map makes of them.

    The probes of g are zero, a random u of g's size, u scaled down to less than one sample's share,
    and -(g + u) scaled up until any clipping shows.
    """

    def __init__(self, gradients: Sequence[Tensor], count: int) -> None:
        sizes = [float(g.nan_to_num(0, 0, 0).abs().mean().nan_to_num()) or 1 for g in gradients]
        # The samples' gradients may nearly cancel, and so be far larger than their sum.
        self.small, self.large = 1 / (4 * count), -LARGE / min(max(*sizes, 2**-60), 1)
        if any(g.dtype == torch.float16 for g in gradients):
            self.small = min(max(self.small, 2**-10 / min(sizes)), 1)
            self.large = -min(max(2**10 / max(sizes), 1), 2**15)
        self.of_each = list(map(self._of, gradients, sizes))

    def _of(self, g: Tensor, size: float) -> list[Tensor]:
        draws = torch.randn(_DRAWS, generator=torch.Generator(), device="cpu").to(g) * size
        u = draws.repeat(g.numel() // _DRAWS + 1)[: g.numel()].view(g.shape)
        probes = 0 * u, u, self.small * u, self.large * (g + u)
        return [torch.empty_like(g).copy_(probe) for probe in probes]

    def add_up(self, result: Tensor, found: Sequence[Tensor | None], tolerance: float) -> bool:
        """Whether the results for the probes are those of a linear map.

        `found` holds them, with None for a probe that the code has refused.
        """
        if not result.numel():
            return True
        wide = torch.promote_types(result.dtype, torch.float32)
        of_zero, of_u, of_small, of_large = (y if y is None else y.to(wide) for y in found)
        if of_u is None or (of_zero is not None and of_zero.nan_to_num(0, 0, 0).any()):
            return False

        def is_close(got: Tensor | None, scale: float, *terms: Tensor) -> bool:
            if got is None:
                return True
            # Where a probe has overflowed, or the result is not finite, nothing can be compared.
            error = (got / scale - sum(terms)).abs().nan_to_num(0, 0, 0).max()
            return bool(error <= tolerance * max(y.nan_to_num(0, 0, 0).abs().max() for y in terms))

        return is_close(of_small, self.small, of_u) and is_close(of_large, self.large, of_u, result)


def _in_wrappers_of(model: Tensor, plain: Tensor) -> Tensor:
    """Gives a plain tensor, of the same layout as the model's, the model's batch dims."""
    return batch_dims.wrap(plain, batch_dims.peel(model, through_grad=True)[1])


def _by_calling_again(
    backward: Callable[[Tensors], Tensors], gradients: Tensors, results: Tensors, probes: _Probes
) -> list[list[Tensor | None]]:
    """Calls the backward on each probe. Returns the plain values of each tensor result."""
    sizes = {level.number: level.size for level in levels.stack()}
    found: list[list[Tensor | None]] = [[] for _ in results]
    for which in PROBES:
        plain = (each[which] for each in probes.of_each)
        try:
            with modes.without_derivatives():
                given = [g if g is None else _in_wrappers_of(g, next(plain)) for g in gradients]
                ys = backward(given)
        except (AssertionError, ArithmeticError, RuntimeError, ValueError) as error:
            if errors.is_refusal(error):
                raise
            # A check of the gradient's range says nothing on whether the code is linear.
            ys = None
        for i, result in enumerate(results):
            if ys is None or result is None:
                found[i].append(None)
                continue
            wanted = batch_dims.peel(result, through_grad=True)[1]
            y = torch.zeros_like(result) if ys[i] is None else ys[i]
            inner, layout = batch_dims.peel(y, through_grad=True)  # type: ignore[arg-type]
            with _on_plain_tensors():
                found[i].append(batch_dims.arrange(inner, layout, wanted, sizes))
    return [values for values, result in zip(found, results, strict=True) if result is not None]


def _are_sums(gradients: Tensors, count: int) -> bool:
    are_apart = levels.state(0).part(_Passes).are_apart
    return count > 1 and not are_apart and any(g is not None for g in gradients)


def _message(what: str) -> str:
    return (
        f"vmap: {what} acts on a tensor that the samples share, so outside vmap it gets the sum of "
        "their gradients, and it is not known to be linear. To have it act on each sample's, use "
        "vmap(grad(f)). To have it act on the sum, move it out of the mapped function."
    )


def backward_if_linear(
    backward: Callable[[Sequence[Tensor], Tensors], Tensors],
    saved: Sequence[Tensor],
    gradients: Tensors,
    count: int,
    what: str,
) -> Tensors:
    """Acts as `if_linear` on a backward whose state is in `saved`, which a graph can check too."""
    are_dense = all(g is None or g.layout == torch.strided for g in gradients)
    if tracing.is_traced() and are_dense and _are_sums(gradients, count):
        return traced_probes.if_linear(backward, saved, gradients, _message(what))
    return if_linear(lambda given: backward(saved, given), gradients, count, what)


def if_linear(
    backward: Callable[[Tensors], Tensors], gradients: Tensors, count: int, what: str
) -> Tensors:
    """Returns backward(gradients), which are sums over `count` samples, or raises if not linear."""
    if not _are_sums(gradients, count):
        return backward(gradients)
    # The copies are dense, whereas a gradient may be expanded.
    copies = [g if g is None else g.clone() for g in gradients]
    given = [wrappers.plain(g) for g in copies if g is not None]
    if all(type(g) is Tensor and g.layout == torch.strided and not g.is_meta for g in given):
        results, is_linear = _probed(backward, copies, given, count)
    else:
        # Fake and sparse tensors cannot be probed, so only passing them on unchanged is known.
        versions, results = [internals.version(g) for g in given], backward(copies)
        is_linear = versions == [internals.version(g) for g in given] and all(
            y is None or any(y is g for g in copies) for y in results
        )
    if not is_linear:
        raise errors.refusal(_message(what))
    return results


def _probed(
    backward: Callable[[Tensors], Tensors], gradients: Tensors, plain: list[Tensor], count: int
) -> tuple[Tensors, bool]:
    """Returns backward(copies of the gradients), and whether it is linear."""
    made: list[_Probes] = []

    def make_probes() -> list[list[Tensor]]:
        made.append(_Probes(plain, count))
        return made[-1].of_each

    states = generators.default_states(plain)
    copies = [g if g is None else g.clone() for g in gradients]
    probing = Probing([wrappers.plain(g) for g in copies if g is not None], make_probes)
    with probing, noticing_reads():
        results = backward(copies)
    found = [wrappers.plain(y) for y in results if y is not None]
    if generators.has_drawn(states) or any(y.layout != torch.strided for y in found):
        return results, False
    if probing.proves_linear(found):
        return results, True
    if probing.has_lost_track and probing.has_effects:
        return results, False
    if probing.has_lost_track:
        with _on_plain_tensors():
            make_probes()
        probed = _by_calling_again(backward, gradients, results, made[-1])
    with _on_plain_tensors():
        if not probing.has_lost_track:
            probing.start()
            probed = [[probing.probe(y, which) for which in PROBES] for y in found]
        pairs = zip(found, probed, strict=True)
        return results, all(made[-1].add_up(*pair, probing.tolerance) for pair in pairs)
