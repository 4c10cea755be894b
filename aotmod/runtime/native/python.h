// Python's objects and tensors, without torch's Python headers, which take ten seconds to compile.
PyObject* THPVariable_Wrap(const at::TensorBase&);
extern PyObject* THPVariableClass;

namespace aotmod {

// A reference, which may be null. It is made and ends under Python's lock.
class Owned {
  PyObject* object_;

 public:
  Owned(PyObject* borrowed) : object_(Py_XNewRef(borrowed)) {}
  Owned(const Owned& other) : Owned(other.object_) {}
  ~Owned() { Py_XDECREF(object_); }
  static Owned steal(PyObject* object) {
    Owned owned(nullptr);
    owned.object_ = object;
    return owned;
  }
  PyObject* get() const { return object_; }
  operator PyObject*() const { return object_; }
};

// The loader checks this layout.
struct PythonTensor {
  PyObject_HEAD
  at::TensorBase tensor;
};

inline bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass)); }

inline const at::TensorBase& unpack(PyObject* object) {
  if (!is_tensor(object)) refuse("an input is not a tensor");
  return reinterpret_cast<PythonTensor*>(object)->tensor;
}

inline bool is_plain(const at::TensorBase& t) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kIndirect({Key::Python, Key::ZeroTensor, Key::Conjugate, Key::Negative, Key::Functionalize});
  return t.key_set().has(Key::CPU) && !t.key_set().has_any(kIndirect) && t.has_storage();
}

// Those of a list or a tuple.
inline c10::ArrayRef<PyObject*> items(PyObject* sequence) { return {PySequence_Fast_ITEMS(sequence), size_t(Py_SIZE(sequence))}; }

template <PyObject* (*make)(Py_ssize_t) = PyTuple_New>
inline PyObject* steal_into(c10::SmallVectorImpl<PyObject*>& values) {
  PyObject* sequence = make(values.size());
  if (sequence) std::copy(values.begin(), values.end(), PySequence_Fast_ITEMS(sequence)), values.clear();
  return sequence;
}

template <typename T>
inline T& unwrap(PyObject* capsule) { return *static_cast<T*>(PyCapsule_GetPointer(capsule, nullptr)); }

template <typename T>
inline Owned wrap(T* object) {
  return Owned::steal(PyCapsule_New(object, nullptr, [](PyObject* capsule) { delete &unwrap<T>(capsule); }));
}

inline PyObject* method_of(PyObject* capsule, PyMethodDef& definition) { return capsule ? PyCFunction_New(&definition, capsule) : nullptr; }

template <typename Body>
inline PyObject* raising(Body body) {
  try {
    return body();
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// A driver, as the other extension calls it. It may empty the inputs, and a None among its outputs is undefined.
using Tensors = c10::SmallVector<at::TensorBase, 32>;
struct Kernels {
  void (*driver)(Call&);
  void (*call)(const Kernels&, c10::IntArrayRef symbols, Tensors& inputs, Tensors& outputs, bool has_lock);
};

}  // namespace aotmod
