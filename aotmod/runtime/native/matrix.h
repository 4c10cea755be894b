// Matrices of float32, bfloat16 or float16 with any strides. They are read and written as float32.
namespace aotmod {

using Type = c10::ScalarType;

struct Matrix {
  char* data;
  Type type;
  int64_t rows, columns, row_step, column_step;

  bool is_float() const { return type == Type::Float; }
  int64_t itemsize() const { return is_float() ? 4 : 2; }
  template <typename T = float>
  T* at(int64_t i, int64_t j = 0) const { return reinterpret_cast<T*>(data) + i * row_step + j * column_step; }
  char* address(int64_t i, int64_t j) const { return data + (i * row_step + j * column_step) * itemsize(); }
  Matrix transposed() const { return {data, type, columns, rows, column_step, row_step}; }
  Matrix row_range(int64_t first, int64_t count) const { return {address(first, 0), type, count, columns, row_step, column_step}; }
  Matrix column_range(int64_t first, int64_t count) const { return transposed().row_range(first, count).transposed(); }
  bool has_dense_rows() const { return columns == 1 || column_step == 1; }
  template <typename Use>
  INLINE auto with_type(Use use) const { return is_float() ? use(0.f) : type == Type::Half ? use(c10::Half()) : use(c10::BFloat16()); }

  // Up to W elements of a row.
  INLINE Floats get(int64_t i, int64_t j, int64_t n) const {
    return is_float() && column_step == 1 ? load(at(i, j), n) : convert(i, j, n);
  }
  INLINE void put(int64_t i, int64_t j, Floats v, int64_t n) const {
    is_float() && column_step == 1 ? store(at(i, j), v, n) : convert(i, j, v, n);
  }

 private:
  [[gnu::noinline]] Floats convert(int64_t i, int64_t j, int64_t n) const {
    if (is_float() && column_step == 2) return load_every_other(at(i, j), n);
    alignas(Floats) char copy[sizeof(Floats)];
    const char* from = address(i, j);
    if (column_step != 1) {
      for (int lane = 0; lane < W && lane < n; lane++) move(copy + lane * itemsize(), address(i, j + lane));
      from = copy;
    }
    return with_type([&](auto zero) { return load(reinterpret_cast<const decltype(zero)*>(from), n); });
  }

  [[gnu::noinline]] void convert(int64_t i, int64_t j, Floats v, int64_t n) const {
    alignas(Floats) char copy[sizeof(Floats)];
    char* to = column_step == 1 ? address(i, j) : copy;
    with_type([&](auto zero) { store(reinterpret_cast<decltype(zero)*>(to), v, n); });
    for (int lane = 0; to == copy && lane < W && lane < n; lane++) move(address(i, j + lane), copy + lane * itemsize());
  }

  void move(char* to, const char* from) const { is_float() ? std::memcpy(to, from, 4) : std::memcpy(to, from, 2); }
};

// Room for one float32 matrix at a time, on the stack if it is small.
class Memory {
  static constexpr int64_t kFew = 512;
  alignas(Floats) float few_[kFew];
  std::unique_ptr<Floats[]> many_;
  int64_t capacity_ = kFew;

 public:
  Matrix matrix(int64_t rows, int64_t columns) {
    if (rows * columns > capacity_) many_.reset(new Floats[rows * columns / W + 1]), capacity_ = rows * columns;
    return {many_ ? reinterpret_cast<char*>(many_.get()) : reinterpret_cast<char*>(few_), Type::Float, rows, columns, columns, 1};
  }
};

// Calls visit(i, j, vector, n) for each stretch of each row, also where it is the columns that lie in a line.
template <typename Visit>
INLINE void for_vectors(const Matrix from, Visit visit) {
  if (from.has_dense_rows() || from.row_step != 1 || from.rows == 1) {
    const int64_t whole = from.column_step == 1 ? from.columns / W * W : 0;
    for (int64_t i = 0; i < from.rows; i++) {
      from.with_type([&](auto zero) __attribute__((always_inline)) {
        for (int64_t j = 0; j < whole; j += W) visit(i, j, load(from.at<decltype(zero)>(i) + j), W);
      });
      for (int64_t j = whole; j < from.columns; j += W) visit(i, j, from.get(i, j, from.columns - j), from.columns - j);
    }
    return;
  }
  const Matrix lines = from.transposed();
  for (int64_t j = 0; j < from.columns; j += W) {
    for (int64_t i = 0; i < from.rows; i += W) {
      if (from.is_float() && i + W <= from.rows && j + W <= from.columns) {
        Floats full[W];  // apart from `square`, so that it stays in registers
        UNROLLED for (int n = 0; n < W; n++) full[n] = load(lines.at(j + n) + i);
        transpose(full);
        UNROLLED for (int r = 0; r < W; r++) visit(i + r, j, full[r], W);
        continue;
      }
      Floats square[W];
      for (int n = 0; n < W; n++) square[n] = j + n < from.columns ? lines.get(j + n, i, from.rows - i) : Floats{};
      transpose(square);
      for (int r = 0; r < W && i + r < from.rows; r++) visit(i + r, j, square[r], from.columns - j);
    }
  }
}

[[gnu::noinline]] inline void assign(const Matrix to, const Matrix& from) {
  if (!to.has_dense_rows() && to.row_step == 1) return assign(to.transposed(), from.transposed());
  if (to.is_float() && to.column_step == 1) {
    return for_vectors(from, [=](int64_t i, int64_t j, Floats v, int64_t n) { store(to.at(i) + j, v, n); });
  }
  for_vectors(from, [&](int64_t i, int64_t j, Floats v, int64_t n) { to.put(i, j, v, n); });
}

// The matrix itself if its rows are dense floats, or else a copy of which they are.
inline Matrix float_rows(const Matrix& m, Memory& memory) {
  if (m.is_float() && m.has_dense_rows()) return m;
  Matrix copy = memory.matrix(m.rows, m.columns);
  assign(copy, m);
  return copy;
}

// The last two dimensions of a view. Missing ones, and those of size 1, are broadcast to rows by columns.
inline Matrix last_two(const View& v, Type half, int64_t offset, int64_t rows, int64_t columns) {
  auto step = [&](int dim, int64_t size) { return size == 1 ? 1 : dim < 0 || v.size[dim] == 1 ? 0 : v.stride[dim]; };
  return {v.data + offset * v.itemsize, v.itemsize == 4 ? Type::Float : half, rows, columns, step(v.rank - 2, rows), step(v.rank - 1, columns)};
}

inline Matrix last_two(const View& v, Type half, int64_t offset) {
  return last_two(v, half, offset, v.size[v.rank - 2], v.size[v.rank - 1]);
}

}  // namespace aotmod
