// Runs one schedule for each step of a loop, with no tensor made between them. `repeat` in runtime/run/loop.py is the
// reference for a loop of known length, and `repeat` in runtime/chain/while_loop.py for one that ends by a value.
namespace aotmod {

class RepeatedCall : protected Call {
  using Clock = std::chrono::steady_clock;
  const int64_t interval_ = kLong / std::max<int64_t>(number(schedule_.work), kLong / 64) + 1;  // steps between two looks at the clock
  int64_t left_ = interval_;
  Clock::time_point checked_at_ = Clock::now();

 protected:
  RepeatedCall(const Schedule& schedule, c10::IntArrayRef symbols) : Call(schedule, symbols) { keeps_memory_ = true; }

  char* address(const Layout& layout) { return data(layout.slot) + number(layout.offset) * layout.dtype.itemsize(); }

  // Runs Python's signal handlers now and then.
  void end_step() {
    if (--left_ == 0 && (left_ = interval_, Clock::now() - checked_at_ > std::chrono::milliseconds(100))) {
      Locked lock;
      if (PyErr_CheckSignals()) throw PythonError();
      checked_at_ = Clock::now();
    }
  }

 public:
  // Tells whether only ATen can read one of a schedule's inputs or outputs.
  static bool is_opaque(const Schedule& schedule) {
    auto is_one = [](const Layout& layout) { return layout.form >= Layout::kOpaque; };
    return std::any_of(schedule.inputs.begin(), schedule.inputs.end(), is_one) || std::any_of(schedule.outputs.begin(), schedule.outputs.end(), is_one);
  }
};

class LoopCall : RepeatedCall {
  const size_t carry_count_, x_count_;
  Tensors given_, results_;
  c10::SmallVector<std::pair<char*, int64_t>, 8> xs_, ys_;  // the address of each one's first row, and the bytes per row
  int64_t length_ = 0;

  // Allocates a contiguous result, with a row for each step unless it is a carry.
  void add_result(const Layout& layout, bool is_carry) {
    Numbers size = known(layout.size), stride(size.size() + !is_carry);
    if (!is_carry) size.insert(size.begin(), length_);
    for (int64_t dim = size.size() - 1, elements = 1; dim >= 0; dim--) {
      stride[dim] = elements, elements = multiply(elements, std::max<int64_t>(size[dim], 1));
    }
    const int64_t bytes = extent(size, stride, layout.dtype.itemsize());
    results_.push_back(new_tensor(new_storage(bytes), layout.dtype, size, stride, 0));
    ys_.emplace_back(static_cast<char*>(results_.back().storage().mutable_data()), is_carry ? bytes : bytes / length_);
    const bool is_like = !is_carry || fits(schedule_.inputs[results_.size() - 1], results_.back(), 0);
    if (!is_like || !fits(layout, results_.back(), !is_carry)) refuse("a step's result has an unexpected layout");
  }

  // Each carry takes the memory of its result, and leaves its own for the next step's.
  void pass_on() {
    c10::SmallVector<std::pair<c10::Storage, char*>, 8> next;
    for (size_t i = 0; i < carry_count_; i++) {
      next.emplace_back(slots_[schedule_.outputs[i].slot].storage, address(schedule_.outputs[i]));
    }
    for (size_t i = 0; i < carry_count_; i++) {
      c10::Storage& old = next[i].first;
      std::swap(old, slots_[i].storage), data(i) = next[i].second;
      const size_t slot = schedule_.outputs[i].slot;
      if (slot >= schedule_.inputs.size() && old.nbytes() == slots_[slot].storage.nbytes()) std::swap(old, slots_[slot].storage);
    }
  }

 public:
  LoopCall(const Schedule& schedule, c10::IntArrayRef symbols, c10::ArrayRef<PyObject*> tensors, size_t carries, size_t xs)
      : RepeatedCall(schedule, symbols), carry_count_(carries), x_count_(xs) {
    if (xs < 1 || carries + xs > tensors.size() || carries > schedule.outputs.size()) refuse("an input is missing");
    for (size_t i = 0; i < tensors.size(); i++) {
      const at::TensorBase& t = given_.emplace_back(unpack(tensors[i]));
      const bool is_x = i >= carries && i < carries + xs;
      if (!fits(schedule.inputs[i], t, is_x)) refuse("an input has an unexpected kind, dtype, sizes or strides");
      hold(i, t);
      if (i == carries) length_ = t.size(0);
      if (is_x && (t.size(0) != length_ || length_ < 1)) refuse("the inputs of a loop differ in length");
      if (is_x) xs_.emplace_back(data(i), t.stride(0) * t.itemsize());
    }
    for (size_t i = 0; i < schedule.outputs.size(); i++) add_result(schedule.outputs[i], i < carries);
  }

  PyObject* run_all(bool reverse) {
    const size_t once = int64_t(given_.size() - carry_count_ - x_count_) >= schedule_.shared ? schedule_.prologue : 0;
    unlock_if_long(length_);
    for (int64_t step = 0; step < length_; step++) {
      const int64_t row = reverse ? length_ - 1 - step : step;
      for (size_t i = 0; i < x_count_; i++) data(carry_count_ + i) = xs_[i].first + row * xs_[i].second;
      run(step ? once : 0);
      for (size_t i = carry_count_; i < ys_.size(); i++) {
        std::copy_n(address(schedule_.outputs[i]), ys_[i].second, ys_[i].first + row * ys_[i].second);
      }
      pass_on();
      end_step();
    }
    for (size_t i = 0; i < carry_count_; i++) std::copy_n(data(i), ys_[i].second, ys_[i].first);
    lock();
    return Py_XNewRef(to_tuple(results_).get());
  }
};

// (kernels, inputs, how many of those are carries and xs, reverse) -> the last carry and the stacked ys, or None if only
// ATen can read one of them
inline PyObject* run_loop(PyObject*, PyObject* const* args, Py_ssize_t) {
  return raising([&] {
    const Schedule& schedule = unwrap<Schedule>(PyCFunction_GET_SELF(args[0]));
    if (RepeatedCall::is_opaque(schedule)) return Py_NewRef(Py_None);
    const Numbers symbols = symbols_of(schedule, items(args[1]));
    LoopCall loop(schedule, symbols, items(args[1]).slice(symbols.size()), PyLong_AsLong(args[2]), PyLong_AsLong(args[3]));
    return loop.run_all(args[4] == Py_True);
  });
}

// `takes` numbers the schedule's tensors among the loop's inputs, which begin with the carry. `gives` numbers the next
// carry among this one and the schedule's outputs.
class WhileCall : RepeatedCall {
  struct Memory {
    c10::Storage storage;
    char* data;
  };
  const c10::IntArrayRef takes_, gives_;
  Tensors first_;  // the first carry, whose layouts every later one has
  c10::SmallVector<Memory, 8> carry_, next_;

  void pass_on() {
    for (size_t source : gives_) {
      const Layout* output = source < carry_.size() ? nullptr : &schedule_.outputs[source - carry_.size()];
      next_.push_back(output ? Memory{slots_[output->slot].storage, address(*output)} : carry_[source]);
    }
    carry_.swap(next_);
    for (size_t i = 0; i < takes_.size(); i++) {
      if (size_t(takes_[i]) < carry_.size()) slots_[i].storage = carry_[takes_[i]].storage, data(i) = carry_[takes_[i]].data;
    }
    for (Memory& old : next_) {  // a later round's outputs reuse what nothing holds any more
      for (const Layout& output : schedule_.outputs) {
        c10::Storage& storage = slots_[output.slot].storage;
        const bool is_free = old.storage && old.storage.use_count() == 1 && old.storage.nbytes() == storage.nbytes();
        if (is_free && size_t(output.slot) >= schedule_.inputs.size() && storage.use_count() > 1) storage = std::move(old.storage);
      }
    }
    next_.clear();
  }

 public:
  WhileCall(const Schedule& schedule, c10::IntArrayRef symbols, c10::IntArrayRef takes, c10::IntArrayRef gives)
      : RepeatedCall(schedule, symbols), takes_(takes), gives_(gives) {}

  // Tells whether the kernels can take these inputs, and give a carry that is like the first.
  bool take_all(c10::ArrayRef<PyObject*> inputs, size_t test) {
    for (size_t i = 0; i < gives_.size(); i++) {
      if (!is_tensor(inputs[i])) return false;
      const at::TensorBase& t = first_.emplace_back(unpack(inputs[i]));
      if (!is_plain(t) || t.requires_grad()) return false;
      carry_.push_back({t.storage(), static_cast<char*>(t.mutable_data_ptr())});
    }
    for (size_t i = 0; i < gives_.size(); i++) {
      const at::TensorBase &t = first_[i], *source = size_t(gives_[i]) < first_.size() ? &first_[gives_[i]] : nullptr;
      if (source ? source->dtype() != t.dtype() || source->sizes() != t.sizes() || source->strides() != t.strides()
                 : !fits(schedule_.outputs[gives_[i] - first_.size()], t, 0)) return false;
    }
    for (size_t i = 0; i < takes_.size(); i++) {
      if (!fits(schedule_.inputs[i], unpack(inputs[takes_[i]]), 0)) return false;
      hold(i, unpack(inputs[takes_[i]]));
    }
    return takes_.size() == input_count() && first_[test].scalar_type() == c10::kBool && first_[test].numel() == 1;
  }

  PyObject* run_while(size_t test, bool wanted) {
    for (int64_t rounds = 1; bool(*carry_[test].data) == wanted; rounds++) {
      if (!unlocked_) unlock_if_long(rounds);
      run(), pass_on(), end_step();
    }
    lock();
    for (size_t i = 0; i < first_.size(); i++) {
      auto& [storage, data] = carry_[i];
      if (data == first_[i].const_data_ptr()) continue;
      const int64_t offset = (data - static_cast<const char*>(storage.data())) / first_[i].itemsize();
      first_[i] = new_tensor(storage, first_[i].dtype(), first_[i].sizes(), first_[i].strides(), offset);
    }
    return Py_XNewRef(to_tuple(first_).get());
  }
};

// (kernels, takes, gives, the carry to test, its value while the loop goes on, the loop in Python, inputs) -> the last
// carry. Here `takes` begins with the symbols.
inline PyObject* run_while(PyObject*, PyObject* const* args, Py_ssize_t) {
  return raising([&] {
    const Schedule& schedule = unwrap<Schedule>(PyCFunction_GET_SELF(args[0]));
    const Numbers takes = numbers(args[1]), gives = numbers(args[2]);
    const auto inputs = items(args[6]);
    c10::SmallVector<PyObject*, 16> given;
    for (int64_t place : takes) given.push_back(inputs[place]);
    const Numbers symbols = symbols_of(schedule, given);
    if (!RepeatedCall::is_opaque(schedule)) {
      WhileCall loop(schedule, symbols, c10::IntArrayRef(takes).slice(symbols.size()), gives);
      if (loop.take_all(inputs, PyLong_AsLong(args[3]))) return loop.run_while(PyLong_AsLong(args[3]), args[4] == Py_True);
    }
    return PyObject_CallOneArg(args[5], args[6]);
  });
}

}  // namespace aotmod
