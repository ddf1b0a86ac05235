"""Gives each autograd node that derives from one of stock's the Python type of that one."""

import ctypes
import itertools
from pathlib import Path

import torch

# torch::autograd::registerCppFunction(const std::type_info&, PyTypeObject*)
_REGISTER = "_ZN5torch8autograd19registerCppFunctionERKSt9type_infoP11_typeobject"


class _DerivedNode(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("type", ctypes.c_void_p))


def adopt_stock_types(library: ctypes.CDLL) -> None:
    # PyDLL keeps the interpreter's lock during a call.
    bindings = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib/libtorch_python.so"))
    register = bindings[_REGISTER]
    register.argtypes, register.restype = (ctypes.c_void_p, ctypes.py_object), None
    library.torch_batchrules_derived_nodes.restype = ctypes.POINTER(_DerivedNode)
    nodes = library.torch_batchrules_derived_nodes()
    for node in itertools.takewhile(lambda n: n.name, (nodes[i] for i in itertools.count())):
        register(node.type, getattr(torch._C._functions, node.name.decode()))
