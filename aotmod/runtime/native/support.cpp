// This extension runs schedules, and has the guard cache and the inline cache. It is compiled per torch and Python.
#include <Python.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/TensorBase.h>
#include <c10/core/AutogradState.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <bit>
#include <chrono>

namespace at {  // ATen/Context.h would take seconds to compile
struct Context {
  bool deterministicAlgorithms() const;
};
Context& globalContext();
int get_num_threads();
}  // namespace at

#include "python.h"
#include "outputs.h"
#include "driver.h"
#include "loop.h"
#include "guard_cache.h"
#include "inline_cache.h"
#include "twin.h"
#include "bound_links.h"
#include "bernoulli.h"

namespace aotmod {

using Args = PyObject* const*;

// (accesses, exported) -> (get, refresh, forget)
PyObject* new_guard_cache(PyObject*, Args args, Py_ssize_t) {
  auto get = +[](PyObject* capsule, Args args, Py_ssize_t) { return guard_cache(capsule).get(args[0], args[1]); };
  auto refresh = +[](PyObject* capsule, Args args, Py_ssize_t) { return guard_cache(capsule).refresh(args[0], args[1], args[2]); };
  auto forget = +[](PyObject* capsule, Args args, Py_ssize_t) { return guard_cache(capsule).forget(args[0]), Py_NewRef(Py_None); };
  static PyMethodDef methods[] = {{"get", PyCFunction(get), METH_FASTCALL, nullptr},
                                  {"refresh", PyCFunction(refresh), METH_FASTCALL, nullptr},
                                  {"forget", PyCFunction(forget), METH_FASTCALL, nullptr}};
  Owned capsule = wrap(new GuardCache(args[0], args[1]));
  return Py_BuildValue("NNN", method_of(capsule, methods[0]), method_of(capsule, methods[1]), method_of(capsule, methods[2]));
}

// (generated, populate) -> a function that is called as `generated` is
PyObject* inline_cache(PyObject*, Args args, Py_ssize_t) {
  static PyMethodDef definition = {"inline_cache", PyCFunction(call_inline_cache), METH_FASTCALL, nullptr};
  return method_of(wrap(new InlineCache(args[0], args[1])), definition);
}

// Returns how many elements of memory a tensor spans. The tensor must not be empty.
inline int64_t span(const at::TensorBase& t) {
  int64_t count = 1;
  for (int64_t dim = 0; dim < t.dim(); dim++) count += (t.sizes()[dim] - 1) * t.strides()[dim];
  return count;
}

// (values) -> as `addresses` in runtime/run/layout.py
PyObject* addresses(PyObject*, PyObject* values) {
  return raising([&] {
    Owned found = checked(PyTuple_New(items(values).size()));
    for (size_t i = 0; i < items(values).size(); i++) {
      PyObject* value = items(values)[i];
      const at::TensorBase* t = is_tensor(value) ? &unpack(value) : nullptr;
      if (t && t->numel() && (t->storage_offset() + span(*t)) * t->itemsize() > t->storage().nbytes()) refuse("an input's storage is too small for it");
      PyTuple_SET_ITEM(found.get(), i, Py_NewRef(t ? checked(PyLong_FromVoidPtr(const_cast<void*>(t->const_data_ptr()))).get() : value));
    }
    return Py_NewRef(found.get());
  });
}

// (written, others) -> as `overlap` in runtime/call/tensor_guards.py
PyObject* overlap(PyObject*, Args args, Py_ssize_t) {
  return raising([&] {
    c10::SmallVector<std::tuple<uintptr_t, uintptr_t, bool>, 64> extents;
    for (bool is_written : {true, false}) {
      for (PyObject* item : items(args[!is_written])) {
        const at::TensorBase& t = unpack(item);
        uintptr_t start = reinterpret_cast<uintptr_t>(t.numel() ? t.const_data_ptr() : nullptr);
        if (start) extents.emplace_back(start, start + span(t) * t.itemsize(), is_written);
      }
    }
    std::sort(extents.begin(), extents.end());
    uintptr_t any_end = 0, written_end = 0;
    for (auto [start, end, is_written] : extents) {
      if (start < (is_written ? any_end : written_end)) return PyBool_FromLong(true);
      any_end = std::max(any_end, end), written_end = std::max(written_end, is_written * end);
    }
    return PyBool_FromLong(false);
  });
}

// (first, *others) -> as `alike` in runtime/call/tensor_guards.py
PyObject* alike(PyObject*, Args args, Py_ssize_t count) {
  return raising([&] {
    c10::IntArrayRef size = unpack(args[0]).sizes(), stride = unpack(args[0]).strides();
    return PyBool_FromLong(std::all_of(args + 1, args + count, [&](PyObject* item) {
      const at::TensorBase& t = unpack(item);
      bool same = t.sizes() == size;
      for (size_t dim = 0; same && dim < size.size(); dim++) same = size[dim] == 1 || t.strides()[dim] == stride[dim];
      return same;
    }));
  });
}

PyObject* impl_address(PyObject*, PyObject* tensor) {
  return PyLong_FromVoidPtr(reinterpret_cast<PythonTensor*>(tensor)->tensor.unsafeGetTensorImpl());
}

}  // namespace aotmod

PyMODINIT_FUNC PyInit_aotmod_support() {
  static PyMethodDef methods[] = {{"bind", PyCFunction(aotmod::bind), METH_FASTCALL, nullptr},
                                  {"guard_cache", PyCFunction(aotmod::new_guard_cache), METH_FASTCALL, nullptr},
                                  {"inline_cache", PyCFunction(aotmod::inline_cache), METH_FASTCALL, nullptr},
                                  {"run_links", PyCFunction(aotmod::run_links), METH_FASTCALL, nullptr},
                                  {"run_loop", PyCFunction(aotmod::run_loop), METH_FASTCALL, nullptr},
                                  {"run_while", PyCFunction(aotmod::run_while), METH_FASTCALL, nullptr},
                                  {"take_over_call", PyCFunction(aotmod::take_over_call), METH_FASTCALL, nullptr},
                                  {"bernoulli", PyCFunction(aotmod::bernoulli), METH_FASTCALL, nullptr},
                                  {"overlap", PyCFunction(aotmod::overlap), METH_FASTCALL, nullptr},
                                  {"alike", PyCFunction(aotmod::alike), METH_FASTCALL, nullptr},
                                  {"addresses", aotmod::addresses, METH_O, nullptr},
                                  {"impl_address", aotmod::impl_address, METH_O, nullptr},
                                  {nullptr, nullptr, 0, nullptr}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "aotmod_support", nullptr, -1, methods};
  return PyModule_Create(&module);
}
