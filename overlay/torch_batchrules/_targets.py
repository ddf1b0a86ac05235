"""Finds the functions of torch that the tables of `_hooks.py` name, as "module:Class.function"."""

import functools
import gc
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)

import torch

#: A search below another library's wrappers gives up after looking at this many objects.
_MOST_OBJECTS = 2000
#: Where autocast and no_grad make their wrappers, which other libraries put around torch's code.
_PUBLIC_DECORATORS = "torch.amp.autocast_mode", "torch.utils._contextlib"


def _is_torchs(value: object) -> bool:
    """Asks the function's globals, since functools.wraps copies `__module__`."""
    if type(value) is not FunctionType:
        return False
    module = str(value.__globals__.get("__name__"))
    return module.partition(".")[0] == "torch" and module not in _PUBLIC_DECORATORS


def _held_by(wrapper: object) -> Iterator[object]:
    """Yields the objects through which a wrapper could reach the function that it calls."""
    if type(wrapper) is FunctionType:
        yield from vars(wrapper).values()
        for cell in wrapper.__closure__ or ():
            yield from gc.get_referents(cell)
        yield from (wrapper.__defaults__, wrapper.__kwdefaults__)
        yield from map(wrapper.__globals__.get, wrapper.__code__.co_names)
    elif not issubclass(type(wrapper), type | ModuleType | torch.Tensor):
        # Unlike get_referrers, this also works on objects that gc.freeze() has hidden.
        yield from gc.get_referents(wrapper)


class Target:
    def __init__(self, text: str) -> None:
        self.text = text
        self.module, _, self.path = text.partition(":")
        self.class_name, _, self.name = self.path.rpartition(".")

    @property
    def owner(self) -> object:
        """The module or the class of which the target is an attribute."""
        return pkgutil.resolve_name(f"{self.module}:{self.class_name}")

    @property
    def value(self) -> object:
        """What the owner holds now, which another library may have put there."""
        try:
            return inspect.getattr_static(self.owner, self.name)
        except AttributeError:
            raise AttributeError("this torch has no such name") from None

    def check_source(self) -> None:
        """Looks for the target in its module's file, for a module that is slow to import."""
        # A frozen application ships no sources.
        if not torch.__file__.endswith(".py") or not Path(torch.__file__).exists():
            return
        stem = Path(torch.__file__).parents[1].joinpath(*self.module.split("."))
        source = (stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")).read_bytes()
        for kind, name in (("class", self.class_name), ("def", self.name)):
            if name and not any(f"{kind} {name}{end}".encode() in source for end in "(:["):
                raise AttributeError("this torch has no such name")

    def written_in_c(self) -> object | None:
        """Returns torch's own object if that is written in C, whatever has been put over it."""
        if self.owner is torch.Tensor and not self.written_in_python():
            return vars(torch._C.TensorBase).get(self.name)
        if self.owner is torch:
            return getattr(torch._C._VariableFunctions, self.name, None)
        if self.owner is torch.autograd.Function and not self.written_in_python():
            return vars(torch._C._FunctionBase).get(self.name)
        return None

    def written_in_python(self) -> FunctionType | None:
        """Returns torch's own function, even if other libraries have wrapped it.

        Hooking that one keeps their wrappers outermost, where they see each call as they did.
        """
        queue, seen = [self.value], set[int]()
        for value in queue:
            if self._is_original(value):
                return value  # type: ignore[return-value]
            # A cache, or a decorator of torch's, may answer a call without the function below.
            is_barrier = _is_torchs(value) or type(value) is functools._lru_cache_wrapper
            if not is_barrier and id(value) not in seen and len(queue) < _MOST_OBJECTS:
                seen.add(id(value))
                queue += _held_by(value)
        # The original may be under a new name, in a base class, or be put back later by mock.patch.
        functions = filter(_is_torchs, gc.get_objects() if self.is_foreign() else ())
        everywhere = (f for f in functions if f.__module__.startswith(self.module))
        return next(filter(self._is_original, [*vars(self.owner).values(), *everywhere]), None)

    def is_foreign(self) -> bool:
        """Whether another library has put an object of its own in the target's place."""
        value = getattr(self.value, "__func__", self.value)
        in_c = BuiltinFunctionType, MethodDescriptorType, ClassMethodDescriptorType
        others = GetSetDescriptorType, WrapperDescriptorType, functools._lru_cache_wrapper
        return not _is_torchs(value) and type(value) not in (*in_c, *others)

    def _is_original(self, value: object) -> bool:
        return _is_torchs(value) and getattr(value, "__qualname__", None) == self.path

    def replace(self, new: object) -> None:
        """Sets the attribute, and every global by which a module has imported its old value."""
        old = self.value
        setattr(self.owner, self.name, new)
        for module in () if self.class_name else list(sys.modules.values()):
            # Other kinds of module may be lazy, and would be loaded by a look.
            namespace = vars(module) if type(module) is ModuleType else {}
            namespace.update({name: new for name, value in namespace.items() if value is old})
