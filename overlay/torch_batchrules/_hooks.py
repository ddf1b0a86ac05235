"""What the series changes in torch's Python files, applied to a stock torch."""

import ctypes
import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch._functorch import eager_transforms, vmap


def _guard_flatten_parameters() -> None:
    stock = nn.RNNBase.flatten_parameters

    @functools.wraps(stock)
    def flatten_parameters(self: nn.RNNBase) -> None:
        # Transforms never reach cuDNN, and their wrappers have no storage to flatten.
        if torch._C._are_functorch_transforms_active() or any(
            isinstance(w, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(w)
            for w in self._flat_weights
        ):
            return
        stock(self)

    nn.RNNBase.flatten_parameters = flatten_parameters  # type: ignore[method-assign]


def _amend(function: Callable[..., Any], old: str, new: str) -> None:
    """Edits a function in memory, unless this release no longer has that text.

    The function stays the same object, so those who have already imported it see the edit, and
    TorchScript, which reads the file, does not.
    """
    lines, first = inspect.getsourcelines(function)
    if old in (source := "".join(lines)):
        padded = "\n" * (first - 1) + source.replace(old, new)
        module = compile(padded, function.__code__.co_filename, "exec", dont_inherit=True)
        function.__code__ = next(
            c
            for c in module.co_consts
            if isinstance(c, CodeType) and c.co_name == function.__name__
        )


def _outside_inference_mode(transform: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transform)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return transform(*args, **kwargs)
        # Leaving inference mode also turns gradients on.
        grad_mode = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
            return transform(*args, **kwargs)

    return run


def _with_huge_pages(
    transform: Callable[..., Any], count: Callable[[int], Any]
) -> Callable[..., Any]:
    @functools.wraps(transform)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return transform(*args, **kwargs)
        count(1)
        try:
            return transform(*args, **kwargs)
        finally:
            count(-1)

    return run


def _mend_out_dims() -> None:
    stock = vmap._remove_batch_dim  # type: ignore[attr-defined]

    def remove_batch_dim(output: torch.Tensor, level: int, size: int, out_dim: int) -> Any:
        # Stock expands an unmapped output rightly only along a new first dimension.
        if out_dim == 0 or output.is_nested:
            return stock(output, level, size, out_dim)
        return stock(output, level, size, 0).movedim(0, out_dim)

    vmap._remove_batch_dim = remove_batch_dim  # type: ignore[attr-defined, assignment]


def install(library: ctypes.CDLL) -> None:
    _mend_out_dims()
    count = library.torch_batchrules_count_transform
    for module, name in (
        (vmap, "_flat_vmap"),
        (eager_transforms, "_jvp_with_argnums"),
        (eager_transforms, "_vjp_with_argnums"),
        (eager_transforms, "grad_and_value_impl"),
    ):
        setattr(module, name, _with_huge_pages(getattr(module, name), count))
    _guard_flatten_parameters()
    active = "torch._C._are_functorch_transforms_active()"
    _amend(
        torch.backends.mha.get_fastpath_enabled,
        "return _is_fastpath_enabled",
        f"return _is_fastpath_enabled and not {active}",
    )
    _amend(
        nn.modules.transformer._detect_is_causal_mask,
        "bool((mask == causal_comparison).all())",
        "bool((mask == causal_comparison).all()._is_all_true())",
    )
    _amend(
        nn.functional.gaussian_nll_loss,
        "torch.any(var < 0)",
        f"((var < 0)._is_any_true() if {active} else torch.any(var < 0))",
    )
    if not hasattr(eager_transforms, "_disable_inference_mode"):
        for name in (
            "_autograd_grad",
            "_jvp_with_argnums",
            "_vjp_with_argnums",
            "grad_and_value_impl",
        ):
            setattr(
                eager_transforms, name, _outside_inference_mode(getattr(eager_transforms, name))
            )
