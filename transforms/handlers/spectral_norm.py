"""F.normalize with `out`, by which spectral norm writes its buffers.

An operator with `out` has no batching rule and no tangent, so the result is computed and copied.
"""

from collections.abc import Callable

from torch import Tensor

from ..core import internals, levels, wrappers
from ..runs import writes


def normalize(
    stock: Callable[..., Tensor],
    input: Tensor,
    *args: object,
    out: Tensor | None = None,
    **kw: object,
) -> Tensor:
    """Handles F.normalize under a transform."""
    if out is None:
        return stock(input, *args, **kw)
    if out.shape != input.shape:
        return stock(input, *args, out=out, **kw)
    result = writes.as_in_the_first_run(out, stock(input, *args, **kw))
    if internals.maybe_get_level(out) < 0 and not wrappers.mapping_levels(result):
        # grad and jvp refuse a write into a tensor that they have only captured.
        with levels.outside():
            return out.copy_(wrappers.plain(result))
    return out.copy_(result)
