"""Decorators for _hooks.py, where the series edits a line in the middle of a function.

Each gives stock's function only arguments that it gets right.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor

Function = Callable[..., Any]


def with_huge_pages(library: ctypes.CDLL, transform: Function) -> Function:
    guard = library.torch_batchrules_guard_huge_pages

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return transform(*args, **kwargs)
        guard(True)
        try:
            return transform(*args, **kwargs)
        finally:
            guard(False)

    return run


def at_any_out_dim(unwrap: Function) -> Function:
    """Stock expands an unmapped output rightly only along a new first dimension."""

    def run(name: str, output: Any, level: int, size: int, out_dim: int | None) -> Any:
        if not out_dim or not isinstance(output, Tensor) or output.is_nested:
            return unwrap(name, output, level, size, out_dim)
        return unwrap(name, output, level, size, 0).movedim(0, out_dim)

    return run


def off_under_transforms(is_enabled: Function) -> Function:
    # Dynamo finds this function by its name, and then refuses to trace into stock's.
    mha = torch.backends.mha
    return lambda: mha._is_fastpath_enabled and not torch._C._are_functorch_transforms_active()


def unless_transformed(flatten: Function) -> Function:
    from torch._functorch.wrapped_weights import are_transformed

    return lambda self: None if are_transformed(self._flat_weights) else flatten(self)


class _AllSamples(Tensor):
    """Its comparisons answer for all samples at once, so that they can be made a bool."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __lt__(self, other: Any) -> Tensor:
        return self.lt(other)._is_any_true()

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return self.eq(other)._is_all_true()

    @classmethod
    def of(cls, x: Any) -> Any:
        is_eager = isinstance(x, Tensor) and not torch.compiler.is_dynamo_compiling()
        return x.as_subclass(cls) if is_eager and is_functorch_wrapped_tensor(x) else x


def checking_all_variances(loss: Function) -> Function:
    return lambda input, target, var, *args, **kwargs: loss(
        input, target, _AllSamples.of(var), *args, **kwargs
    )


def comparing_all_masks(is_causal: Function) -> Function:
    return lambda mask, *args, **kwargs: is_causal(_AllSamples.of(mask), *args, **kwargs)
