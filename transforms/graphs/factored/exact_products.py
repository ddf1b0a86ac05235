"""A matrix product that keeps the precision of float32, whatever the user has allowed for matmuls.

With `torch.set_float32_matmul_precision("high")` a norm or a sum is still exact in eager code. It
must stay so where the pass computes it by matrix products, or clipping would miss its bound.
"""

from typing import Any

import torch
from torch import Tensor

from ...core import backend_settings


def are_needed() -> bool:
    """Returns whether the settings let float32 matmuls round to TF32 or bfloat16 now."""
    before = backend_settings.current()
    with backend_settings.with_exact_products():
        return backend_settings.current() != before


def _exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    with backend_settings.with_exact_products():
        return a @ b


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor]:
    a, b = ctx.saved_tensors
    return cotangent @ b.mT, a.mT @ cotangent


_library = torch.library.Library("_vmap", "FRAGMENT")
_library.define("exact_matmul(Tensor a, Tensor b) -> Tensor")
_library.impl("exact_matmul", _exact_matmul, "CompositeExplicitAutograd")
torch.library.register_fake("_vmap::exact_matmul", lambda a, b: a @ b, lib=_library)
torch.library.register_autograd("_vmap::exact_matmul", _backward, setup_context=_save, lib=_library)
