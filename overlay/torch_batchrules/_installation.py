"""Installs the hooks that `_hooks.py` lists: all of them, or none.

Everything that can fail is done first, and changes nothing in torch: each target is found, and its
hook is made. What remains is a list of steps, which only assign.

A module that is not imported yet, such as Dynamo, is hooked in the same way at the end of its own
import. Its targets are looked up in its source file beforehand.
"""

import functools
import importlib
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, GetSetDescriptorType, WrapperDescriptorType

import torch

from . import _C, _earlier_operators, _hooks, _imports, _in_place
from ._hooks import Decorator, Function, Handler
from ._releases import never_compile_frames_of
from ._targets import Target
from .transforms.core import diversion
from .transforms.core.stock_functions import is_stock

Step = Callable[[], object]


def _handled(handler: Handler, stock: Function) -> Function:
    """Returns what a diverted function calls under a transform."""
    is_traceable = handler in _hooks.TRACED_BY_DYNAMO

    def run(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() and not is_traceable:
            return stock(*args, **kwargs)
        return handler(stock, *args, **kwargs)

    return run


def _when(handler: Handler) -> Callable[[], bool]:
    """Returns the function that tells whether a call goes to the handler."""
    takes_duals = handler in _hooks.ALSO_IN_DUAL_LEVELS
    return diversion.in_transform_or_dual_level if takes_duals else diversion.in_transform


def _under_transforms(handler: Handler, stock: Function) -> Function:
    """Returns a function that stands in for stock's at all times."""
    when = _when(handler)

    def run(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() or not when():
            return stock(*args, **kwargs)
        return handler(stock, *args, **kwargs)

    # Dynamo never starts at torch's own frames, and must not start at this one in their place.
    return never_compile_frames_of(run)


@dataclass
class _FunctionHook:
    """All that the tables say of one function. The handler is innermost."""

    handler: Handler | None = None
    only_sequences: bool = False
    decorators: list[Decorator] = field(default_factory=list)

    def prepare(self, target: Target) -> Step:
        if (native := target.written_in_c()) is not None:
            return self._prepare_native(native)
        if (function := target.written_in_python()) is None:
            return self._prepare_replacement(target)
        if target.text in _hooks.REWRITTEN:
            code = _hooks.REWRITTEN[target.text].__code__
            if code.co_freevars == function.__code__.co_freevars:
                return functools.partial(setattr, function, "__code__", code)
        stock = _in_place.copy_of(function)
        if self.handler and not self.decorators:
            # The function's new code asks whether a transform runs, which saves a call outside one.
            hook = _handled(self.handler, stock)
            return _in_place.prepare(target.text, function, hook, (_when(self.handler), stock), {})
        hook, options = self._around(stock)
        return _in_place.prepare(target.text, function, hook, None, options)

    def _around(self, stock: Function) -> tuple[Function, dict[str, object]]:
        """Returns the whole hook, and the keyword-only parameters that its decorators declare."""
        hook, options = stock, dict[str, object]()
        if self.handler:
            hook = functools.update_wrapper(_under_transforms(self.handler, stock), stock)
        for decorate in self.decorators:
            # A decorator may decline, and return the function that it was given.
            if (decorated := decorate(hook)) is not hook:
                hook = functools.update_wrapper(decorated, hook)
                options |= getattr(hook, "__kwdefaults__", None) or {}
        return hook, options

    def _prepare_native(self, native: object) -> Step:
        stock = _C.undiverted_copy(native)
        if not self.handler or self.decorators or not callable(stock):
            raise TypeError(f"{native!r} is written in C, and can only be given a handler")
        if isinstance(native, WrapperDescriptorType):
            return functools.partial(_C.divert_indexing, native, self.handler)
        divert = _C.divert_function if isinstance(native, BuiltinFunctionType) else _C.divert_method
        return functools.partial(divert, native, _handled(self.handler, stock), self.only_sequences)

    def _prepare_replacement(self, target: Target) -> Step:
        """Wraps what cannot change in place: a pybind11 method, a cache, or a library's rewrite."""
        value = target.value
        if target.is_foreign():
            # A handler stands for torch's function, and would skip what the library's does instead.
            self.handler = None
        if isinstance(value, classmethod | staticmethod):
            return functools.partial(target.replace, type(value)(self._around(value.__func__)[0]))
        stock = getattr(target.owner, target.name)
        if not callable(stock):
            raise TypeError(f"{stock!r} is not a function")
        return functools.partial(target.replace, self._around(stock)[0])


def _prepare_attribute(getter: Handler, setter: Handler, target: Target) -> Step:
    attribute = target.written_in_c()
    if not isinstance(attribute, GetSetDescriptorType):
        raise TypeError(f"{attribute!r} is not an attribute that is written in C")
    stock = _C.undiverted_copy(attribute)
    hooks = functools.partial(getter, stock.__get__), functools.partial(setter, stock.__set__)
    return functools.partial(_C.divert_attribute, attribute, *hooks)


def _prepare_import(ours: Function, target: Target) -> Step:
    """Ours is only quicker, so a function that another library has put there is kept."""
    chosen = ours if is_stock(target.value) else target.value
    return functools.partial(setattr, target.owner, target.name, chosen)


#: A target, and the function that checks it and returns the step that hooks it.
_Row = tuple[Target, Callable[[Target], Step]]


def _rows() -> list[_Row]:
    hooks: dict[str, _FunctionHook] = defaultdict(_FunctionHook)
    for targets, decorator in _hooks.DECORATED:
        for text in targets.split():
            hooks[text].decorators.append(decorator)
    for table in (_hooks.DIVERTED, _hooks.DIVERTED_FOR_SEQUENCES):
        for targets, handler in table:
            for text in targets.split():
                hooks[text].handler = handler
                hooks[text].only_sequences = table is _hooks.DIVERTED_FOR_SEQUENCES
    rows: list[_Row] = [(Target(text), hook.prepare) for text, hook in hooks.items()]
    for text, getter, setter in _hooks.DIVERTED_ATTRIBUTES:
        rows.append((Target(text), functools.partial(_prepare_attribute, getter, setter)))
    for text, ours in _hooks.IMPORTED_INSTEAD:
        rows.append((Target(text), functools.partial(_prepare_import, ours)))
    rows.append((Target(_earlier_operators.TARGET), _earlier_operators.prepare))
    return rows


def _prepare(rows: list[_Row]) -> list[Step]:
    """Returns the steps that hook the rows, or raises ImportError and names each that fails."""
    steps: list[Step] = []
    faults: dict[str, Exception] = {}
    later: dict[str, list[_Row]] = defaultdict(list)
    for target, prepare_row in rows:
        try:
            if target.module in sys.modules:
                steps.append(prepare_row(target))
            else:
                target.check_source()
                later[target.module].append((target, prepare_row))
        except Exception as error:
            faults[target.text] = error
    if faults:
        listing = "".join(f"\n    {text}: {error}" for text, error in faults.items())
        raise ImportError(
            f"torch_batchrules cannot hook these parts of torch {torch.__version__}:{listing}"
        ) from next(iter(faults.values()))
    for module, its_rows in later.items():
        install = functools.partial(_install, its_rows)
        steps.append(functools.partial(_imports.when_imported, module, install))
    return steps


def _install(rows: list[_Row]) -> None:
    for step in _prepare(rows):
        step()


def prepare() -> list[Step]:
    """Returns the steps that install every hook. Raises ImportError if one cannot be installed."""
    steps = _prepare(_rows())
    for module, callback in _hooks.AFTER_IMPORT:
        if module in sys.modules:
            # It may fail, so it cannot be one of the steps.
            callback()
        else:
            steps.append(functools.partial(_imports.when_imported, module, callback))
    return steps


def finish() -> None:
    """Imports and hooks the modules that are still waiting, so that any fault shows now."""
    for module in list(_imports.waiting):
        importlib.import_module(module)
