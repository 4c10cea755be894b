// The Python extension that runs generated drivers and holds references. Compiled once for each torch and Python.
#include <Python.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/TensorBase.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include "api.h"
#include "python.h"
#include "threads.h"
#include "matmul.h"
#include "attention.h"
#include "call.h"
#include "held.h"
#include "steps.h"

namespace aotmod {

PyObject* run(PyObject* capsule, PyObject* inputs) {
  if (!PyList_CheckExact(inputs)) return PyErr_Format(PyExc_TypeError, "kernels take a list");
  try {
    PythonCall call(inputs);
    reinterpret_cast<void (*)(Call&)>(PyCapsule_GetPointer(capsule, nullptr))(call);
    return call.result();
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* method_of(PyObject* capsule, PyMethodDef& definition) { return PyCFunction_New(&definition, capsule); }

PyObject* bind_run(PyObject*, PyObject* address) {
  static PyMethodDef definition = {"kernels", run, METH_O, nullptr};
  PyObject* capsule = PyCapsule_New(PyLong_AsVoidPtr(address), nullptr, nullptr);
  PyObject* function = capsule ? method_of(capsule, definition) : nullptr;
  Py_XDECREF(capsule);
  return function;
}

Held& held(PyObject* capsule) { return *static_cast<Held*>(PyCapsule_GetPointer(capsule, nullptr)); }

// (steps, exported) -> (get, refresh, forget)
PyObject* hold(PyObject*, PyObject* const* args, Py_ssize_t) {
  using Args = PyObject* const*;
  auto get = +[](PyObject* capsule, Args args, Py_ssize_t) { return held(capsule).get(args[0], args[1]); };
  auto refresh = +[](PyObject* capsule, Args args, Py_ssize_t) { return held(capsule).refresh(args[0], args[1], args[2]); };
  auto forget = +[](PyObject* capsule, Args args, Py_ssize_t) { return held(capsule).forget(args[0]), Py_NewRef(Py_None); };
  static PyMethodDef methods[] = {{"get", PyCFunction(get), METH_FASTCALL, nullptr},
                                  {"refresh", PyCFunction(refresh), METH_FASTCALL, nullptr},
                                  {"forget", PyCFunction(forget), METH_FASTCALL, nullptr}};
  PyObject* capsule = PyCapsule_New(new Held(args[0], args[1]), nullptr, [](PyObject* capsule) { delete &held(capsule); });
  if (!capsule) return nullptr;
  PyObject* functions = Py_BuildValue("NNN", method_of(capsule, methods[0]), method_of(capsule, methods[1]), method_of(capsule, methods[2]));
  Py_DECREF(capsule);
  return functions;
}

// (calls, module, detours) -> calls.get(id(module)), or None if any detour is there and is not an empty dict.
// A detour is a dict, or the name of an attribute of the module's own.
PyObject* direct_call(PyObject*, PyObject* const* args, Py_ssize_t) {
  PyObject* state = PyObject_GenericGetDict(args[1], nullptr);
  if (!state) return nullptr;
  bool direct = true;
  for (Py_ssize_t i = 0; direct && i < PyTuple_GET_SIZE(args[2]); i++) {
    PyObject* detour = PyTuple_GET_ITEM(args[2], i);
    if (PyUnicode_CheckExact(detour)) detour = PyDict_GetItemWithError(state, detour);
    direct = !detour || (PyDict_Check(detour) && PyDict_GET_SIZE(detour) == 0);
  }
  Py_DECREF(state);
  PyObject* key = direct ? PyLong_FromVoidPtr(args[1]) : nullptr;
  PyObject* call = key ? PyDict_GetItemWithError(args[0], key) : nullptr;
  Py_XDECREF(key);
  return PyErr_Occurred() ? nullptr : Py_NewRef(call ? call : Py_None);
}

PyObject* impl_address(PyObject*, PyObject* tensor) {
  return PyLong_FromVoidPtr(reinterpret_cast<PythonTensor*>(tensor)->tensor.unsafeGetTensorImpl());
}

}  // namespace aotmod

PyMODINIT_FUNC PyInit_aotmod_support() {
  static PyMethodDef methods[] = {{"bind_run", aotmod::bind_run, METH_O, nullptr},
                                  {"hold", PyCFunction(aotmod::hold), METH_FASTCALL, nullptr},
                                  {"run_steps", PyCFunction(aotmod::run_steps), METH_FASTCALL, nullptr},
                                  {"direct_call", PyCFunction(aotmod::direct_call), METH_FASTCALL, nullptr},
                                  {"impl_address", aotmod::impl_address, METH_O, nullptr},
                                  {nullptr, nullptr, 0, nullptr}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "aotmod_support", nullptr, -1, methods};
  return PyModule_Create(&module);
}
