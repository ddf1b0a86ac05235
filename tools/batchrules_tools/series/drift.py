"""Says, per patch, how an installed stock release has moved away from the pin."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common import Refusal, capture, read_text
from ..common.venvs import clean_environment
from . import reproducers
from .isolation import Isolation
from .merge import Conflict, merge

# Where a wheel keeps the files of a folder of PyTorch's tree.
_SHIPPED = {
    "aten/src/ATen/native/": "torchgen/packaged/ATen/native/",
    "tools/autograd/": "torchgen/packaged/autograd/",
    "torch/": "torch/",
    "torchgen/": "torchgen/",
}
# The overlay may be installed beside that torch, and a reproducer that imported it would pass.
_WITHOUT_OVERLAY = "sys.modules['torch_batchrules'] = None"


class Verdict(NamedTuple):
    patch: str
    #: "still needed", "fixed upstream" or "will conflict"
    verdict: str
    evidence: str


def _installed_torch(python: Path) -> tuple[str, Path]:
    """Returns the version of that Python's torch, and its site-packages folder."""
    query = "import torch; print(torch.__version__); print(torch.__file__)"
    try:
        said = capture([python, "-P", "-c", query], env=clean_environment())
    except Refusal as error:
        raise Refusal(f"{python} cannot import torch: {str(error).splitlines()[-1]}") from None
    version, file = said.splitlines()[-2:]
    if "batchrules" in version:
        raise Refusal(f"{python} has the patched torch {version}; drift needs a stock release")
    return version, Path(file).parents[1]


def _conflicts(isolation: Isolation, name: str, packages: Path) -> list[str]:
    store, (before, after) = isolation.store, isolation.step(name)
    found = []
    for path in store.changed_paths(before, after):
        folder = next((f for f in _SHIPPED if path.startswith(f)), None)
        if folder and path.endswith((".py", ".yaml")):
            shipped = packages / _SHIPPED[folder] / path.removeprefix(folder)
            text = read_text(shipped) if shipped.exists() else None
            # The release lacks the prerequisites too, which is no fault of this patch.
            with suppress(Conflict):
                text = merge(path, store.read(isolation.base, path), text, store.read(before, path))
            try:
                merge(path, store.read(before, path), text, store.read(after, path))
            except Conflict:
                found.append(path)
    return found


def verdicts(isolation: Isolation, python: Path) -> tuple[str, list[Verdict]]:
    """Returns the version of that Python's torch, and a verdict for each patch."""
    version, packages = _installed_torch(python)
    failures = reproducers.failures(list(isolation.changes.values()), python, _WITHOUT_OVERLAY)
    found = []
    for name in isolation.changes:
        # A patch without a reproducer stands or falls with those that build on it.
        witnesses = (
            [name] if name in failures else [n for n in failures if name in isolation.needs(n)]
        )
        failing = [n for n in witnesses if failures[n]]
        if witnesses and not failing:
            found.append(Verdict(name, "fixed upstream", f"passes: {', '.join(witnesses)}"))
        elif conflicts := _conflicts(isolation, name, packages):
            found.append(Verdict(name, "will conflict", ", ".join(conflicts)))
        else:
            why = failures.get(name) or (f"by {failing[0]}" if failing else "it has no reproducer")
            found.append(Verdict(name, "still needed", why))
    return version, found
