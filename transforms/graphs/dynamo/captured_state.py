"""Describes all that the methods of an autograd.Function read besides their arguments.

A compiled graph holds what those methods did when it was traced, so it is right only while what
they read is unchanged, and only if they change nothing themselves. This module follows each global,
closure variable and bound instance through the attributes and constant keys that the bytecode reads
from it. What it arrives at must be of a kind that is known not to change behind its description.
Anything else, such as an array, a property or a list that is appended to, is `Unknown`.

A list, set or dict is described by its contents. Once the code passes one on, the bytecode does not
show what becomes of it, so it is accepted only if none of the code can write into any container.
"""

import builtins
import dis
import enum
import functools
import inspect
import math
import operator
import sys
from collections.abc import Hashable, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import internals
from .. import compiler_internals

_LITERALS = (
    *(bool, int, float, complex, str, bytes, type(None), type(...), range, torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)

_METHODS = "forward", "setup_context", "backward", "vjp", "jvp", "vmap", "generate_vmap_rule"
_TRUSTED_PACKAGES = "torch", "math", "cmath", "_operator", "_functools", "itertools"
_PURE_BUILTINS = {
    *(abs, all, any, bool, callable, complex, dict, divmod, enumerate, filter, float, frozenset),
    *(getattr, hasattr, int, isinstance, issubclass, iter, len, list, map, max, min, next, pow),
    *(range, repr, reversed, round, set, slice, sorted, str, sum, tuple, type, zip),
}
_READING_METHODS = "count", "get", "index", "items", "keys", "values"
_CONTAINERS = list, tuple, set, frozenset, dict
#: The instructions, attribute names and functions by which code could change a container.
_WRITING_INSTRUCTIONS = "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"
_WRITING_OPERATORS = "+=", "-=", "*=", "&=", "|=", "^="
_WRITING_METHODS = {*dir(list), *dir(set), *dir(dict)} - {*_READING_METHODS, "copy"}
_WRITING_FUNCTIONS = (
    *(getattr, operator.attrgetter, operator.methodcaller, operator.setitem, operator.delitem),
    *(operator.iadd, operator.iconcat, operator.isub, operator.imul),
    *(operator.iand, operator.ior, operator.ixor),
)
#: Instructions that leave the stack alone, as far as the value that is being followed goes.
_PADDING = "EXTENDED_ARG", "NOP", "PUSH_NULL"

#: Each step is an attribute's name, or a subscript's key in a tuple of its own.
_Path = tuple[str | tuple[Hashable], ...]


class Unknown(Exception):
    """The code uses something whose changes a guard could miss. The message names it."""


class _Read(NamedTuple):
    """A load of a variable in bytecode, with the lookups after it, as in `config.rates[0]`."""

    #: "global", "cell" or "local"
    scope: str
    name: str
    path: _Path
    #: Whether the next instructions only look into the value, by `in`, iteration or a subscript.
    only_looks: bool


def _is_subscript(instruction: dis.Instruction) -> bool:
    is_binary = instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"
    return is_binary or instruction.opname == "BINARY_SUBSCR"


def _follow(rest: list[dis.Instruction]) -> tuple[_Path, bool]:
    """Returns the path and `only_looks` of a value, given the instructions after its load."""
    first, second = rest[0], rest[:2][-1]
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        path, only_looks = _follow(rest[1:])
        return (first.argval, *path), only_looks
    if first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_subscript(second):
        path, only_looks = _follow(rest[2:])
        return ((first.argval,), *path), only_looks
    if first.opname in ("CONTAINS_OP", "GET_ITER", "UNPACK_SEQUENCE"):
        return (), True
    # What is left is a subscript by a variable, as in `table[key]` or `table[self.key]`.
    key = first.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))
    after = next(x for x in [*rest[1:], first] if x.opname != "LOAD_ATTR")
    return (), key and isinstance(first.argval, str) and _is_subscript(after)


@functools.lru_cache(1024)
def _reads(code: CodeType, outer_cells: frozenset[str]) -> tuple[_Read, ...]:
    """Lists the loads of variables in the code, and in the functions that it defines."""
    found: list[_Read] = []
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _PADDING]
    for place, x in enumerate(instructions):
        is_outer = x.opname in ("STORE_DEREF", "DELETE_DEREF") and x.argval in outer_cells
        if is_outer or x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            raise Unknown(f"assigns to `{x.argval}`")
        if x.opname == "IMPORT_NAME" and not _is_in_trusted_package(x.argval):
            raise Unknown(f"imports `{x.argval}`")
        if x.argval in ("_forward_cls", "__globals__", "__closure__"):
            raise Unknown(f"reads `{x.argval}`")
        scope = {"LOAD_GLOBAL": "global", "LOAD_DEREF": "cell"}.get(x.opname, "local")
        if scope != "local" or "LOAD_FAST" in x.opname:
            # From Python 3.13 one instruction may handle two locals.
            *earlier, name = x.argval if isinstance(x.argval, tuple) else [x.argval]
            found += [_Read(scope, other, (), False) for other in earlier]
            found.append(_Read(scope, name, *_follow(instructions[place + 1 :])))
    for constant in code.co_consts:
        found += _reads(constant, outer_cells) if isinstance(constant, CodeType) else ()
    return tuple(found)


@functools.lru_cache(1024)
def _may_write_into_containers(code: CodeType) -> bool:
    """Returns whether the code, or a function that it defines, could change a list."""
    return (
        not _WRITING_METHODS.isdisjoint(code.co_names)
        or any(
            x.opname in _WRITING_INSTRUCTIONS
            or x.opname.startswith("INPLACE_")
            or (x.opname == "BINARY_OP" and x.argrepr in _WRITING_OPERATORS)
            for x in dis.get_instructions(code)
        )
        or any(_may_write_into_containers(x) for x in code.co_consts if isinstance(x, CodeType))
    )


def _is_in_trusted_package(module: object) -> bool:
    return str(module).partition(".")[0] in _TRUSTED_PACKAGES


def _is_pure(value: object) -> bool:
    """Returns whether it is a library's own function or class, whose effects the trace records."""
    if compiler_internals.is_operator(value) or value is torch or value is math:
        return True
    # TorchScript has copied into a function all that it reads.
    if isinstance(value, torch.ScriptFunction):
        return True
    if isinstance(value, getattr(sys.modules.get("numpy"), "ufunc", ())):
        return True
    if isinstance(value, type) and issubclass(value, Exception):
        return True
    if not isinstance(value, type | BuiltinFunctionType):
        return False
    return value in _PURE_BUILTINS or _is_in_trusted_package(value.__module__)


def _attribute(owner: object, name: str) -> object:
    """Reads an attribute without running any code of the user's."""
    if isinstance(owner, ModuleType | internals.OpOverloadPacket | enum.Enum | enum.EnumType):
        return getattr(owner, name)
    if isinstance(type(owner).__getattribute__, FunctionType):
        raise AttributeError(name)
    if isinstance(owner, torch.nn.Module):
        for table_of in internals.parameters_of, internals.buffers_of, internals.children_of:
            if name in table_of(owner):
                return table_of(owner)[name]
    found = inspect.getattr_static(owner, name)
    binds = FunctionType, staticmethod, classmethod, MemberDescriptorType
    # A type that is written in C, as threading.local is, may keep the real value elsewhere.
    if not hasattr(type(found), "__get__"):
        return getattr(owner, name)
    is_field = isinstance(owner, tuple) and name in getattr(owner, "_fields", ())
    return getattr(owner, name) if is_field or isinstance(found, binds) else found


def _function_class(value: object) -> type | None:
    """Returns the autograd.Function whose `apply` the value is, or None."""
    if not isinstance(value, MethodType | BuiltinFunctionType) or value.__name__ != "apply":
        return None
    owner = value.__self__
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


class Description:
    """Holds in `text` what a Function would read at this moment, or raises Unknown."""

    def __init__(self, function: type) -> None:
        #: The objects that are described by their id, which must therefore stay alive.
        self.objects: dict[int, object] = {}
        #: The lists, sets and dicts that the code passes on, each as an error would name it.
        self._passed_on: dict[int, str] = {}
        self._may_write = False
        self.text = " ".join(self._of_class(function))
        if self._passed_on and self._may_write:
            raise Unknown(f"uses {next(iter(self._passed_on.values()))}")

    @property
    def has_tensors(self) -> bool:
        return any(isinstance(x, Tensor) for x in self.objects.values())

    def _identity(self, value: object) -> str:
        self.objects[id(value)] = value
        return f"@{id(value)}"

    def _of_class(self, function: type) -> Iterator[str]:
        is_new = id(function) not in self.objects
        yield self._identity(function)
        for name in (*_METHODS, "apply") if is_new else ():
            method = getattr(function, name)
            if name != "apply" or isinstance(method, MethodType):
                code = getattr(method, "__func__", method)
                yield from self._of_value(code if name == "apply" else method, name)

    def _of_value(self, value: Any, label: str, only_looks: bool = False) -> Iterator[str]:
        """Describes a value that the code may pass anywhere, unless it `only_looks` into it."""
        is_frozen = type(value) in (tuple, frozenset) or hasattr(type(value), "_fields")
        if type(value) in _LITERALS or isinstance(value, float):
            yield repr(value)
        elif id(value) in self._passed_on:
            # Its contents are in the description already, and it might contain itself.
            yield f"#{list(self._passed_on).index(id(value))}"
        elif type(value) in _CONTAINERS or (is_frozen and isinstance(value, tuple)):
            if not (is_frozen or only_looks):
                self._passed_on[id(value)] = f"`{label}`, of type {type(value).__name__}"
            yield f"{self._identity(type(value))}[{len(value)}]"
            for item in value.items() if isinstance(value, dict) else value:
                yield from self._of_value(item, label)
        elif isinstance(value, slice):
            yield from self._of_value((value.start, value.stop, value.step), label)
        elif type(value) is functools.partial:
            yield from self._of_value((value.func, value.args, *value.keywords.items()), label)
        elif function := _function_class(value):
            yield from self._of_class(function)
        elif isinstance(value, FunctionType):
            yield from self._of_function(value, None)
        elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            yield from self._of_function(value.__func__, value.__self__)
        elif isinstance(value, Tensor | enum.Enum) or _is_pure(value):
            self._may_write |= any(value is writer for writer in _WRITING_FUNCTIONS)
            yield self._identity(value)
        else:
            raise Unknown(f"uses `{label}`, of type {type(value).__name__}")

    def _of_function(self, function: FunctionType, instance: object) -> Iterator[str]:
        """Describes a Python function by its code and all that it reads. `instance` is its self."""
        code, key = function.__code__, hash((id(function), id(instance)))
        yield self._identity(code)
        if key in self.objects:
            return
        self.objects[key] = function, instance
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        module = function.__globals__.get("__name__")
        if _is_in_trusted_package(module):
            if instance is not None and not isinstance(instance, type):
                raise Unknown(f"calls a method of a {type(instance).__name__}")
            # A function that torch has made, as once_differentiable does, may hold the user's.
            if hasattr(function, "__wrapped__"):
                yield from self._of_value(function.__wrapped__, function.__name__)
            elif code.co_flags & inspect.CO_NESTED:
                held = tuple(cell.cell_contents for cell in cells.values())
                yield from self._of_value(held, function.__name__)
            return
        if any(not name.startswith("__") for name in vars(function)):
            raise Unknown(f"calls `{function.__name__}`, which has attributes of its own")
        self._may_write |= _may_write_into_containers(code)
        defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).items())
        yield from self._of_value((defaults, *vars(function).items()), function.__name__)
        for read in _reads(code, frozenset(cells)):
            try:
                if read.scope == "global":
                    names = function.__globals__
                    value = names[read.name] if read.name in names else vars(builtins)[read.name]
                elif read.scope == "cell" and read.name in cells:
                    value = cells[read.name].cell_contents
                elif instance is not None and (read.name,) == code.co_varnames[:1]:
                    value = instance
                else:
                    continue
                yield from self._of_read(value, read)
            except (AttributeError, LookupError, TypeError, ValueError):
                raise Unknown(f"uses `{read.name}` in a way that cannot be followed") from None

    def _of_read(self, value: Any, read: _Read) -> Iterator[str]:
        """Follows the path of a read from the variable's value, and describes where it ends."""
        label, only_looks = read.name, read.only_looks
        for step in read.path:
            if type(value) in _LITERALS or isinstance(value, Tensor):
                break
            if isinstance(step, tuple):
                if type(value) not in _CONTAINERS and not isinstance(value, tuple):
                    only_looks = False
                    break
                value, label = value[step[0]], f"{label}[{step[0]!r}]"
            elif type(value) in _CONTAINERS:
                only_looks = step in _READING_METHODS
                break
            elif step == "apply" and _function_class(value.apply):
                value = value.apply
            else:
                value, label = _attribute(value, step), f"{label}.{step}"
        yield from self._of_value(value, label, only_looks)
