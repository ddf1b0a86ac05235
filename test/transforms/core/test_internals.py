"""A private name of torch may appear only in the modules that are checked against each release."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest

from torch_batchrules.transforms.core import internals

SOURCES = Path(__file__).parents[3] / "transforms"
MAY_USE_THEM = {"core/internals.py", "core/diversion.py", "graphs/compiler_internals.py"}
#: The standard library's, and the namespace of our own operators.
NOT_TORCHS = {"_asdict", "_fields", "_getframe", "_replace", "_vmap"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Yields each private name that the source imports or reads, and does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            # The name of an ATen operator is part of its schema, which torch keeps compatible.
            if owner not in ("self", "cls", "aten", "torch.ops.aten") and is_private(node.attr):
                yield from {node.attr} - NOT_TORCHS - own
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".")
                if any(map(is_private, path.split("."))):
                    yield path


@pytest.mark.parametrize("package", sorted({p.parent.name for p in SOURCES.glob("*/*.py")}))
def test_private_names_are_in_one_place(package):
    found = {
        name: sorted(set(private_names(path.read_text())))
        for path in (SOURCES / package).rglob("*.py")
        if (name := path.relative_to(SOURCES).as_posix()) not in MAY_USE_THEM
    }
    assert not {name: names for name, names in found.items() if names}


@pytest.mark.parametrize(
    "source",
    ["torch._C.Node", "x._version", "import torch._ops", "from torch.utils import _pytree"],
)
def test_a_private_name_is_noticed(source):
    assert list(private_names(source))


def test_each_name_that_is_looked_up_late_exists():
    functions = [f for f in vars(internals).values() if getattr(f, "__name__", "") == "call"]
    assert functions
    for function in functions:
        place = inspect.getclosurevars(function).nonlocals
        assert callable(pkgutil.resolve_name(f"{place['module']}:{place['name']}"))
