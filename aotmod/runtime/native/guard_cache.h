// Keeps each instance's references for one variant, and checks that nothing has changed since they were
// gathered. See runtime/call/guard_cache.py.
//
// Pointers are borrowed, so nothing is kept alive. That is safe because the reads are repeated in order: an object is
// only looked into once its parent has been seen to hold it still. An address that was freed and used again does no
// harm either, since the reads from it are repeated too, and values with no reads from them (constants) are owned.
// A class may lead back to its module, so it is watched through a weak reference instead.
#include <structmember.h>

#include <memory>
#include <unordered_map>
#include <vector>

namespace aotmod {

// Returns a dict's `ma_version_tag`, which is unique to the dict and to each change of it, or 0 if that is unreliable.
inline uint64_t version_of(PyObject* dict) {
#if PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED)
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  auto* object = reinterpret_cast<PyDictObject*>(dict);
  // From 3.13, setting an attribute that is stored inside its object leaves the version of its __dict__ as it was.
  return PY_VERSION_HEX >= 0x030C0000 && object->ma_values ? 0 : object->ma_version_tag;
#else
  return 0;
#endif
}

class GuardCache {
  static constexpr size_t kManyReferences = 64;
  enum Kind { kFn, kSelf, kModule, kType, kVars, kField, kLookup, kItem, kIndex, kLen, kKeys, kCell, kDeclared, kCode };
  struct Access {  // one cached read
    Kind kind;
    int parent;
    PyObject* arg;
    bool owned;
    int next = -1;  // the next access in its group
  };
  struct Group {  // the accesses of one kind from one parent, which one version of that parent covers
    Kind kind;
    int parent, first;
  };
  struct Seen {
    PyObject* value;
    PyTypeObject* type;
    uint64_t version;  // of the parent, if that is a dict or a class
  };

 public:
  struct Snapshot {
    std::vector<Seen> seen;
    std::vector<PyWeakReference*> classes;
    PyObject* owned = PyList_New(0);
    ~Snapshot() { Py_XDECREF(owned); }
  };

 private:
  PyObject* description_;  // owns the accesses' arguments
  std::vector<Access> accesses_;
  std::vector<Group> groups_;
  std::vector<int> exported_;
  std::unordered_map<PyObject*, std::shared_ptr<Snapshot>> snapshots_;

  static PyObject* absent() { return reinterpret_cast<PyObject*>(&PyBaseObject_Type); }

  static uint64_t version(Kind kind, PyObject* parent) {
    if (kind == kLookup) return reinterpret_cast<PyTypeObject*>(parent)->tp_version_tag;  // a change makes it 0
    if (kind == kModule) return version_of(PyImport_GetModuleDict());
    return kind == kItem || kind == kKeys ? version_of(parent) : 0;
  }

  static PyObject* borrowed(PyObject* value) {
    bool held_elsewhere = value && Py_REFCNT(value) > 1;
    Py_XDECREF(value);
    return held_elsewhere ? value : nullptr;
  }

  static PyObject* or_absent(PyObject* value) { return value ? value : absent(); }

  // Returns the value that an access finds, or null if that needs Python. For kLen it returns the length plus 1.
  static PyObject* take(const Access& access, PyObject* parent, PyObject* fn, PyObject* self) {
    switch (access.kind) {
      case kFn: return fn;
      case kSelf: return self;
      case kModule: return or_absent(PyDict_GetItem(PyImport_GetModuleDict(), access.arg));
      case kType: return reinterpret_cast<PyObject*>(Py_TYPE(parent));
      case kVars: return borrowed(PyObject_GenericGetDict(parent, nullptr));
      case kField: return borrowed(PyObject_GetAttr(parent, access.arg));
      case kCode: return PyFunction_Check(parent) ? PyFunction_GET_CODE(parent) : borrowed(PyObject_GetAttr(parent, access.arg));
      case kLookup: return PyType_Check(parent) ? or_absent(_PyType_Lookup((PyTypeObject*)parent, access.arg)) : nullptr;
      case kItem: return PyDict_Check(parent) ? or_absent(PyDict_GetItem(parent, access.arg)) : nullptr;
      case kCell: return PyCell_Check(parent) ? or_absent(PyCell_GET(parent)) : nullptr;
      case kDeclared: {
        auto* found = reinterpret_cast<PyMemberDescrObject*>(_PyType_Lookup(Py_TYPE(parent), access.arg));
        bool is_slot = found && Py_IS_TYPE(found, &PyMemberDescr_Type) && PyObject_TypeCheck(parent, PyDescr_TYPE(found));
        if (!is_slot || found->d_member->type != T_OBJECT_EX) return nullptr;
        return or_absent(*reinterpret_cast<PyObject**>(reinterpret_cast<char*>(parent) + found->d_member->offset));
      }
      case kLen: {
        bool sequence = PyList_Check(parent) || PyTuple_Check(parent);
        if (!sequence && !PyDict_Check(parent)) return nullptr;
        return reinterpret_cast<PyObject*>(1 + (sequence ? Py_SIZE(parent) : PyDict_GET_SIZE(parent)));
      }
      case kIndex: {
        if (!PyList_Check(parent) && !PyTuple_Check(parent)) return nullptr;
        Py_ssize_t index = PyLong_AsSsize_t(access.arg), size = Py_SIZE(parent);
        return -size <= index && index < size ? PySequence_Fast_GET_ITEM(parent, (index + size) % size) : nullptr;
      }
      default: return nullptr;
    }
  }

  static bool same_keys(PyObject* dict, PyObject* keys) {
    if (PyDict_GET_SIZE(dict) != PyList_GET_SIZE(keys)) return false;
    PyObject* key;
    for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, nullptr); i++) {
      if (key != PyList_GET_ITEM(keys, i)) return false;
    }
    return true;
  }

  // Brings in the records of the tensors that the call will check. Each leads to the next, so it takes three passes.
  void fetch_tensors(const Seen* all) const {
    c10::SmallVector<const c10::TensorImpl*, 512> tensors;
    for (int index : exported_) __builtin_prefetch(all[index].value);
    for (int index : exported_) {
      if (!all[index].type || !is_tensor(all[index].value)) continue;
      tensors.push_back(reinterpret_cast<PythonTensor*>(all[index].value)->tensor.unsafeGetTensorImpl());
      for (size_t at = 0; at < sizeof(c10::TensorImpl) + 63; at += 64) __builtin_prefetch(reinterpret_cast<const char*>(tensors.back()) + at);
    }
    for (const c10::TensorImpl* tensor : tensors) {
      const char* storage = reinterpret_cast<const char*>(tensor->unsafe_storage().unsafeGetStorageImpl());
      __builtin_prefetch(tensor->autograd_meta()), __builtin_prefetch(storage), __builtin_prefetch(storage + 64);
    }
  }

  std::shared_ptr<Snapshot> take_all(PyObject* fn, PyObject* self) const {
    auto snapshot = std::make_shared<Snapshot>();
    snapshot->seen.reserve(accesses_.size());
    for (const Access& access : accesses_) {
      PyObject* parent = access.kind > kModule ? snapshot->seen[access.parent].value : nullptr;
      bool keys = access.kind == kKeys && PyDict_CheckExact(parent);
      PyObject* value = keys ? PyDict_Keys(parent) : take(access, parent, fn, self);
      if (!value) return nullptr;
      bool length = access.kind == kLen;
      bool owned = access.owned && !length, weakly = owned && PyType_Check(value);
      PyObject* kept = weakly ? PyWeakref_NewRef(value, nullptr) : value;
      if (!kept || (owned && PyList_Append(snapshot->owned, kept))) return nullptr;
      if (weakly) snapshot->classes.push_back(reinterpret_cast<PyWeakReference*>(kept)), Py_DECREF(kept);
      if (keys) Py_DECREF(value);
      snapshot->seen.push_back({value, length ? nullptr : Py_TYPE(value), version(access.kind, parent)});
    }
    return snapshot;
  }

 public:
  GuardCache(PyObject* accesses, PyObject* exported) : description_(Py_NewRef(accesses)) {
    std::unordered_map<int64_t, int> latest;  // the last access of each group so far
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(accesses); i++) {
      auto field = [&](int n) { return PyTuple_GET_ITEM(PyList_GET_ITEM(accesses, i), n); };
      accesses_.push_back({Kind(PyLong_AsLong(field(0))), int(PyLong_AsLong(field(1))), field(2), field(3) == Py_True});
      auto [entry, is_new] = latest.emplace(int64_t(accesses_[i].parent) * (kCode + 1) + accesses_[i].kind, i);
      if (is_new) groups_.push_back({accesses_[i].kind, accesses_[i].parent, int(i)});
      else accesses_[std::exchange(entry->second, i)].next = i;
    }
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(exported); i++) exported_.push_back(PyLong_AsLong(PyList_GET_ITEM(exported, i)));
  }
  ~GuardCache() { Py_DECREF(description_); }

  bool unchanged(Snapshot& snapshot, PyObject* fn, PyObject* self) const {
    Seen* all = snapshot.seen.data();
    for (size_t group = 0; group < groups_.size(); group++) {
      // A model's weights push its objects out of the CPU's cache between two calls.
      if (group + 16 < groups_.size()) __builtin_prefetch(all[groups_[group + 16].parent].value);
      const auto [kind, source, first] = groups_[group];
      PyObject* parent = all[source].value;
      uint64_t now = version(kind, parent);
      if (now && now == all[first].version) continue;
      for (int i = first; i >= 0; i = accesses_[i].next) {
        if (kind == kKeys ? !same_keys(parent, all[i].value) : take(accesses_[i], parent, fn, self) != all[i].value) return false;
        if (kind != kLen && Py_TYPE(all[i].value) != all[i].type) return false;
      }
      all[first].version = kind == kLookup ? version(kLookup, parent) : now;
    }
    if (exported_.size() > kManyReferences) fetch_tensors(all);
    return std::none_of(snapshot.classes.begin(), snapshot.classes.end(), [](auto* weak) { return weak->wr_object == Py_None; });
  }

  // Returns the snapshot, or null if the references must be gathered again.
  std::shared_ptr<Snapshot> current(PyObject* fn, PyObject* self) const {
    auto found = snapshots_.find(self == Py_None ? fn : self);
    if (found != snapshots_.end() && unchanged(*found->second, fn, self)) return found->second;
    return PyErr_Clear(), nullptr;
  }

  // Returns the references as borrowed pointers, with None in place of a length.
  std::vector<PyObject*> references(const Snapshot& snapshot) const {
    std::vector<PyObject*> values;
    for (int index : exported_) values.push_back(accesses_[index].kind == kLen ? Py_None : snapshot.seen[index].value);
    return values;
  }

  // Returns the references as a tuple, or None if they must be gathered again.
  PyObject* get(PyObject* fn, PyObject* self) const {
    std::shared_ptr<Snapshot> snapshot = current(fn, self);
    if (!snapshot) Py_RETURN_NONE;
    // Own them first: making a tuple can run the garbage collector, and with it any code.
    c10::SmallVector<PyObject*, 64> values;
    for (int index : exported_) {
      PyObject* value = snapshot->seen[index].value;
      bool length = accesses_[index].kind == kLen;
      values.push_back(length ? PyLong_FromSsize_t(reinterpret_cast<Py_ssize_t>(value) - 1) : Py_NewRef(value));
    }
    return steal_into(values);
  }

  // Gathers and takes a snapshot. It gathers again after that, so that another thread's change cannot slip between.
  PyObject* refresh(PyObject* fn, PyObject* self, PyObject* gather) {
    PyObject* references = PyObject_CallFunctionObjArgs(gather, fn, self, nullptr);
    if (!references || references == Py_None) return references;
    Py_DECREF(references);
    auto snapshot = take_all(fn, self);
    PyErr_Clear();
    references = PyObject_CallFunctionObjArgs(gather, fn, self, nullptr);
    if (snapshot && references && references != Py_None) snapshots_[self == Py_None ? fn : self].swap(snapshot);
    return references;
  }

  void forget(PyObject* address) { snapshots_.extract(static_cast<PyObject*>(PyLong_AsVoidPtr(address))); }
};

inline GuardCache& guard_cache(PyObject* capsule) { return unwrap<GuardCache>(capsule); }

}  // namespace aotmod
