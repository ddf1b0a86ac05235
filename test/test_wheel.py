"""What a patched wheel must bring along, since the machine that runs it may have only g++."""

from importlib import metadata
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif("batchrules" not in torch.__version__, reason="not the wheel")


@pytest.mark.parametrize("header", ["sleef.h", "pybind11/pybind11.h"])
def test_the_headers_that_compiled_code_includes(header):
    assert (Path(torch.__file__).parent / "include" / header).is_file()


def test_inductor_vectorises():
    """Where its trial kernel does not load, it falls back to scalar code and says nothing."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has no vectors")
    assert pick_vec_isa()


def test_each_bundled_library_has_a_licence():
    files = metadata.files("torch")
    licensed = " ".join(f.parent.name for f in files if "bundled" in f.parts)
    libraries = [f.name.partition("-")[0] for f in files if f.parts[0] == "torch.libs"]
    assert [name for name in [*libraries, "mkl", "pybind11"] if name not in licensed] == []
