// Python's tensors and tuples, without torch's Python headers, which take ten seconds to compile.
PyObject* THPVariable_Wrap(const at::TensorBase&);
extern PyObject* THPVariableClass;

namespace aotmod {

// The loader checks this layout.
struct PythonTensor {
  PyObject_HEAD
  at::TensorBase tensor;
};

inline const at::TensorBase& unpack(PyObject* object) {
  if (!PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass))) refuse("an input is not a tensor");
  return reinterpret_cast<PythonTensor*>(object)->tensor;
}

inline PyObject* steal_into_tuple(c10::SmallVectorImpl<PyObject*>& values) {
  PyObject* tuple = PyTuple_New(values.size());
  for (size_t i = 0; tuple && i < values.size(); i++) PyTuple_SET_ITEM(tuple, i, values[i]);
  if (tuple) values.clear();
  return tuple;
}

}  // namespace aotmod
