"""A pretended accelerator, which shows on a CPU the faults that otherwise need a GPU.

It has its own device type, autograd thread and generator. It refuses CPU operands where CUDA does,
and chooses the fused kernels that a GPU would. Torch cannot forget a device, so a process that has
called `install` keeps it until it ends.
"""

import contextlib
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from batchrules_tools.common import cache_folder
from helpers import fused_cells, gpu_attention

NAME = "pretend"
_SOURCE = Path(__file__).with_name("device.cpp")


def _compiled():
    """Returns the device's library, which is built once for each source and each torch."""
    root = Path(torch.__file__).parent
    identity = f"{root} {torch.__version__} {torch.version.git_version} {_SOURCE.read_text()}"
    folder = cache_folder() / "pretended-device"
    library = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch) / library.name
            abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
            flags = ["-std=c++20", "-shared", "-fPIC", abi, "-isystem", root / "include"]
            links = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
            compiler = os.environ.get("CXX", "c++")
            subprocess.run([compiler, *flags, _SOURCE, "-o", built, *links], check=True)
            built.replace(library)
    return library


class _DeviceModule:
    """What torch asks of `torch.cuda`, for this device."""

    _initialized = True

    def __init__(self, generator):
        self._generator = generator

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, device):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self._generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self._generator.get_state()

    def set_rng_state(self, state, device=None):
        self._generator.set_state(state)


def _native_dropout(x, p, train):
    """As on a GPU, its mask is not the one that bernoulli_(1 - p) draws from the same state."""
    p = 0 if train is False else p
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(p).logical_not()
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


_libraries = []


@functools.cache
def install():
    """Adds the device to torch, and returns its name."""
    torch.utils.rename_privateuse1_backend(NAME)
    torch.ops.load_library(str(_compiled()))
    torch._register_device_module(NAME, _DeviceModule(torch.ops.pretended_device.generator()))
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    library.impl("native_dropout", _native_dropout, "PrivateUse1")
    gpu_attention.register(library, "PrivateUse1")
    fused_cells.register(library, "PrivateUse1")
    return NAME
