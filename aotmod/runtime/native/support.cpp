// The Python extension that runs generated drivers and holds references. Compiled once for each torch and Python.
#include <Python.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/TensorBase.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include <optional>

// Declared here because its header takes ten seconds to compile. The loader checks the layout of PythonTensor.
PyObject* THPVariable_Wrap(const at::TensorBase&);

namespace aotmod {

struct PythonTensor {
  PyObject_HEAD
  at::TensorBase tensor;
};

inline const at::TensorBase& unpack(PyObject* object) { return reinterpret_cast<PythonTensor*>(object)->tensor; }

inline PyObject* steal_into_tuple(c10::SmallVectorImpl<PyObject*>& values) {
  PyObject* tuple = PyTuple_New(values.size());
  for (size_t i = 0; tuple && i < values.size(); i++) PyTuple_SET_ITEM(tuple, i, values[i]);
  if (tuple) values.clear();
  return tuple;
}

}  // namespace aotmod

#include "api.h"
#include "matmul.h"
#include "attention.h"
#include "held.h"

namespace aotmod {

// Lets other Python threads run during long work.
class Unlocked {
  PyThreadState* state_;

 public:
  explicit Unlocked(int64_t work) : state_(work > (1 << 17) ? PyEval_SaveThread() : nullptr) {}
  ~Unlocked() {
    if (state_) PyEval_RestoreThread(state_);
  }
};

// Owners 0 to n - 1 are the inputs. The rest are the tensors made during the call.
class PythonCall final : public Call {
  PyObject* inputs_;
  c10::SmallVector<at::TensorBase, 32> made_;
  c10::SmallVector<bool, 32> returned_;
  c10::SmallVector<c10::DataPtr, 16> scratch_;
  c10::SmallVector<PyObject*, 32> outputs_;

  static c10::IntArrayRef list(const int64_t* numbers, int count) { return {numbers, size_t(count)}; }
  static char* data(const at::TensorBase& t) { return static_cast<char*>(const_cast<void*>(t.const_data_ptr())); }

 public:
  explicit PythonCall(PyObject* inputs) : inputs_(inputs) {}
  ~PythonCall() {
    for (PyObject* output : outputs_) Py_DECREF(output);
  }
  PyObject* result() { return steal_into_tuple(outputs_); }

  int64_t integer(int index) override { return PyLong_AsLongLong(PyList_GET_ITEM(inputs_, index)); }

  View input(int index) override {
    const at::TensorBase& t = unpack(PyList_GET_ITEM(inputs_, index));
    View v;
    // A lazy clone shares its memory until someone asks to write, and kernels may.
    v.data = static_cast<char*>(t.unsafeGetTensorImpl()->mutable_data());
    v.itemsize = t.itemsize(), v.owner = index, v.rank = t.dim();
    std::copy_n(t.sizes().data(), std::min(v.rank, kMaxRank), v.size);
    std::copy_n(t.strides().data(), std::min(v.rank, kMaxRank), v.stride);
    return v;
  }

  void drop(int index) override { PyList_SetItem(inputs_, index, Py_NewRef(Py_None)); }

  View tensor(Sizes size, Sizes stride, int64_t itemsize, int dtype) override {
    made_.push_back(at::detail::empty_strided_cpu(size, stride, c10::ScalarType(dtype)));
    returned_.push_back(false);
    return view(data(made_.back()), itemsize, PyList_GET_SIZE(inputs_) + made_.size() - 1, size, stride);
  }

  View scratch(Sizes size, Sizes stride, int64_t itemsize) override {
    View v = view(nullptr, itemsize, -1, size, stride);
    scratch_.push_back(c10::GetCPUAllocator()->allocate(bytes(v)));
    v.data = static_cast<char*>(scratch_.back().get());
    return v;
  }

  void release(const View& v) override {
    for (c10::DataPtr& memory : scratch_) {
      if (memory.get() == v.data) memory.clear();
    }
  }

  void output(const View& v) override {
    int made = v.owner - PyList_GET_SIZE(inputs_);
    at::TensorBase t = made < 0 ? unpack(PyList_GET_ITEM(inputs_, v.owner)) : made_[made];
    auto size = list(v.size, v.rank), stride = list(v.stride, v.rank);
    if (v.data != data(t) || t.sizes() != size || t.strides() != stride) {
      int64_t offset = t.storage_offset() + (v.data - data(t)) / v.itemsize;
      if (made < 0 || returned_[made]) {
        t = at::detail::make_tensor_base<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(t.storage()), t.key_set(), t.dtype());
      }
      t.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
    }
    if (made >= 0) returned_[made] = true;
    PyObject* object = THPVariable_Wrap(t);
    if (!object) throw std::bad_alloc();
    outputs_.push_back(object);
  }

  void output_integer(int64_t value) override { outputs_.push_back(PyLong_FromLongLong(value)); }
  void output_none() override { outputs_.push_back(Py_NewRef(Py_None)); }

  void matmul(const View& out, const View& a, const View& b, const View* bias, float alpha, float beta) override {
    Unlocked unlocked(matmul_work(out, a));
    aotmod::matmul(out, a, b, bias, alpha, beta);
  }

  void attention(const Attention& problem, const View& out, const View* logsumexp) override {
    Unlocked unlocked(attention_work(problem));
    aotmod::attention(problem, out, logsumexp);
  }

  void attention_backward(const Attention& problem, const View& out, const View& logsumexp, const View& grad_out,
                          const View* grad_query, const View* grad_key, const View* grad_value) override {
    Unlocked unlocked(attention_work(problem));
    aotmod::attention_backward(problem, out, logsumexp, grad_out, grad_query, grad_key, grad_value);
  }
};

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

PyObject* impl_address(PyObject*, PyObject* tensor) { return PyLong_FromVoidPtr(unpack(tensor).unsafeGetTensorImpl()); }

}  // namespace aotmod

PyMODINIT_FUNC PyInit_aotmod_support() {
  static PyMethodDef methods[] = {{"bind_run", aotmod::bind_run, METH_O, nullptr},
                                  {"hold", PyCFunction(aotmod::hold), METH_FASTCALL, nullptr},
                                  {"direct_call", PyCFunction(aotmod::direct_call), METH_FASTCALL, nullptr},
                                  {"impl_address", aotmod::impl_address, METH_O, nullptr},
                                  {nullptr, nullptr, 0, nullptr}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "aotmod_support", nullptr, -1, methods};
  return PyModule_Create(&module);
}
