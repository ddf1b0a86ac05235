"""Gives the _foreach operators a batching rule: the plain operator on each tensor of the lists."""

from collections.abc import Callable
from functools import cache, partial, wraps

import torch

from ..core import internals

#: The kernels at this key loop over the lists.
_EACH = internals.DispatchKey.CompositeExplicitAutograd


@cache
def _register() -> "torch.library.Library":
    library = torch.library.Library("aten", "IMPL")
    has_kernel = internals.has_kernel
    for name in internals.all_operator_names():
        if name.startswith("aten::_foreach_") and not name.endswith("out"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if has_kernel(name, _EACH) and not has_kernel(name, "FuncTorchBatched"):
                library.impl(op, partial(internals.call_at_key(op), _EACH), "FuncTorchBatched")
    return library


def with_foreach_rules(load: Callable[[], None]) -> Callable[[], None]:
    """Decorates lazy_load_decompositions, so that the first vmap registers the rules."""

    @wraps(load)
    def run() -> None:
        load()
        if not torch.compiler.is_dynamo_compiling():
            _register()

    return run
