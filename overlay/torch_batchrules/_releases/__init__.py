"""All that differs between releases of torch, or between platforms, is in this folder.

The build uses this module too, so it imports nothing of the package.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils import checkpoint

#: The releases on which the test suite has passed.
TESTED = ("2.6", "2.11", "2.13", "2.14", "2.16")
#: From 2.14 checkpoint is a decorator too, and both forms go through one function.
CHECKPOINT_DECORATES = hasattr(checkpoint, "_checkpoint_impl")
#: The method through which Tensor shares its memory, while the deprecated TypedStorage exists.
STORAGE_METHOD = "_typed_storage" if hasattr(torch.Tensor, "_typed_storage") else ""
#: Newer releases can keep Dynamo's compiled frames on disk. Importing Dynamo to ask takes seconds.
CACHES_FRAMES = (Path(torch.__file__).parent / "_dynamo/package.py").exists()
#: The function behind torch's map, which in 2.6 is an operator that calls it.
MAP_FUNCTION = "map" if torch.__version__ >= "2.8" else "map_wrapper"
#: Replaced kernels that some releases lack: 2.14 drops the first and gains the next two, and
#: the others are composite in 2.6.
IN_SOME_RELEASES = {"cholesky", "repeat_interleave.Tensor", "to_dense", "ldexp.Tensor", "ldexp_"}
_MENDED_SINCE = [
    ("2.14", "Autograd", "ldexp.Tensor ldexp_"),
    ("2.16", "Autograd", "cholesky_solve triangular_solve"),
]
#: The kernels that this release gets right, and so keeps, by dispatch key and operator.
MENDED = {
    (key, operator)
    for release, key, operators in _MENDED_SINCE
    if torch.__version__ >= release
    for operator in operators.split()
}

_Function = TypeVar("_Function", bound=Callable[..., object])


def never_compile_frames_of(function: _Function) -> _Function:
    """Tells Dynamo not to start compiling at this function, without importing Dynamo.

    Dynamo still traces the function where compiled code calls it.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    else:
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def forget_compiled_code() -> None:
    """Drops what Dynamo compiled before the import, which holds stock's rules and formulas."""
    torch._dynamo.reset_code_caches()
    # Newer releases remember each function's parameters, to which a hook may have added.
    getattr(torch._dynamo.variables.functions, "_spec_cache", {}).clear()


def untested_notice() -> str:
    """Returns the warning for a release on which the tests have not run, or an empty string."""
    if ".".join(torch.__version__.split(".")[:2]) in TESTED:
        return ""
    return (
        f"torch_batchrules is tested on torch {', '.join(TESTED)}, and not on {torch.__version__}. "
        "If it builds, check it with: python -m torch_batchrules"
    )


def needs_entry(name: str, stock: dict[str, dict[str, str]]) -> bool:
    """Whether an entry of this folder's derivatives.yaml applies, given torch's own entries."""
    if name == "_linalg_solve_ex":
        return "is_contiguous" not in stock[name]["result"]
    return name in stock


def build_settings() -> dict[str, object]:
    """Describes how the running torch was compiled, for CMakeLists.txt."""
    root = Path(torch.__file__).parent
    mapped = Path("/proc/self/maps").read_text()
    runtimes = re.findall(r"/.*/lib(?:gomp|iomp5|omp)[^/]*$", mapped, re.M)
    config = "\n".join(file.read_text() for file in root.glob("share/cmake/*/*.cmake"))
    return {
        "ROOT": root,
        "CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
        "CXX_STANDARD": max(re.findall(r"(?:CXX_STANDARD |cxx_std_)(\d+)", config), default=17),
        "CUDA_VERSION": torch.version.cuda or "",
        "OPENMP": min(runtimes, key=lambda path: not path.startswith(str(root)), default="gomp"),
    }
