"""Hooks that leave a function the object that it was.

torch's compilers know many functions by identity, and libraries keep bound methods such as
`Function.apply`. So these are changed from within, and not replaced.
"""

import ctypes
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]
#: Gets stock's function, and then the arguments of a call.
Handler = Callable[..., Any]

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_WITH_KEYWORDS, _WITHOUT_ARGUMENTS, _SETTER, _GET_ITEM, _SET_ITEM = range(5)
_METH_NOARGS, _METH_WITH_KEYWORDS, _METH_CLASS = 4, 3, 16
#: What C now points to.
_kept: list[object] = []


def _switch(cells: int) -> types.CodeType:
    """A function keeps its closure, so its new code must name as many cells."""
    names = "".join(f"cell{i}, " for i in range(cells))
    make = f"lambda {names}: lambda *args, _when, _stock, _hook, **kwargs: "
    body = f"(_hook if _when() else _stock)(*args, **kwargs) if True else ({names})"
    code: types.CodeType = eval(make + body)(*range(cells)).__code__
    return code


def divert_function(
    function: Any,
    make_hook: Callable[[Function], Function],
    when: Callable[[], bool] = torch._C._are_functorch_transforms_active,
) -> None:
    """Calls go to make_hook(a copy of the function) while `when()` is true."""
    code = function.__code__
    stock = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    stock.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(stock, function)
    del stock.__wrapped__  # type: ignore[attr-defined]
    vars(stock).update(vars(function))
    function.__kwdefaults__ = {"_when": when, "_stock": stock, "_hook": make_hook(stock)}
    function.__defaults__, function.__wrapped__ = None, stock
    function.__prepare_scriptable__ = lambda: stock
    # The compiler skips or follows a function by its file.
    function.__code__ = _switch(len(code.co_freevars)).replace(
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
        co_name=code.co_name,
    )


class _Method(ctypes.Structure):
    _fields_ = (
        *(("name", ctypes.c_char_p), ("call", ctypes.c_void_p)),
        *(("flags", ctypes.c_int), ("doc", ctypes.c_char_p)),
    )


class _Attribute(ctypes.Structure):
    _fields_ = (
        *(("name", ctypes.c_char_p), ("get", ctypes.c_void_p), ("set", ctypes.c_void_p)),
        *(("doc", ctypes.c_char_p), ("closure", ctypes.c_void_p)),
    )


def _definition(descriptor: Any, kind: Any, maker: str) -> tuple[Any, Any]:
    """The descriptor's own definition in C, and a new descriptor that keeps what that says now."""
    # In both kinds it follows the object's header, its class, its name and its qualified name.
    field = ctypes.POINTER(kind).from_address(id(descriptor) + object.__basicsize__ + 3 * _POINTER)
    if field.contents.name != descriptor.__name__.encode():
        raise AttributeError(descriptor)
    _kept.append(copy := kind.from_buffer_copy(field.contents))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    return field.contents, make((maker, ctypes.pythonapi))(
        descriptor.__objclass__, ctypes.addressof(copy)
    )


def _stand_in(library: ctypes.CDLL, kind: int, stock: int, hook: Function) -> int:
    names = "PyMethod_New PyObject_Call PyObject_CallFunctionObjArgs Py_DecRef"
    names += " PyObject_IsInstance PyTuple_Size PyTuple_GetItem"
    functions = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in names.split()]
    objects = tuple, torch._C.TensorBase, NotImplemented
    make = library.torch_batchrules_stand_in
    make.restype = ctypes.c_void_p
    _kept.append(hook)
    table = (ctypes.c_void_p * (len(functions) + len(objects)))(*functions, *map(id, objects))
    if not (address := make(table, kind, ctypes.c_void_p(stock), ctypes.py_object(hook))):
        raise AttributeError(hook)
    return int(address)


def divert_method(
    library: ctypes.CDLL, method: Any, make_hook: Callable[[Function], Function]
) -> None:
    """The same for a method or a class method that is written in C, under transforms."""
    is_of_class = isinstance(method, types.ClassMethodDescriptorType)
    maker = "PyDescr_NewClassMethod" if is_of_class else "PyDescr_NewMethod"
    definition, stock = _definition(method, _Method, maker)
    kinds = {_METH_NOARGS: _WITHOUT_ARGUMENTS, _METH_WITH_KEYWORDS: _WITH_KEYWORDS}
    if (flags := definition.flags & ~_METH_CLASS) not in kinds:
        raise AttributeError(method)
    definition.call = _stand_in(library, kinds[flags], definition.call, make_hook(stock))


def divert_attribute(library: ctypes.CDLL, attribute: Any, get: Handler, set: Handler) -> None:
    definition, stock = _definition(attribute, _Attribute, "PyDescr_NewGetSet")
    getter, setter = functools.partial(get, stock.__get__), functools.partial(set, stock.__set__)
    definition.get = _stand_in(library, _WITHOUT_ARGUMENTS, definition.get, getter)
    definition.set = _stand_in(library, _SETTER, definition.set, setter)


def divert_indexing(library: ctypes.CDLL, method: Any, handler: Function) -> None:
    """For Tensor's __getitem__ and __setitem__. The handler may return NotImplemented."""
    name, slots = method.__name__, {"__getitem__": (_GET_ITEM, 5), "__setitem__": (_SET_ITEM, 3)}
    kind, slot = slots[name]
    # After the fields that all descriptors have come its slot's description, and its function.
    field = ctypes.c_void_p.from_address(id(method) + object.__basicsize__ + 4 * _POINTER)
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    stock = get_slot(("PyType_GetSlot", ctypes.pythonapi))(method.__objclass__, slot)
    if field.value != stock:
        raise AttributeError(method)
    field.value = _stand_in(library, kind, stock, handler)
    # That makes Python fill in the slots of Tensor and its subclasses anew. Deleting an item has
    # the slot of setting one, and both must name the same function.
    if kind == _SET_ITEM:
        deleting = id(vars(method.__objclass__)["__delitem__"]) - id(method)
        ctypes.c_void_p.from_address(ctypes.addressof(field) + deleting).value = field.value
    setattr(torch.Tensor, name, method)
    delattr(torch.Tensor, name)
