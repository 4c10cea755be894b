// One call of a driver, from Python: the boundary at which tensors are checked, kept alive and made.
namespace aotmod {

// Owners 0 to n - 1 are the inputs. The rest are the tensors made during the call.
class PythonCall final : public Call {
  static constexpr double kLong = 1 << 18;  // operations

  PyObject* inputs_;
  const int input_count_;
  enum Use : char { kUnused, kShared, kTaken, kDropped };
  c10::SmallVector<Use, 64> uses_;
  // Once Python's lock is given up, another thread may give a tensor new memory while the kernels read the old.
  std::vector<c10::Storage> held_;
  std::vector<char> frame_;
  c10::SmallVector<at::TensorBase, 32> made_;
  c10::SmallVector<bool, 32> returned_;
  c10::SmallVector<c10::DataPtr, 16> scratch_;
  c10::SmallVector<PyObject*, 32> outputs_;
  double operations_ = 0;
  PyThreadState* unlocked_ = nullptr;

  static c10::IntArrayRef list(const int64_t* numbers, int count) { return {numbers, size_t(count)}; }

  PyObject* item(int index) const {
    if (index >= PyList_GET_SIZE(inputs_)) refuse("an input is missing");
    return PyList_GET_ITEM(inputs_, index);
  }

  void lock() {
    if (unlocked_) PyEval_RestoreThread(std::exchange(unlocked_, nullptr));
  }

  // This can run any Python code, so kernels may follow only if the storages are held.
  void let_go() {
    for (int i = 0; i < input_count_; i++) {
      if (uses_[i] >= kTaken) uses_[i] = kUnused, PyList_SetItem(inputs_, i, Py_NewRef(Py_None));
    }
  }

  [[gnu::noinline]] void unlock() {
    held_.resize(input_count_);
    for (int i = 0; i < input_count_; i++) {
      if (uses_[i] == kShared || uses_[i] == kTaken) held_[i] = unpack(item(i)).storage();
    }
    let_go();
    unlocked_ = PyEval_SaveThread();
  }

  static std::vector<char>& spare_frame() {
    thread_local std::vector<char> memory;
    return memory;
  }

  void give(PyObject* object) {
    if (!object) throw std::bad_alloc();
    outputs_.push_back(object);
  }

 public:
  explicit PythonCall(PyObject* inputs) : inputs_(inputs), input_count_(PyList_GET_SIZE(inputs)), uses_(input_count_, kUnused) {}
  ~PythonCall() {
    lock();
    if (!frame_.empty()) frame_.swap(spare_frame());
    let_go();
    for (PyObject* output : outputs_) Py_DECREF(output);
  }
  PyObject* result() { return lock(), steal_into_tuple(outputs_); }

  int64_t integer(int index) override {
    int overflow = !PyLong_Check(item(index));
    int64_t value = overflow ? 0 : PyLong_AsLongLongAndOverflow(item(index), &overflow);
    if (overflow) refuse("an input is not an int of 64 bits");
    return value;
  }

  View input(int index, int dtype, bool take) override {
    const at::TensorBase& t = unpack(item(index));
    const c10::TensorImpl* impl = t.unsafeGetTensorImpl();
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kIndirect({Key::Python, Key::ZeroTensor, Key::Conjugate, Key::Negative, Key::Functionalize});
    if (!impl->key_set().has(Key::CPU) || impl->key_set().has_any(kIndirect) || !impl->has_storage()) {
      refuse("an input is not a plain dense tensor on the CPU");
    }
    if (t.scalar_type() != c10::ScalarType(dtype) || t.dim() > kMaxRank) refuse("an input has an unexpected dtype or rank");
    View v;
    v.itemsize = t.itemsize(), v.owner = index, v.rank = t.dim();
    const int64_t *size = t.sizes().data(), *stride = t.strides().data();
    for (int dim = 0; dim < v.rank; dim++) v.size[dim] = size[dim], v.stride[dim] = stride[dim];
    const c10::Storage& storage = impl->unsafe_storage();
    // A lazy clone shares its memory until someone asks to write, and kernels may.
    v.data = static_cast<char*>(storage.mutable_data());
    if (int64_t extent = bytes(v)) {
      int64_t start = multiply(t.storage_offset(), v.itemsize);
      if (!v.data || start < 0 || uint64_t(add(start, extent)) > storage.nbytes()) refuse("an input's storage is too small for it");
      v.data += start;
    }
    uses_[index] = take ? kTaken : kShared;
    return v;
  }

  void check_layout(const View& v, Sizes size, Sizes stride) override {
    bool sized = v.rank == int(size.size()), strided = true, empty = false;
    for (int dim = 0; sized && dim < v.rank; dim++) {
      sized = v.size[dim] == size.begin()[dim];
      strided &= v.size[dim] == 1 || v.stride[dim] == stride.begin()[dim];
      empty |= v.size[dim] == 0;
    }
    if (!sized || !(strided || empty)) refuse("an input has unexpected sizes or strides");
  }

  void drop(int index) override {
    if (unlocked_) held_[index] = {};
    else uses_[index] = kDropped;
  }

  char* frame(size_t size) override {
    frame_.swap(spare_frame());
    if (frame_.size() < size) frame_.resize(size);
    return frame_.data();
  }

  void expect(double operations) override {
    if (!unlocked_ && (operations_ += operations) > kLong) unlock();
  }

  int threads() override { return has_team() = true, at::get_num_threads(); }

  View tensor(Sizes size, Sizes stride, int64_t itemsize, int dtype) override {
    made_.push_back(at::detail::empty_strided_cpu(size, stride, c10::ScalarType(dtype)));
    returned_.push_back(false);
    char* data = static_cast<char*>(made_.back().storage().mutable_data());
    return view(data, itemsize, input_count_ + made_.size() - 1, size, stride);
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
    lock();
    int made = v.owner - input_count_;
    at::TensorBase t = made < 0 ? unpack(item(v.owner)) : made_[made];
    const c10::Storage& storage = made < 0 && !held_.empty() ? held_[v.owner] : t.storage();
    auto size = list(v.size, v.rank), stride = list(v.stride, v.rank);
    int64_t extent = bytes(v), start = extent ? v.data - static_cast<const char*>(storage.data()) : 0;
    if (start < 0 || uint64_t(start + extent) > storage.nbytes()) refuse("an output lies outside its storage");
    bool same = t.storage().is_alias_of(storage) && (!extent || t.storage_offset() * v.itemsize == start);
    if (!same || t.sizes() != size || t.strides() != stride) {
      if (made < 0 || returned_[made]) {
        t = at::detail::make_tensor_base<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(storage), t.key_set(), t.dtype());
      }
      t.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, start / v.itemsize);
    }
    if (made >= 0) returned_[made] = true;
    give(THPVariable_Wrap(t));
  }

  void output_integer(int64_t value) override { lock(), give(PyLong_FromLongLong(value)); }
  void output_none() override { lock(), give(Py_NewRef(Py_None)); }

  void matmul(const View& out, const View& a, const View& b, const View* bias, float alpha, float beta) override {
    expect(matmul_work(out, a));
    aotmod::matmul(out, a, b, bias, alpha, beta);
  }

  void attention(const Attention& problem, const View& out, const View* logsumexp) override {
    expect(attention_work(problem));
    aotmod::attention(problem, out, logsumexp);
  }

  void attention_backward(const Attention& problem, const View& out, const View& logsumexp, const View& grad_out,
                          const View* grad_query, const View* grad_key, const View* grad_value) override {
    expect(attention_work(problem));
    aotmod::attention_backward(problem, out, logsumexp, grad_out, grad_query, grad_key, grad_value);
  }
};

}  // namespace aotmod
