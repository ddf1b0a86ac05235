"""Under vmap, a call with out= is the functional one and a copy."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import internals

_OPTIONS = {"dtype", "layout", "device", "pin_memory"}
#: These compute in the type of `out`, as the factories do.
_ACCUMULATING = {"cumprod", "cumsum", "mean", "nansum", "prod", "sum"}


def by_schema(op: Any, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a call, given a value for each of the schema's."""
    pairs = list(zip(internals.schema(op).arguments, values, strict=True))
    return [v for a, v in pairs if not a.kwarg_only], {a.name: v for a, v in pairs if a.kwarg_only}


def _signature(op: Any) -> list[tuple[str, str]]:
    given = (a for a in internals.schema(op).arguments if not a.is_out and a.name not in _OPTIONS)
    return [(a.name, str(a.type)) for a in given]


@functools.cache
def _functional(op: Any) -> Any:
    others = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    alike = (
        o for o in others if not internals.schema(o).is_mutable and _signature(o) == _signature(op)
    )
    return next(alike, None)


def call(op: Any, values: Sequence[Any]) -> list[Tensor]:
    """Empty where there is no functional one."""
    args, kwargs = by_schema(op, values)
    outs = [kwargs.pop(a.name) for a in internals.schema(op).arguments if a.is_out]
    if not (functional := _functional(op)) or not all(isinstance(t, Tensor) for t in outs):
        return []
    names = {a.name for a in internals.schema(functional).arguments}
    if "device" in names:
        kwargs["device"] = outs[0].device
    if "device" in names or op.overloadpacket.__name__ in _ACCUMULATING:
        kwargs["dtype"] = outs[0].dtype if kwargs.get("dtype") is None else kwargs["dtype"]
    results = functional(*args, **kwargs)
    for out, result in zip(outs, [results] if len(outs) == 1 else results, strict=True):
        if not torch.can_cast(result.dtype, out.dtype):
            raise RuntimeError(
                f"result type {result.dtype} can't be cast to the desired output type {out.dtype}"
            )
        (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    return outs
