#include "diversion.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

// Nothing here is ever freed: torch's objects point to it until the process ends.

namespace torch_batchrules {
namespace {

struct Release {
  void operator()(PyObject* object) const {
    Py_DECREF(object);
  }
};
using Reference = std::unique_ptr<PyObject, Release>;

// Python stores every kind of method as a PyCFunction, and tells the kinds apart by flags.
template <typename To, typename From>
To cast_function(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

bool is_transform_running() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

bool is_sequence(PyObject* object) {
  return PyList_Check(object) || PyTuple_Check(object);
}

PyObject* refuse(PyObject* target) {
  return PyErr_Format(PyExc_TypeError, "%R is not of a kind that can be diverted", target);
}

// Built-in functions, such as torch.tensor.
//
// The hash of such a function is made from its C function pointer, and torch keeps them in sets. So
// that pointer must stay. Python prefers the object's vectorcall field, which is changed instead.

struct Function {
  PyObject* target;
  PyObject* stock;
  PyObject* handler;
  bool only_sequences;
};

std::vector<Function>& functions = *new std::vector<Function>();

// The interpreter calls the pointer directly if a function has any other calling convention.
bool is_function(PyObject* target) {
  return PyCFunction_CheckExact(target) && (PyCFunction_GET_FLAGS(target) & METH_VARARGS);
}

PyObject* copy_function(PyObject* target) {
  auto* function = reinterpret_cast<PyCFunctionObject*>(target);
  return PyCFunction_NewEx(function->m_ml, function->m_self, function->m_module);
}

PyObject* call_function(PyObject* target, PyObject* const* args, size_t flags, PyObject* keywords) {
  const Function& function = *std::find_if(
      functions.begin(), functions.end(), [&](const Function& f) { return f.target == target; });
  bool is_diverted = is_transform_running();
  if (is_diverted && function.only_sequences) {
    // The data is the first argument, or any of the keyword arguments if there is no other.
    const Py_ssize_t named = keywords ? PyTuple_GET_SIZE(keywords) : 0;
    is_diverted = std::any_of(args, args + (PyVectorcall_NARGS(flags) ? 1 : named), is_sequence);
  }
  return PyObject_Vectorcall(
      is_diverted ? function.handler : function.stock, args, flags, keywords);
}

// Methods and class methods, such as Tensor.numpy.
//
// Their shared definition is changed, so that a method that was bound earlier is diverted too.
// Python does not tell a C function which method it stands for, so each gets one of its own.

struct Method {
  PyCFunction stock;
  PyObject* handler;
  bool only_sequences;
};

constexpr size_t kMostMethods = 64;
std::array<Method, kMostMethods> methods;
size_t method_count = 0;

// Returns null for any other object, and for a calling convention that torch does not use.
PyMethodDef* method_definition(PyObject* target) {
  if (!Py_IS_TYPE(target, &PyMethodDescr_Type) && !Py_IS_TYPE(target, &PyClassMethodDescr_Type)) {
    return nullptr;
  }
  PyMethodDef* definition = reinterpret_cast<PyMethodDescrObject*>(target)->d_method;
  const int convention = definition->ml_flags & ~METH_CLASS;
  const bool is_known = convention == METH_NOARGS || convention == (METH_VARARGS | METH_KEYWORDS);
  return is_known ? definition : nullptr;
}

bool is_given_a_sequence(PyObject* args, PyObject* kwargs) {
  if (PyTuple_GET_SIZE(args) > 0) {
    return is_sequence(PyTuple_GET_ITEM(args, 0));
  }
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; kwargs && PyDict_Next(kwargs, &position, nullptr, &value);) {
    if (is_sequence(value)) {
      return true;
    }
  }
  return false;
}

template <size_t kIndex>
PyObject* call_method(PyObject* self, PyObject* args, PyObject* kwargs) {
  const Method& method = methods[kIndex];
  if (!is_transform_running() || (method.only_sequences && !is_given_a_sequence(args, kwargs))) {
    return cast_function<PyCFunctionWithKeywords>(method.stock)(self, args, kwargs);
  }
  const Reference bound(PyMethod_New(method.handler, self));
  return bound ? PyObject_Call(bound.get(), args, kwargs) : nullptr;
}

template <size_t kIndex>
PyObject* call_method_without_arguments(PyObject* self, PyObject* unused) {
  const Method& method = methods[kIndex];
  return is_transform_running() ? PyObject_CallOneArg(method.handler, self)
                                : method.stock(self, unused);
}

template <size_t... kIndex>
PyCFunction method_entry(size_t index, bool has_arguments, std::index_sequence<kIndex...>) {
  constexpr PyCFunctionWithKeywords with[] = {call_method<kIndex>...};
  constexpr PyCFunction without[] = {call_method_without_arguments<kIndex>...};
  return has_arguments ? cast_function<PyCFunction>(with[index]) : without[index];
}

// Attributes, such as Tensor.data. Python hands a getter its definition's closure, which is this.

struct Attribute {
  PyGetSetDef stock;
  PyObject* get;
  PyObject* set;
};

// Returns null for any other object, and for an attribute that cannot be both read and set.
PyGetSetDef* attribute_definition(PyObject* target) {
  if (!Py_IS_TYPE(target, &PyGetSetDescr_Type)) {
    return nullptr;
  }
  PyGetSetDef* definition = reinterpret_cast<PyGetSetDescrObject*>(target)->d_getset;
  return definition->get && definition->set ? definition : nullptr;
}

PyObject* get_attribute(PyObject* self, void* closure) {
  const auto& attribute = *static_cast<Attribute*>(closure);
  return is_transform_running() ? PyObject_CallOneArg(attribute.get, self)
                                : attribute.stock.get(self, attribute.stock.closure);
}

// A null value means `del`, which is left to stock.
int set_attribute(PyObject* self, PyObject* value, void* closure) {
  const auto& attribute = *static_cast<Attribute*>(closure);
  if (!value || !is_transform_running()) {
    return attribute.stock.set(self, value, attribute.stock.closure);
  }
  return Reference(PyObject_CallFunctionObjArgs(attribute.set, self, value, nullptr)) ? 0 : -1;
}

// Indexing. It is frequent, so a handler sees only an index with a tensor in it.

struct Indexing {
  PyTypeObject* tensor_type;
  binaryfunc stock_get;
  objobjargproc stock_set;
  PyObject* get;
  PyObject* set;
} indexing;

bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, indexing.tensor_type);
}

bool is_tensor_or_slice_of_one(PyObject* entry) {
  if (!PySlice_Check(entry)) {
    return is_tensor(entry);
  }
  const auto* slice = reinterpret_cast<PySliceObject*>(entry);
  return is_tensor(slice->start) || is_tensor(slice->stop);
}

bool is_diverted_index(PyObject* index) {
  if (!is_transform_running()) {
    return false;
  }
  if (!PyTuple_Check(index)) {
    return is_tensor_or_slice_of_one(index);
  }
  PyObject** entries = PySequence_Fast_ITEMS(index);
  return std::any_of(entries, entries + PyTuple_GET_SIZE(index), is_tensor_or_slice_of_one);
}

PyObject* get_item(PyObject* self, PyObject* index) {
  if (is_diverted_index(index)) {
    Reference result(PyObject_CallFunctionObjArgs(indexing.get, self, index, nullptr));
    if (result.get() != Py_NotImplemented) {
      return result.release();
    }
  }
  return indexing.stock_get(self, index);
}

int set_item(PyObject* self, PyObject* index, PyObject* value) {
  if (value && is_diverted_index(index)) {
    const Reference result(PyObject_CallFunctionObjArgs(indexing.set, self, index, value, nullptr));
    if (result.get() != Py_NotImplemented) {
      return result ? 0 : -1;
    }
  }
  return indexing.stock_set(self, index, value);
}

// Returns the type's own slot wrapper of that name, or null unless it calls `function`.
PyWrapperDescrObject* slot_wrapper(PyTypeObject* type, const char* name, void* function) {
  PyObject* found = type->tp_dict ? PyDict_GetItemString(type->tp_dict, name) : nullptr;
  if (!found || !Py_IS_TYPE(found, &PyWrapperDescr_Type)) {
    return nullptr;
  }
  auto* wrapper = reinterpret_cast<PyWrapperDescrObject*>(found);
  return wrapper->d_wrapped == function ? wrapper : nullptr;
}

// The wrappers are what `Tensor.__getitem__` calls, and what a new subclass takes its slots from.
// Setting and deleting an item share one slot.
struct IndexingWrappers {
  PyWrapperDescrObject *get = nullptr, *set = nullptr, *del = nullptr;

  explicit IndexingWrappers(PyObject* target) {
    if (!Py_IS_TYPE(target, &PyWrapperDescr_Type)) {
      return;
    }
    PyTypeObject* type = PyDescr_TYPE(target);
    if (const PyMappingMethods* slots = type->tp_as_mapping) {
      get = slot_wrapper(type, "__getitem__", reinterpret_cast<void*>(slots->mp_subscript));
      set = slot_wrapper(type, "__setitem__", reinterpret_cast<void*>(slots->mp_ass_subscript));
      del = slot_wrapper(type, "__delitem__", reinterpret_cast<void*>(slots->mp_ass_subscript));
    }
  }

  bool include(const void* target) const {
    return get && set && del && (target == get || target == set);
  }
};

// Each subclass has its own copy of the slot. One that overrides indexing in Python has another
// function there, which it keeps.
template <typename Slot>
bool replace_slot(PyTypeObject* type, Slot PyMappingMethods::* slot, Slot stock, Slot ours) {
  if (type->tp_as_mapping && type->tp_as_mapping->*slot == stock) {
    type->tp_as_mapping->*slot = ours;
  }
  auto* type_of_types = reinterpret_cast<PyObject*>(&PyType_Type);
  const Reference subclasses(PyObject_CallMethod(type_of_types, "__subclasses__", "O", type));
  if (!subclasses) {
    return false;
  }
  // type.__subclasses__ cannot be overridden, and returns a list of types.
  PyObject** items = PySequence_Fast_ITEMS(subclasses.get());
  return std::all_of(items, items + PyList_GET_SIZE(subclasses.get()), [&](PyObject* subclass) {
    return replace_slot(reinterpret_cast<PyTypeObject*>(subclass), slot, stock, ours);
  });
}

} // namespace

PyObject* undiverted_copy(PyObject* /*module*/, PyObject* target) {
  if (is_function(target)) {
    return copy_function(target);
  }
  if (const PyMethodDef* method = method_definition(target)) {
    const auto make = method->ml_flags & METH_CLASS ? PyDescr_NewClassMethod : PyDescr_NewMethod;
    return make(PyDescr_TYPE(target), new PyMethodDef(*method));
  }
  if (const PyGetSetDef* attribute = attribute_definition(target)) {
    return PyDescr_NewGetSet(PyDescr_TYPE(target), new PyGetSetDef(*attribute));
  }
  if (IndexingWrappers(target).include(target)) {
    const auto* wrapper = reinterpret_cast<PyWrapperDescrObject*>(target);
    return PyDescr_NewWrapper(PyDescr_TYPE(target), wrapper->d_base, wrapper->d_wrapped);
  }
  return refuse(target);
}

PyObject* divert_function(PyObject* /*module*/, PyObject* args) {
  PyObject *target = nullptr, *handler = nullptr;
  int only_sequences = 0;
  if (!PyArg_ParseTuple(args, "OOp", &target, &handler, &only_sequences)) {
    return nullptr;
  }
  PyObject* stock = is_function(target) ? copy_function(target) : refuse(target);
  if (!stock) {
    return nullptr;
  }
  functions.push_back({Py_NewRef(target), stock, Py_NewRef(handler), only_sequences != 0});
  reinterpret_cast<PyCFunctionObject*>(target)->vectorcall = call_function;
  Py_RETURN_NONE;
}

PyObject* divert_method(PyObject* /*module*/, PyObject* args) {
  PyObject *target = nullptr, *handler = nullptr;
  int only_sequences = 0;
  if (!PyArg_ParseTuple(args, "OOp", &target, &handler, &only_sequences)) {
    return nullptr;
  }
  PyMethodDef* definition = method_definition(target);
  if (!definition) {
    return refuse(target);
  }
  if (method_count == kMostMethods) {
    return PyErr_Format(PyExc_RuntimeError, "at most %zu methods can be diverted", kMostMethods);
  }
  methods[method_count] = {definition->ml_meth, Py_NewRef(handler), only_sequences != 0};
  definition->ml_meth = method_entry(
      method_count++, definition->ml_flags & METH_VARARGS,
      std::make_index_sequence<kMostMethods>());
  Py_RETURN_NONE;
}

PyObject* divert_attribute(PyObject* /*module*/, PyObject* args) {
  PyObject *target = nullptr, *get = nullptr, *set = nullptr;
  if (!PyArg_ParseTuple(args, "OOO", &target, &get, &set)) {
    return nullptr;
  }
  PyGetSetDef* definition = attribute_definition(target);
  if (!definition) {
    return refuse(target);
  }
  definition->closure = new Attribute{*definition, Py_NewRef(get), Py_NewRef(set)};
  definition->get = get_attribute;
  definition->set = set_attribute;
  Py_RETURN_NONE;
}

PyObject* divert_indexing(PyObject* /*module*/, PyObject* args) {
  PyObject *target = nullptr, *handler = nullptr;
  if (!PyArg_ParseTuple(args, "OO", &target, &handler)) {
    return nullptr;
  }
  const IndexingWrappers wrappers(target);
  if (!wrappers.include(target)) {
    return refuse(target);
  }
  PyTypeObject* type = PyDescr_TYPE(target);
  const bool is_get = target == reinterpret_cast<PyObject*>(wrappers.get);
  PyObject*& stored_handler = is_get ? indexing.get : indexing.set;
  if (stored_handler || (indexing.tensor_type && indexing.tensor_type != type)) {
    return PyErr_Format(PyExc_RuntimeError, "indexing can be diverted once, and for one type");
  }
  stored_handler = Py_NewRef(handler);
  indexing.tensor_type = type;
  bool is_done = false;
  if (is_get) {
    indexing.stock_get = type->tp_as_mapping->mp_subscript;
    wrappers.get->d_wrapped = reinterpret_cast<void*>(get_item);
    is_done = replace_slot(type, &PyMappingMethods::mp_subscript, indexing.stock_get, get_item);
  } else {
    indexing.stock_set = type->tp_as_mapping->mp_ass_subscript;
    wrappers.set->d_wrapped = wrappers.del->d_wrapped = reinterpret_cast<void*>(set_item);
    is_done = replace_slot(type, &PyMappingMethods::mp_ass_subscript, indexing.stock_set, set_item);
  }
  return is_done ? Py_NewRef(Py_None) : nullptr;
}

} // namespace torch_batchrules
