// The extension module torch_batchrules._C. Its stub, _C.pyi, documents each function.

#include <Python.h>

#include <cstring>

#include "diversion.h"
#include "entry_points.h"

// From libtorch_python. Its own header would pull in pybind11 and most of autograd.
namespace torch::autograd {
void registerCppFunction(const std::type_info& type, PyTypeObject* python_type);
}

namespace torch_batchrules {
namespace {

PyObject* register_kernels(PyObject* /*module*/, PyObject* args) {
  const char* overrides = nullptr;
  if (!PyArg_ParseTuple(args, "s", &overrides)) {
    return nullptr;
  }
  return PyUnicode_FromString(torch_batchrules_activate(overrides));
}

PyObject* has_cuda_kernels(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyBool_FromLong(torch_batchrules_has_cuda_kernels());
}

// torch's node types are static, so a class that was defined in Python cannot pass for one.
bool is_node_type(PyObject* object, const char* name) {
  if (!PyType_Check(object)) {
    return false;
  }
  auto* type = reinterpret_cast<PyTypeObject*>(object);
  return !PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) && std::strcmp(type->tp_name, name) == 0;
}

PyObject* adopt_node_types(PyObject* /*module*/, PyObject* stock_types) {
  using torch::autograd::generated::overlay::torch_batchrules_derived_nodes;
  for (const auto* node = torch_batchrules_derived_nodes(); node->name; ++node) {
    PyObject* type = PyObject_GetAttrString(stock_types, node->name);
    if (!type) {
      return nullptr;
    }
    const bool fits = is_node_type(type, node->name);
    if (fits) {
      torch::autograd::registerCppFunction(*node->type, reinterpret_cast<PyTypeObject*>(type));
    }
    Py_DECREF(type);
    if (!fits) {
      return PyErr_Format(PyExc_TypeError, "%s is not torch's type of that node", node->name);
    }
  }
  Py_RETURN_NONE;
}

PyMethodDef module_functions[] = {
    {"adopt_node_types", adopt_node_types, METH_O, nullptr},
    {"divert_attribute", divert_attribute, METH_VARARGS, nullptr},
    {"divert_function", divert_function, METH_VARARGS, nullptr},
    {"divert_indexing", divert_indexing, METH_VARARGS, nullptr},
    {"divert_method", divert_method, METH_VARARGS, nullptr},
    {"has_cuda_kernels", has_cuda_kernels, METH_NOARGS, nullptr},
    {"register_kernels", register_kernels, METH_VARARGS, nullptr},
    {"undiverted_copy", undiverted_copy, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "torch_batchrules._C", nullptr, -1, module_functions};

} // namespace
} // namespace torch_batchrules

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&torch_batchrules::definition);
#ifdef Py_GIL_DISABLED
  // The module's state is written only during the import of the package.
  if (module) {
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
  }
#endif
  return module;
}
