"""Under vmap a _foreach operator is the same operator on each tensor of its lists."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch

from ..core import internals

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


def with_foreach_rules(load: Callable[[], Any]) -> Callable[[], Any]:
    """lazy_load_decompositions, which every vmap calls first."""

    @wraps(load)
    def run() -> None:
        load()
        if not torch.compiler.is_dynamo_compiling():
            _register()

    return run
