// Calls one driver for each step of a loop, with no tensor made between them. `repeat` in runtime/run/loop.py is the
// reference.
namespace aotmod {

class Steps final : public Call {
  static constexpr int64_t kSmallWeight = 1 << 16;  // elements
  struct Result {
    View whole;    // of a y, with a row for each step
    char* spare;   // of a carry, for the step that reads the other copy
    int64_t bytes;
  };
  PythonCall& outer_;
  const int symbol_count_, carry_count_, x_count_;
  std::vector<int64_t> symbols_;
  std::vector<View> inputs_;
  std::vector<int> dtypes_;  // by owner: of the inputs, and then of the tensors that a step makes
  std::vector<Result> results_;
  std::vector<View> blocks_;  // every step asks for the same memory in the same order
  std::vector<std::pair<View, View>> turned_;
  char* frame_ = nullptr;
  int64_t length_ = 0, row_ = 0;
  size_t next_block_ = 0, next_owner_ = 0, next_result_ = 0;
  bool is_first_ = true;

  static bool is_contiguous(const View& v) {
    int64_t step = 1;
    for (int dim = v.rank - 1; dim >= 0; step *= v.size[dim--]) {
      if (v.size[dim] == 0) return true;
      if (v.size[dim] != 1 && v.stride[dim] != step) return bytes(v) == 0;
    }
    return true;
  }

  static View row_of(View v) {
    std::copy(v.size + 1, v.size + v.rank, v.size), std::copy(v.stride + 1, v.stride + v.rank, v.stride);
    return v.rank--, v;
  }

  // A contiguous tensor for the caller, with a further dimension in front unless there are no rows.
  View make(const View& like, int64_t rows, int dtype) {
    if (like.rank + (rows > 0) > kMaxRank) refuse("a loop's result has too many dimensions");
    View v = like;
    if (rows) std::copy(like.size, like.size + like.rank, v.size + 1), v.size[0] = rows, v.rank++;
    for (int64_t dim = v.rank - 1, step = 1; dim >= 0; dim--) v.stride[dim] = step, step = multiply(step, std::max<int64_t>(v.size[dim], 1));
    return outer_.tensor_like(v, dtype);
  }

  // A product of a few rows is faster along the rows of the weight, and all steps can share one such copy.
  const View& by_rows(const View& b) {
    bool is_shared = b.owner >= symbol_count_ + carry_count_ + x_count_ && b.owner < int(inputs_.size());
    if (!is_shared || b.rank != 2 || b.stride[0] != 1 || b.itemsize != 4 || b.size[0] * b.size[1] > kSmallWeight || length_ < 8) return b;
    for (auto& [from, copy] : turned_) {
      if (from.data == b.data && std::equal(b.size, b.size + 2, from.size) && from.stride[1] == b.stride[1]) return copy;
    }
    View copy = outer_.scratch({b.size[0], b.size[1]}, {b.size[1], 1}, 4);
    for (int64_t n = 0; n < b.size[1]; n++) {
      for (int64_t k = 0; k < b.size[0]; k++) copy.floats()[k * b.size[1] + n] = b.floats()[n * b.stride[1] + k];
    }
    return turned_.emplace_back(b, copy).second;
  }

 public:
  Steps(PythonCall& outer, PyObject* inputs, int symbol_count, int carry_count, int x_count)
      : outer_(outer), symbol_count_(symbol_count), carry_count_(carry_count), x_count_(x_count) {
    for (int index = 0; index < PyList_GET_SIZE(inputs); index++) {
      bool is_symbol = index < symbol_count;
      if (is_symbol) symbols_.push_back(outer.integer(index));
      dtypes_.push_back(is_symbol ? -1 : int(unpack(PyList_GET_ITEM(inputs, index)).scalar_type()));
      inputs_.push_back(is_symbol ? View{} : outer.input(index, dtypes_.back(), false));
      if (!is_contiguous(inputs_.back())) refuse("an input of a loop is not contiguous");
    }
  }

  void run(void (*driver)(Call&), bool reverse) {
    if (x_count_ < 1 || symbol_count_ + carry_count_ + x_count_ > int(inputs_.size())) refuse("an input is missing");
    View *carry = &inputs_[symbol_count_], *xs = carry + carry_count_;
    c10::SmallVector<std::pair<char*, int64_t>, 8> rows;
    length_ = xs[0].size[0];
    for (int i = 0; i < x_count_; i++) {
      if (xs[i].rank < 1 || xs[i].size[0] != length_ || length_ < 1) refuse("the inputs of a loop differ in length");
      xs[i] = row_of(xs[i]);
      rows.emplace_back(xs[i].data, bytes(xs[i]));
    }
    for (int64_t step = 0; step < length_; step++, is_first_ = false) {
      row_ = reverse ? length_ - 1 - step : step;
      next_block_ = next_result_ = 0, next_owner_ = inputs_.size();
      for (int i = 0; i < x_count_; i++) xs[i].data = rows[i].first + row_ * rows[i].second;
      driver(*this);
      if (int(next_result_) < carry_count_) refuse("a step has lost a carry");
      for (int i = 0; i < carry_count_; i++) {
        Result& result = results_[i];
        char* read = is_first_ ? result.whole.data : carry[i].data;
        carry[i].data = std::exchange(result.spare, read);
      }
    }
    for (int i = 0; i < int(results_.size()); i++) {
      if (i < carry_count_ && results_[i].bytes) std::memmove(results_[i].whole.data, carry[i].data, results_[i].bytes);
      outer_.output(results_[i].whole);
    }
  }

  int64_t integer(int index) override { return symbols_.at(index); }

  View input(int index, int dtype, bool) override {
    if (is_first_ && (index >= int(inputs_.size()) || dtypes_[index] != dtype)) refuse("an input has an unexpected dtype");
    return inputs_[index];
  }

  void check_layout(const View& v, Sizes size, Sizes stride) override {
    if (is_first_) outer_.check_layout(v, size, stride);
  }

  void drop(int) override {}
  char* frame(size_t size) override { return is_first_ ? frame_ = outer_.frame(size) : frame_; }
  void expect(double operations) override { is_first_ ? outer_.expect(operations * length_) : void(); }
  int threads() override { return outer_.threads(); }
  void release(const View&) override {}

  View scratch_over(const View& input, Sizes size, Sizes stride) override { return scratch(size, stride, input.itemsize); }

  View scratch(Sizes size, Sizes stride, int64_t itemsize) override {
    if (is_first_) blocks_.push_back(outer_.scratch(size, stride, itemsize));
    return blocks_[next_block_++];
  }

  View tensor(Sizes size, Sizes stride, int64_t itemsize, int dtype) override {
    View v = scratch(size, stride, itemsize);
    if (is_first_) dtypes_.push_back(dtype);
    return v.owner = next_owner_++, v;
  }

  void output(const View& v) override {
    const bool is_carry = int(next_result_) < carry_count_;
    if (is_first_) {
      const View& before = inputs_[symbol_count_ + is_carry * next_result_];
      const int dtype = dtypes_.at(v.owner);
      bool is_like = v.rank == before.rank && std::equal(v.size, v.size + v.rank, before.size) && dtype == dtypes_[before.owner];
      if (!is_contiguous(v) || (is_carry && !is_like)) refuse("a step's result has an unexpected layout");
      char* spare = is_carry ? outer_.scratch({bytes(v)}, {1}, 1).data : nullptr;
      results_.push_back({make(v, is_carry ? 0 : length_, dtype), spare, bytes(v)});
    }
    const Result& result = results_[next_result_++];
    if (result.bytes) std::memcpy(is_carry ? result.spare : result.whole.data + row_ * result.bytes, v.data, result.bytes);
  }

  void output_integer(int64_t) override { refuse("an output is not a tensor"); }
  void output_none() override { refuse("an output is not a tensor"); }

  void matmul(int dtype, const View& out, const View& a, const View& b, const View* bias, float alpha, float beta) override {
    outer_.matmul(dtype, out, a, by_rows(b), bias, alpha, beta);
  }

  void convolution(const Convolution& problem, const View& out, const View& image, const View& weight, const View* bias) override {
    outer_.convolution(problem, out, image, weight, bias);
  }

  void attention(const Attention& problem, const View& out, const View* logsumexp) override { outer_.attention(problem, out, logsumexp); }

  void attention_backward(const Attention& problem, const View& out, const View& logsumexp, const View& grad_out,
                          const View* grad_query, const View* grad_key, const View* grad_value) override {
    outer_.attention_backward(problem, out, logsumexp, grad_out, grad_query, grad_key, grad_value);
  }
};

// (kernels, inputs, how many of those are symbols, carries and xs, reverse) -> the last carry and the stacked ys
inline PyObject* run_loop(PyObject*, PyObject* const* args, Py_ssize_t) {
  return raising([&] {
    PythonCall call(args[1]);
    const bool reverse = args[5] == Py_True;
    auto* driver = unwrap<Kernels>(PyCFunction_GET_SELF(args[0])).driver;
    Steps(call, args[1], PyLong_AsLong(args[2]), PyLong_AsLong(args[3]), PyLong_AsLong(args[4])).run(driver, reverse);
    return call.result();
  });
}

}  // namespace aotmod
