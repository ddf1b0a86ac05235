"""The global settings that choose an operator's kernel, its precision or its dtype.

A call that is made again later must find them as they were: another attention kernel, for example,
draws another dropout mask.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

#: The names in torch._C of each setting's getter and setter. A release may lack some.
_NAMES = [
    ("_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn"),
    ("_get_flash_sdp_enabled", "_set_sdp_use_flash"),
    ("_get_math_sdp_enabled", "_set_sdp_use_math"),
    ("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    ("_get_overrideable_sdp_enabled", "_set_sdp_use_overrideable"),
    *(
        (f"_get_{name}", f"_set_{name}")
        for name in [
            "blas_preferred_backend",
            "cublas_allow_fp16_accumulation",
            "cudnn_benchmark",
            "cudnn_deterministic",
            "cudnn_enabled",
            "linalg_preferred_backend",
            "math_sdp_allow_fp16_bf16_reduction",
            "mkldnn_deterministic",
            "mkldnn_enabled",
            "nnpack_enabled",
            "sdp_priority_order",
        ]
    ),
]
#: Newer releases keep the precision of float32 for each backend and kind of operator.
_PRECISIONS = [(b, op) for b in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
_OLDER_PRECISIONS = "float32_matmul_precision", "cudnn_allow_tf32"

Settings = tuple[Any, ...]


def _deterministic() -> tuple[bool, bool]:
    return (
        torch._C._get_deterministic_algorithms(),
        torch._C._get_deterministic_algorithms_warn_only(),
    )


@functools.cache
def _accessors() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    native: Any = torch._C
    found: list[Any] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        (_deterministic, lambda on: native._set_deterministic_algorithms(on[0], warn_only=on[1])),
    ]
    names = [*_NAMES]
    if hasattr(native, "_get_fp32_precision_getter"):
        accessors = native._get_fp32_precision_getter, native._set_fp32_precision_setter
        found += [[functools.partial(f, *key) for f in accessors] for key in _PRECISIONS]
    else:
        names += [(f"_get_{name}", f"_set_{name}") for name in _OLDER_PRECISIONS]
    return found + [
        (getattr(native, a), getattr(native, b)) for a, b in names if hasattr(native, a)
    ]


def current() -> Settings:
    return tuple([get() for get, _ in _accessors()])


def _change(old: Settings, new: Settings) -> None:
    for (_, set_to), before, after in zip(_accessors(), old, new, strict=True):
        if before != after:
            set_to(after)


@contextlib.contextmanager
def restored(settings: Settings) -> Iterator[None]:
    """Puts settings from `current` in force for a while."""
    if (now := current()) == settings:
        yield
        return
    _change(now, settings)
    try:
        yield
    finally:
        _change(settings, now)
