"""Gives each autograd node that derives from one of stock's the Python type of that one."""

import ctypes
import itertools

import torch

from ._releases import PYTHON_BINDINGS, REGISTER_NODE_TYPE


class _DerivedNode(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("type", ctypes.c_void_p))


def adopt_stock_types(library: ctypes.CDLL) -> None:
    # PyDLL keeps the interpreter's lock during a call.
    register = ctypes.PyDLL(str(PYTHON_BINDINGS))[REGISTER_NODE_TYPE]
    register.argtypes, register.restype = (ctypes.c_void_p, ctypes.py_object), None
    library.torch_batchrules_derived_nodes.restype = ctypes.POINTER(_DerivedNode)
    nodes = library.torch_batchrules_derived_nodes()
    for node in itertools.takewhile(lambda n: n.name, (nodes[i] for i in itertools.count())):
        register(node.type, getattr(torch._C._functions, node.name.decode()))
