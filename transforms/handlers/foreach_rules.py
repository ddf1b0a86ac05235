"""Under vmap a _foreach operator is the same operator on each tensor of its lists."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch

_EACH = torch._C.DispatchKey.CompositeExplicitAutograd


@cache
def _register() -> "torch.library.Library":
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::_foreach_") and not name.endswith("out"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if has_kernel(name, _EACH) and not has_kernel(name, "FuncTorchBatched"):
                library.impl(op, partial(op._op_dk, _EACH), "FuncTorchBatched")
    return library


def with_foreach_rules(load: Callable[[], Any]) -> Callable[[], Any]:
    """lazy_load_decompositions, which every vmap calls first."""

    @wraps(load)
    def run() -> None:
        load()
        if not torch.compiler.is_dynamo_compiling():
            _register()

    return run
