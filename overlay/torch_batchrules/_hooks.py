"""The series' edits to torch's Python files, made to a stock torch by wrapping named functions."""

import ctypes
import functools
import pkgutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch._functorch

from . import _releases, _stand_ins

Function = Callable[..., Any]
#: A target, as "module:name", and its decorator.
Hook = tuple[str, Callable[[Function], Function]]

#: The targets that the running torch lacks.
missing: list[str] = []


def _table(library: ctypes.CDLL) -> list[Hook]:
    """A later row wraps an earlier one."""
    from torch._functorch.inference_mode import outside_inference_mode

    huge_pages = functools.partial(_stand_ins.with_huge_pages, library)
    rows: list[Hook] = [
        ("torch._functorch.eager_transforms:_autograd_grad", outside_inference_mode),
        ("torch._functorch.eager_transforms:_jvp_with_argnums", outside_inference_mode),
        ("torch._functorch.eager_transforms:_jvp_with_argnums", huge_pages),
        ("torch._functorch.eager_transforms:_vjp_with_argnums", outside_inference_mode),
        ("torch._functorch.eager_transforms:_vjp_with_argnums", huge_pages),
        ("torch._functorch.eager_transforms:grad_and_value_impl", outside_inference_mode),
        ("torch._functorch.eager_transforms:grad_and_value_impl", huge_pages),
        ("torch._functorch.vmap:_flat_vmap", huge_pages),
        ("torch._functorch.vmap:_maybe_remove_batch_dim", _stand_ins.at_any_out_dim),
        ("torch.backends.mha:get_fastpath_enabled", _stand_ins.off_under_transforms),
        ("torch.nn.functional:gaussian_nll_loss", _stand_ins.checking_all_variances),
        ("torch.nn.modules.rnn:RNNBase.flatten_parameters", _stand_ins.unless_transformed),
        ("torch.nn.modules.transformer:_detect_is_causal_mask", _stand_ins.comparing_all_masks),
    ]
    unneeded = outside_inference_mode if _releases.LEAVES_INFERENCE_MODE else None
    return [row for row in rows if row[1] is not unneeded]


def _wrap(target: str, decorator: Callable[[Function], Function]) -> None:
    owner, _, name = target.replace(":", ".").rpartition(".")
    stock = pkgutil.resolve_name(target)
    hooked = functools.wraps(stock)(decorator(stock))
    # TorchScript compiles stock's function.
    vars(hooked).setdefault("__prepare_scriptable__", lambda: stock)
    setattr(pkgutil.resolve_name(owner), name, hooked)
    # Whoever has already imported it by name gets the hook too.
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get(name) is stock:
            setattr(module, name, hooked)


def install(library: ctypes.CDLL) -> None:
    # The modules of transforms/ get the names that they have in a patched torch.
    torch._functorch.__path__.append(str(Path(__file__).parent / "transforms"))
    for target, decorator in _table(library):
        try:
            _wrap(target, decorator)
        except (AttributeError, ImportError):
            missing.append(target)
    if missing:
        warnings.warn(f"torch_batchrules found nothing to hook at {missing}", stacklevel=2)
