"""Runs code once a module has been imported, since importing the compiler takes seconds."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

#: By the name of a module, what to run after its import.
waiting: dict[str, list[Callable[[], None]]] = {}


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        # Another library's finder may also ask all the others, and so come back to this one.
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            # The loader of a zip file serves many modules, so this goes by the module's own name.
            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                for callback in waiting.get(module.__name__, ()):
                    callback()
                waiting.pop(module.__name__, None)

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """If the callback raises, so does the import of that module, each time that it is tried."""
    if name in sys.modules:
        return callback()
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    waiting.setdefault(name, []).append(callback)
