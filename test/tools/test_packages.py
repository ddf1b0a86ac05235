"""The packages of batchrules_tools, and the commands that lead into them."""

import ast
import subprocess
from importlib.util import resolve_name

import pytest

from batchrules_tools.common import ROOT

TOOLS = ROOT / "tools/batchrules_tools"
#: Each may import from itself and those before it.
LAYERS = ["common", "series", "building", "ci"]


def imported_layers(path):
    package, names = ".".join(path.parent.relative_to(TOOLS.parent).parts), []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith(f"{TOOLS.name}.")}


def test_imports_run_one_way():
    for path in set(TOOLS.rglob("*.py")) - {TOOLS / "__init__.py", TOOLS / "__main__.py"}:
        layer = path.relative_to(TOOLS).parts[0]
        assert layer in LAYERS
        assert imported_layers(path) <= set(LAYERS[: LAYERS.index(layer) + 1]), path


@pytest.mark.parametrize(
    "command,options",
    {
        "tools/patchset edit": "--source",
        "tools/patchset export": "--source",
        "tools/patchset check": "--source",
        "tools/patchset list": "--source",
        "tools/patchset stage": "--source --onto --out",
        "tools/patchset rebase": "--source --onto --continue --abort",
        "tools/patchset drift": "--source --python --torch",
        "tools/build_patched.sh": "--source --jobs --out --compile-only",
        "tools/test.sh": "--wheel --torch",
        "tools/lint.sh": "--fix",
        "tools/coverage.sh": "",
        "benchmarks/run.sh": "--wheel --torch",
        ".ci/nightly": "--out --wheel --source --fresh",
    }.items(),
)
def test_a_released_command_keeps_its_options(command, options):
    program, *args = command.split()
    said = subprocess.check_output([ROOT / program, *args, "--help"], text=True)
    assert said.startswith(f"usage: {command}") and set(options.split()) <= set(said.split())
