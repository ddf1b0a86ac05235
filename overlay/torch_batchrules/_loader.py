"""Loads the compiled overlay and installs it, after checking that it fits the running torch."""

import functools
import importlib
import json
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from ._identity import is_patched, running_torch
from ._overrides import OVERRIDES
from ._releases import MENDED, forget_compiled_code, untested_notice

_HERE = Path(__file__).parent
_REBUILD = (
    "Build it again: pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall ."
)


class Registration(NamedTuple):
    """What the import did with one of the overlay's kernels."""

    #: "added", "replaced", "stock" (torch's own was kept) or "absent" (torch lacks the operator)
    outcome: str
    dispatch_key: str
    operator: str


def _describe(identity: Mapping[str, object]) -> str:
    return "torch {version} (commit {git_version:.12}, cxx11 ABI {cxx11_abi})".format(**identity)


def _check_build() -> None:
    """Runs before the library is loaded, since one for another torch could corrupt memory."""
    try:
        built_for = json.loads((_HERE / "built_for.json").read_text())
    except FileNotFoundError:
        raise ImportError(f"torch_batchrules in {_HERE} is not compiled. {_REBUILD}") from None
    if built_for != running_torch():
        raise ImportError(
            f"torch_batchrules was built for {_describe(built_for)}, "
            f"but this is {_describe(running_torch())}. {_REBUILD}"
        )


def public_functions_of_wheel() -> ModuleType:
    """Imports the module in which a patched torch has its own `clipped_grad` and the like."""
    try:
        return importlib.import_module("torch._functorch.api.public")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"torch {torch.__version__} has the patches of an earlier release than this "
            "torch_batchrules. Build the wheel again: tools/build_patched.sh"
        ) from error


@functools.cache
def activate() -> tuple[Registration, ...]:
    """Installs every kernel and hook, or raises ImportError and leaves torch as it was."""
    if is_patched():
        return ()
    _check_build()
    try:
        from . import _C
    except ImportError as error:
        raise ImportError(
            f"torch_batchrules cannot load its library: {error}. {_REBUILD}"
        ) from None
    if notice := untested_notice():
        warnings.warn(notice, stacklevel=2)
    from . import _installation

    steps = _installation.prepare()
    # No node of ours exists until the kernels are registered, so this has no effect before that.
    _C.adopt_node_types(torch._C._functions)
    allowed = (f"{key} {operator}" for key, operator in OVERRIDES.keys() - MENDED)
    report = _C.register_kernels("\n".join(allowed))
    if report.startswith("error "):
        raise ImportError(f"torch refused the overlay's kernels: {report.removeprefix('error ')}")
    for step in steps:
        step()
    if "torch._dynamo" in sys.modules:
        forget_compiled_code()
    return tuple(Registration(*line.split()) for line in report.splitlines())
