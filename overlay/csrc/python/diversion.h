#pragma once

#include <Python.h>

// Diverts torch's C functions, methods and attributes to Python handlers while a transform runs.
// Each stays the object that it was, since Dynamo and other libraries know it by identity. Outside
// a transform the only cost is one test of a thread-local flag.
//
// Every function checks the Python type of its target before it reads a field, and raises TypeError
// without changing anything if that is wrong. torch_batchrules/_C.pyi describes the arguments.

namespace torch_batchrules {

PyObject* undiverted_copy(PyObject* module, PyObject* target);
PyObject* divert_function(PyObject* module, PyObject* args);
PyObject* divert_method(PyObject* module, PyObject* args);
PyObject* divert_attribute(PyObject* module, PyObject* args);
PyObject* divert_indexing(PyObject* module, PyObject* args);

} // namespace torch_batchrules
