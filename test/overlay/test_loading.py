import json
import os
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import torch_batchrules
from helpers.oracles import run_python
from torch_batchrules._loader import public_functions_of_wheel
from torch_batchrules._releases import untested_notice

PATCHED = "batchrules" in torch.__version__
on_stock = pytest.mark.skipif(PATCHED, reason="the overlay does nothing on a patched torch")


def test_importing_is_silent_and_can_be_repeated():
    script = (
        "import importlib, sys, torch_batchrules as t\n"
        "before = t.registrations\n"
        "importlib.reload(t)\n"
        "assert t.registrations == before\n"
    )
    assert run_python("-c", f"import os; os.dup2(1, 2)\n{script}") == "" or untested_notice()


@pytest.mark.skipif(not PATCHED, reason="needs a patched torch")
def test_on_a_patched_torch_nothing_is_loaded():
    assert torch_batchrules.registrations == ()
    assert "libbatchrules" not in Path("/proc/self/maps").read_text()
    assert "torch_batchrules._installation" not in sys.modules


@pytest.mark.skipif(not PATCHED, reason="needs a patched torch")
def test_the_wheel_alone_has_the_public_functions_and_the_self_test():
    [module] = [
        file
        for file in metadata.files("torch")
        if file.match("torch_batchrules*") and file.suffix == ".py"
    ]
    names = runpy.run_path(module.locate())
    assert names["__all__"] == torch_batchrules.__all__
    assert all(names[name] == getattr(torch_batchrules, name) for name in names["__all__"])
    assert "passed" in run_python(module.locate())


@on_stock
def test_a_wheel_of_an_earlier_release_gets_advice():
    # Stock torch lacks the module of the public functions, as those wheels do.
    with pytest.raises(ImportError, match=r"earlier release.*build_patched"):
        public_functions_of_wheel()


@on_stock
def test_the_self_test_fails_on_stock_torch():
    script = Path(torch_batchrules.__file__).parent / "transforms/api/self_test.py"
    done = subprocess.run([sys.executable, "-I", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "take: There is a performance drop" in done.stderr


@on_stock
def test_a_kernel_that_torch_already_has_is_kept():
    script = (
        "import torch\n"
        "library = torch.library.Library('aten', 'IMPL')\n"
        "library.impl('_pack_padded_sequence', lambda *args: None, 'FuncTorchBatched')\n"
        "import torch_batchrules as t\n"
        "outcomes = {r[1:]: r.outcome for r in t.registrations}\n"
        "print(outcomes['FuncTorchBatched', '_pack_padded_sequence'])"
    )
    assert run_python("-c", script) == "stock\n"


@on_stock
@pytest.mark.parametrize(
    "field,value", [("version", "1.0"), ("git_version", "0" * 40), ("cxx11_abi", None)]
)
def test_another_torch_is_refused_before_anything_is_loaded(tmp_path, field, value):
    copy = shutil.copytree(Path(torch_batchrules.__file__).parent, tmp_path / "torch_batchrules")
    stamp = copy / "built_for.json"
    stamp.write_text(json.dumps(json.loads(stamp.read_text()) | {field: value}))
    script = (
        "try: import torch_batchrules\n"
        "except ImportError as error: print(error)\n"
        "assert 'libbatchrules' not in open('/proc/self/maps').read()"
    )
    said = run_python("-c", script, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert "was built for torch" in said and torch.__version__ in said and "pip install" in said


def test_the_command_reports_and_tests_itself():
    said = run_python("-m", "torch_batchrules")
    assert torch.__version__ in said and torch.backends.cpu.get_cpu_capability() in said
    assert "passed" in said and ("built into torch" if PATCHED else "linalg_lstsq") in said


@on_stock
def test_an_untested_release_gets_a_notice(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.13.1")
    assert not untested_notice()
    monkeypatch.setattr(torch, "__version__", "2.130.1+cpu")
    assert "not on 2.130.1+cpu" in untested_notice()


@on_stock
def test_stocks_cached_graphs_are_not_used_on_another_thread_or_under_a_tag(tmp_path):
    script = """
import sys, threading, torch
from torch._dynamo.utils import counters
from torch._inductor import config
if sys.argv[1] == "ours":
    import torch_batchrules

def work():
    config.cpp.vec_isa_ok = False
    torch.compiler.config.cache_key_tag = "the user's"
    torch.compile(lambda x: x @ x)(torch.ones(64, 64))
    print(sum(n for part in counters.values() for name, n in part.items() if "cache_hit" in name))

thread = threading.Thread(target=work)
thread.start()
thread.join()
"""
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    hits = [int(run_python("-c", script, build, env=env)) for build in ("stock", "ours", "ours")]
    assert hits[:2] == [0, 0]
    assert hits[2] > 0


@on_stock
def test_the_key_of_the_caches_follows_our_sources(tmp_path, monkeypatch):
    from torch_batchrules import _stand_ins

    package = Path(torch_batchrules.__file__).parent
    shutil.copytree(package, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    digest = _stand_ins._digest_of_sources.__wrapped__
    before = digest()
    monkeypatch.setattr(_stand_ins, "__file__", str(tmp_path / "copy" / "_stand_ins.py"))
    assert digest() == before
    with (tmp_path / "copy" / "transforms" / "core" / "levels.py").open("a") as file:
        file.write("\n")
    assert digest() != before
