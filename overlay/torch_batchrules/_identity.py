"""Which torch is running. The build uses this too, so it imports nothing of the package."""

import torch

#: The releases on which the test suite has passed.
TESTED = ("2.6", "2.11", "2.13", "2.14", "2.16")


def untested_notice() -> str:
    """Empty on a tested release."""
    if ".".join(torch.__version__.split(".")[:2]) in TESTED:
        return ""
    return (
        f"torch_batchrules is tested on torch {', '.join(TESTED)}, and not on {torch.__version__}. "
        "If it builds, check it with: python -m torch_batchrules"
    )


def running_torch() -> dict[str, str | bool]:
    """Everything that a compiled overlay must have in common with the torch that loads it."""
    return {
        "version": str(torch.__version__),
        "git_version": torch.version.git_version,
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
    }


def is_patched() -> bool:
    """Whether torch already has the series' operators, which must not be defined twice."""
    return hasattr(torch.ops.aten, "_rnn_scan")
