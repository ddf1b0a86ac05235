"""Tells which torch is running.

The build uses this module too, so it imports nothing of the package.
"""

import torch


def running_torch() -> dict[str, str | bool]:
    """Returns all that a compiled overlay must have in common with the torch that loads it."""
    return {
        "version": str(torch.__version__),
        "git_version": torch.version.git_version,
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
    }


def is_patched() -> bool:
    """Whether torch already has the series' operators, which must not be defined twice."""
    return hasattr(torch.ops.aten, "_rnn_scan")
