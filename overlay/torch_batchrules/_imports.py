"""Runs code once a module has been imported, since importing the compiler takes seconds."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec:
            execute = spec.loader.exec_module

            def and_hook(module: Any) -> None:
                execute(module)
                for callback in _waiting.pop(name, ()):
                    callback()

            spec.loader.exec_module = and_hook
        return spec


def when_imported(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        return callback()
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(callback)


def import_all() -> list[str]:
    """Returns the modules that this torch lacks."""
    for name in list(_waiting):
        if importlib.util.find_spec(name):
            importlib.import_module(name)
    return list(_waiting)
