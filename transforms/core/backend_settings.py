"""The global settings that choose an operator's kernel, its precision or its dtype.

A call that is made again later must find them as they were: another attention kernel, for example,
draws another dropout mask.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .internals import backend_setting

#: These give the names in torch._C of each setting's getter and setter. A release may lack some.
_ATTENTION_KERNELS = "cudnn", "flash", "math", "mem_efficient", "overrideable"
_FLAGS = [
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
#: Newer releases keep the precision of float32 for each backend and kind of operator.
_PRECISIONS = [(b, op) for b in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
_OLDER_PRECISIONS = "float32_matmul_precision", "cudnn_allow_tf32"

Settings = tuple[Any, ...]


def _get_deterministic() -> tuple[bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def _set_deterministic(flags: tuple[bool, bool]) -> None:
    # The public setter imports Inductor, which takes seconds.
    backend_setting("set_deterministic_algorithms")(flags[0], warn_only=flags[1])


@functools.cache
def _accessors() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """Returns the getter and the setter of each setting that this release has."""
    found: list[Any] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        (_get_deterministic, _set_deterministic),
    ]
    names = [(f"get_{n}_sdp_enabled", f"set_sdp_use_{n}") for n in _ATTENTION_KERNELS]
    flags = [*_FLAGS]
    if getter := backend_setting("get_fp32_precision_getter"):
        setter = backend_setting("set_fp32_precision_setter")
        found += [[functools.partial(f, *key) for f in (getter, setter)] for key in _PRECISIONS]
    else:
        flags += _OLDER_PRECISIONS
    names += [(f"get_{name}", f"set_{name}") for name in flags]
    pairs = [(backend_setting(get), backend_setting(set_to)) for get, set_to in names]
    return found + [pair for pair in pairs if pair[0]]


def current() -> Settings:
    """Returns the values that the settings have now."""
    return tuple([get() for get, _ in _accessors()])


def _change(old: Settings, new: Settings) -> None:
    for (_, set_to), before, after in zip(_accessors(), old, new, strict=True):
        if before != after:
            set_to(after)


@contextlib.contextmanager
def with_exact_products() -> Iterator[None]:
    """Keeps products of float32 matrices from being rounded to TF32 or bfloat16 for a while."""
    before, getter = current(), backend_setting("get_fp32_precision_getter")
    precision = "highest"
    # This getter raises if the newer settings have been used.
    with contextlib.suppress(RuntimeError):
        precision = torch.get_float32_matmul_precision()
    newer = {getter(*key) for key in _PRECISIONS if getter and key[1] == "matmul"}
    if precision == "highest" and newer <= {"ieee", "none"}:
        yield
        return
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
        _change(current(), before)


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
