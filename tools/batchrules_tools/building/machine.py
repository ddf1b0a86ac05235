"""What a build needs from the machine: a compiler, disk and a fast allocator."""

import ctypes.util
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from ..common import Refusal


def require_compiler(command: str) -> str:
    """Returns the compiler's own description."""
    try:
        done = subprocess.run([*shlex.split(command), "--version"], capture_output=True, text=True)
    except OSError:
        raise Refusal(
            f"the compiler {command} was not found: install it, or set CC and CXX"
        ) from None
    if done.returncode or not done.stdout:
        raise Refusal(f"the compiler {command} does not run: {done.stderr.strip()}")
    return done.stdout.splitlines()[0]


def nvcc() -> str | None:
    """Returns the nvcc that PyTorch's build would find."""
    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [*(f"{root}/bin" for root in roots if root), os.environ.get("PATH", "")]
    path = os.pathsep.join([*folders, "/usr/local/cuda/bin"])
    return os.environ.get("CUDACXX") or shutil.which("nvcc", path=path)


def host_compiler(nvcc: str, candidates: list[str]) -> str:
    """Returns the first C++ compiler that this nvcc accepts."""
    said = ""
    for compiler in filter(shutil.which, candidates):
        command = [nvcc, "-ccbin", compiler, "-x", "cu", "-c", os.devnull, "-o", os.devnull]
        done = subprocess.run(command, capture_output=True, text=True)
        if not done.returncode:
            return compiler
        said = (done.stderr or done.stdout).strip()
    raise Refusal(
        f"{nvcc} accepts none of {', '.join(candidates)} that are installed. Set CC and CXX to "
        f"compilers that it does, or USE_CUDA=0.\n{said}".strip()
    )


def require_disk(folder: Path, gigabytes: float) -> Path:
    """Returns the folder, or the nearest path above it that exists."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free / 1e9) < gigabytes:
        raise Refusal(
            f"too little disk space: {folder} needs {gigabytes:.1f} GB and has {free:.1f} GB free "
            "(TORCH_BATCHRULES_CACHE moves the cache, --out the wheel)"
        )
    return existing


def fast_allocator() -> dict[str, str]:
    """Returns variables that put the heap on huge pages, which makes a compiler a tenth faster."""
    library = ctypes.util.find_library("jemalloc")
    if not library or {"LD_PRELOAD", "MALLOC_CONF"} & os.environ.keys():
        return {}
    return {"LD_PRELOAD": library, "MALLOC_CONF": "thp:always,metadata_thp:always"}
