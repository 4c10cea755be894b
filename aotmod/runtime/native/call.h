// One call of a driver: the boundary at which tensors are checked, kept alive and made.
namespace aotmod {

// Owners 0 to n - 1 are the inputs. The rest are the tensors made during the call.
class Boundary : public Call {
  static constexpr double kLong = 1 << 18;  // operations

  const int input_count_;
  enum Use : char { kUnused, kShared, kTaken, kDropped };
  c10::SmallVector<Use, 64> uses_;
  // Once Python's lock is given up, another thread may give a tensor new memory while the kernels read the old.
  std::vector<c10::Storage> held_;
  std::vector<char> frame_;
  c10::SmallVector<at::TensorBase, 32> made_;
  c10::SmallVector<bool, 32> returned_;
  c10::SmallVector<c10::DataPtr, 16> scratch_;
  double operations_ = 0;
  const bool has_lock_;
  bool is_long_ = false;
  PyThreadState* unlocked_ = nullptr;

  static c10::IntArrayRef list(const int64_t* numbers, int count) { return {numbers, size_t(count)}; }

  // This can run any Python code, so kernels may follow only if the storages are held.
  void let_go() {
    for (int i = 0; i < input_count_; i++) {
      if (uses_[i] >= kTaken) uses_[i] = kUnused, clear(i);
    }
  }

  [[gnu::noinline]] void unlock() {
    held_.resize(input_count_);
    for (int i = 0; i < input_count_; i++) {
      if (uses_[i] == kShared || uses_[i] == kTaken) held_[i] = given(i).storage();
    }
    let_go();
    is_long_ = true;
    if (has_lock_) unlocked_ = PyEval_SaveThread();
  }

  static std::vector<char>& spare_frame() {
    thread_local std::vector<char> memory;
    return memory;
  }

 protected:
  virtual const at::TensorBase& given(int index) const = 0;
  virtual void clear(int index) = 0;
  virtual void give(at::TensorBase&& output) = 0;

  Boundary(int input_count, bool has_lock) : input_count_(input_count), uses_(input_count, kUnused), has_lock_(has_lock) {}

  void lock() {
    if (unlocked_) PyEval_RestoreThread(std::exchange(unlocked_, nullptr));
  }

  void end() {
    lock();
    if (!frame_.empty()) frame_.swap(spare_frame());
    let_go();
  }

 public:
  View input(int index, int dtype, bool take) override {
    if (index >= input_count_) refuse("an input is missing");
    const at::TensorBase& t = given(index);
    const c10::TensorImpl* impl = t.unsafeGetTensorImpl();
    if (!is_plain(t)) refuse("an input is not a plain dense tensor on the CPU");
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
    if (is_long_) held_[index] = {};
    else uses_[index] = kDropped;
  }

  char* frame(size_t size) override {
    frame_.swap(spare_frame());
    if (frame_.size() < size) frame_.resize(size);
    return frame_.data();
  }

  void expect(double operations) override {
    if (!is_long_ && (operations_ += operations) > kLong) unlock();
  }

  int threads() override { return has_team() = true, at::get_num_threads(); }

  View tensor(Sizes size, Sizes stride, int64_t itemsize, int dtype) override {
    return tensor_like(view(nullptr, itemsize, 0, size, stride), dtype);
  }

  View tensor_like(View v, int dtype) {
    v.owner = input_count_ + made_.size();
    made_.push_back(new_tensor(v, c10::ScalarType(dtype)));
    returned_.push_back(false);
    v.data = static_cast<char*>(made_.back().storage().mutable_data());
    return v;
  }

  View scratch(Sizes size, Sizes stride, int64_t itemsize) override {
    View v = view(nullptr, itemsize, -1, size, stride);
    scratch_.push_back(allocate(c10::GetCPUAllocator(), bytes(v)));
    v.data = static_cast<char*>(scratch_.back().get());
    return v;
  }

  View scratch_over(const View& input, Sizes size, Sizes stride) override {
    View v = view(input.data, input.itemsize, -1, size, stride);
    c10::Storage* held = is_long_ ? &held_[input.owner] : nullptr;
    // Memory from elsewhere, such as NumPy's or a file's, may have other users.
    bool is_ours = held && held->use_count() == 1 && held->data_ptr().get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
    if (!is_ours || bytes(v) != bytes(input)) return scratch(size, stride, input.itemsize);
    scratch_.emplace_back(v.data, new c10::Storage(*held), [](void* storage) { delete static_cast<c10::Storage*>(storage); }, c10::kCPU);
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
    at::TensorBase t = made < 0 ? given(v.owner) : made_[made];
    const c10::Storage& storage = made < 0 && is_long_ ? held_[v.owner] : t.storage();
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
    give(std::move(t));
  }

  void matmul(int dtype, const View& out, const View& a, const View& b, const View* bias, float alpha, float beta) override {
    expect(matmul_work(out, a));
    aotmod::matmul(Type(dtype), out, a, b, bias, alpha, beta);
  }

  void convolution(const Convolution& problem, const View& out, const View& image, const View& weight, const View* bias) override {
    expect(convolution_work(out, weight));
    aotmod::convolution(problem, out, image, weight, bias);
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

// A call with a list of Python's ints and tensors.
class PythonCall final : public Boundary {
  PyObject* inputs_;
  c10::SmallVector<PyObject*, 32> outputs_;

  const at::TensorBase& given(int index) const override { return unpack(PyList_GET_ITEM(inputs_, index)); }
  void clear(int index) override { PyList_SetItem(inputs_, index, Py_NewRef(Py_None)); }
  void give(at::TensorBase&& output) override { give(THPVariable_Wrap(output)); }
  void give(PyObject* object) { object ? outputs_.push_back(object) : throw std::bad_alloc(); }

 public:
  explicit PythonCall(PyObject* inputs) : Boundary(PyList_GET_SIZE(inputs), true), inputs_(inputs) {}
  ~PythonCall() {
    end();
    for (PyObject* output : outputs_) Py_DECREF(output);
  }
  PyObject* result() { return lock(), steal_into(outputs_); }

  int64_t integer(int index) override {
    int overflow = index >= PyList_GET_SIZE(inputs_) || !PyLong_Check(PyList_GET_ITEM(inputs_, index));
    int64_t value = overflow ? 0 : PyLong_AsLongLongAndOverflow(PyList_GET_ITEM(inputs_, index), &overflow);
    if (overflow) refuse("an input is not an int of 64 bits");
    return value;
  }

  void output_integer(int64_t value) override { lock(), give(PyLong_FromLongLong(value)); }
  void output_none() override { lock(), give(Py_NewRef(Py_None)); }
};

// A call from an autograd node, which makes no Python objects.
class NativeCall final : public Boundary {
  c10::IntArrayRef symbols_;
  Tensors &inputs_, &outputs_;

  const at::TensorBase& given(int index) const override { return inputs_[index - symbols_.size()]; }
  void clear(int index) override { inputs_[index - symbols_.size()].reset(); }
  void give(at::TensorBase&& output) override { outputs_.push_back(std::move(output)); }

 public:
  NativeCall(c10::IntArrayRef symbols, Tensors& inputs, Tensors& outputs, bool has_lock)
      : Boundary(symbols.size() + inputs.size(), has_lock), symbols_(symbols), inputs_(inputs), outputs_(outputs) {}
  ~NativeCall() { end(); }

  int64_t integer(int index) override { return symbols_.at(index); }
  void output_integer(int64_t) override { refuse("an output is not a tensor"); }
  void output_none() override { outputs_.emplace_back(); }
};

}  // namespace aotmod
