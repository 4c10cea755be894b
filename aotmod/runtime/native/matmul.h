// Float32 matrix products. With few rows, calling BLAS costs more than the arithmetic, so those are done here.
// Weights are read in place on every call: there is no packed copy to go stale.
#pragma GCC optimize("fp-contract=fast")

#include <algorithm>
#include <cstring>
#include <vector>

extern "C" __attribute__((weak)) void sgemm_(const char*, const char*, const int*, const int*, const int*, const float*,
                                             const float*, const int*, const float*, const int*, const float*, float*,
                                             const int*);

namespace aotmod {

#if defined(__AVX512F__)
constexpr int W = 16;
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX2__)
constexpr int W = 8;
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#else
constexpr int W = 4;
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * W)));
typedef int Ints __attribute__((vector_size(4 * W)));

inline Ints first_lanes(int64_t n) { return (Ints{EVEN_LANES} >> 1) < static_cast<int>(std::min<int64_t>(n, W)); }

// The first n floats, then zeros.
inline Floats load(const float* from, int64_t n = W) {
  Floats v = {};
#ifdef __AVX512F__
  if (n < W) return __builtin_ia32_loadups512_mask(from, v, (1u << n) - 1);
#elif defined(__AVX2__)
  if (n < W) return __builtin_ia32_maskloadps256(reinterpret_cast<const Floats*>(from), first_lanes(n));
#endif
  n < W ? std::memcpy(&v, from, 4 * n) : std::memcpy(&v, from, sizeof v);
  return v;
}

inline void store(float* to, Floats v, int64_t n = W) {
#ifdef __AVX512F__
  if (n < W) return __builtin_ia32_storeups512_mask(to, v, (1u << n) - 1);
#elif defined(__AVX2__)
  if (n < W) return __builtin_ia32_maskstoreps256(reinterpret_cast<Floats*>(to), first_lanes(n), v);
#endif
  n < W ? std::memcpy(to, &v, 4 * n) : std::memcpy(to, &v, sizeof v);
}

// Sums neighbouring lanes: those of a fill the lower half, and those of b the upper.
inline Floats fold(Floats a, Floats b) { return SHUFFLE(a, b, EVEN_LANES) + SHUFFLE(a, b, ODD_LANES); }

struct Matrix {
  float* data;
  int64_t rows, columns, row_step, column_step;

  float* row(int64_t i) const { return data + i * row_step; }
  Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }
  Matrix row_range(int64_t first, int64_t count) const { return {row(first), count, columns, row_step, column_step}; }
  bool row_major() const { return (columns == 1 || column_step == 1) && (rows == 1 || row_step >= columns); }
  int leading() const { return rows == 1 ? columns : row_step; }
};

inline void assign(const Matrix& to, const Matrix& from, float factor) {
  for (int64_t i = 0; i < to.rows; i++) {
    float *target = to.row(i), *source = from.row(i);
    if (to.column_step == 1 && from.column_step == 1) {
      for (int64_t j = 0; j < to.columns; j += W) {
        store(target + j, factor * load(source + j, to.columns - j), to.columns - j);
      }
    } else {
      for (int64_t j = 0; j < to.columns; j++) target[j * to.column_step] = factor * source[j * from.column_step];
    }
  }
}

inline Matrix packed(const Matrix& m, std::vector<float>& memory) {
  memory.resize(m.rows * m.columns);
  Matrix copy{memory.data(), m.rows, m.columns, m.columns, 1};
  assign(copy, m, 1);
  return copy;
}

inline void finish(float* to, Floats sum, int64_t n, float alpha, bool accumulate) {
  store(to, accumulate ? alpha * sum + load(to, n) : alpha * sum, n);
}

// R rows of a times W / R columns of b, both contiguous along k, as in a linear layer. Edges repeat their last line.
template <int R>
inline void dot_tile(const Matrix& c, const Matrix& a, const Matrix& b, int64_t i, int64_t j, float alpha, bool add) {
  constexpr int C = W / R;
  const float *left[R], *right[C];
  UNROLLED for (int r = 0; r < R; r++) left[r] = a.row(std::min(i + r, c.rows - 1));
  UNROLLED for (int n = 0; n < C; n++) right[n] = b.data + std::min(j + n, c.columns - 1) * b.column_step;
  Floats sums[W] = {};
  auto step = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Floats x[R];
    UNROLLED for (int r = 0; r < R; r++) x[r] = load(left[r] + k, count);
    UNROLLED for (int n = 0; n < C; n++) {
      __builtin_prefetch(right[n] + k + C * b.column_step, 0, 2);
      Floats w = load(right[n] + k, count);
      UNROLLED for (int r = 0; r < R; r++) sums[r * C + n] += x[r] * w;
    }
  };
  int64_t k = 0;
  for (; k + W <= a.columns; k += W) step(k, W);
  if (k < a.columns) step(k, a.columns - k);
  UNROLLED for (int count = W / 2; count > 0; count /= 2) {
    UNROLLED for (int n = 0; n < count; n++) sums[n] = fold(sums[2 * n], sums[2 * n + 1]);
  }
  float totals[W];
  store(totals, alpha * sums[0]);
  for (int r = 0; r < R && i + r < c.rows; r++) {
    float* to = c.row(i + r) + j;
    if (!add && j + C <= c.columns) {
      std::memcpy(to, totals + r * C, 4 * C);
    } else {
      for (int n = 0; n < C && j + n < c.columns; n++) to[n] = totals[r * C + n] + (add ? to[n] : 0);
    }
  }
}

template <int R>
void by_dots(const Matrix& c, const Matrix& a, const Matrix& b, float alpha, bool add, bool parallel) {
  constexpr int C = W / R;
  for_each((c.columns + C - 1) / C, parallel, [&](int64_t tile) {
    for (int64_t i = 0; i < c.rows; i += R) dot_tile<R>(c, a, b, i, tile * C, alpha, add);
  });
}

// Four rows of c, V vectors wide, as sums of scaled rows of b. Only the last vector may be partial.
template <int V>
inline void row_tile(const Matrix& c, const Matrix& a, const Matrix& b, int64_t j, int64_t last, float alpha, bool add) {
  for (int64_t i = 0; i < c.rows; i += 4) {
    const float* left[4];
    UNROLLED for (int r = 0; r < 4; r++) left[r] = a.row(std::min(i + r, c.rows - 1));
    Floats sums[4][V] = {};
    for (int64_t k = 0; k < a.columns; k++) {
      UNROLLED for (int v = 0; v < V; v++) {
        Floats w = load(b.row(k) + j + v * W, v == V - 1 ? last : W);
        UNROLLED for (int r = 0; r < 4; r++) sums[r][v] += left[r][k * a.column_step] * w;
      }
    }
    UNROLLED for (int r = 0; r < 4; r++) {
      if (i + r >= c.rows) break;
      UNROLLED for (int v = 0; v < V; v++) finish(c.row(i + r) + j + v * W, sums[r][v], v == V - 1 ? last : W, alpha, add);
    }
  }
}

inline void by_rows(const Matrix& c, const Matrix& a, const Matrix& b, float alpha, bool add) {
  constexpr int V = W == 16 ? 4 : 2;  // as many sums as there are registers for
  int64_t j = 0;
  for (; j + V * W <= c.columns; j += V * W) row_tile<V>(c, a, b, j, W, alpha, add);
  for (; j < c.columns; j += W) row_tile<1>(c, a, b, j, c.columns - j, alpha, add);
}

inline void by_blas(const Matrix& c, const Matrix& a, const Matrix& b, float alpha, bool add) {
  int m = c.rows, n = c.columns, k = a.columns, ldc = c.leading();
  int lda = (a.row_major() ? a : a.transposed()).leading(), ldb = (b.row_major() ? b : b.transposed()).leading();
  float beta = add;
  sgemm_(b.row_major() ? "N" : "T", a.row_major() ? "N" : "T", &n, &m, &k, &alpha, b.data, &ldb, a.data, &lda, &beta,
         c.data, &ldc);
}

// c = alpha * a @ b, or with `add`, c += alpha * a @ b. Any strides will do.
inline void product(Matrix c, Matrix a, Matrix b, float alpha, bool add) {
  if (c.rows == 0 || c.columns == 0) return;
  std::vector<float> memory_a, memory_b;
  if (!c.row_major()) {
    if (c.transposed().row_major()) return product(c.transposed(), b.transposed(), a.transposed(), alpha, add);
    Matrix dense = packed(c, memory_a);
    product(dense, a, b, alpha, add);
    return assign(c, dense, 1);
  }
  if (!b.row_major() && !b.transposed().row_major()) b = packed(b, memory_b);
  int64_t weights = b.rows * b.columns, work = c.rows * weights;
  bool dots = b.transposed().row_major() && (!b.row_major() || b.columns == 1);
  bool small = work <= (1 << 17) || (dots ? c.rows <= 8 : c.rows <= 4 && weights <= (1 << 16));
  // For one row, BLAS starts threads on some CPUs only. So leave that choice to it, or do without.
  bool alone = c.rows == 1 && weights >= (1 << 16) && at::get_num_threads() > 1 && !has_team();
  if (alone && weights >= (1 << 20)) small = false;
  bool fits_blas = std::max({a.row_step, a.column_step, b.row_step, b.column_step, c.row_step, c.rows, weights}) < (1LL << 31);
  if (!small && sgemm_ && fits_blas) {
    if (c.rows > 1) has_team() = true;
    return by_blas(c, a.row_major() || a.transposed().row_major() ? a : packed(a, memory_a), b, alpha, add);
  }
  if (!dots) return by_rows(c, a, b, alpha, add);
  if (a.columns > 1 && a.column_step != 1) a = packed(a, memory_a);
  bool parallel = weights >= (1 << 16) && !alone;
  (c.rows == 1 ? by_dots<1> : c.rows == 2 ? by_dots<2> : by_dots<4>)(c, a, b, alpha, add, parallel);
}

// The last two dimensions of a view. Missing ones, and those of size 1, are broadcast to rows by columns.
inline Matrix last_two(const View& v, int64_t offset, int64_t rows, int64_t columns) {
  auto step = [&](int dim) { return dim < 0 || v.size[dim] == 1 ? 0 : v.stride[dim]; };
  return {v.floats() + offset, rows, columns, step(v.rank - 2), step(v.rank - 1)};
}

inline Matrix last_two(const View& v, int64_t offset) {
  return last_two(v, offset, v.size[v.rank - 2], v.size[v.rank - 1]);
}

inline double matmul_work(const View& out, const View& a) {
  return double(out.size[0]) * out.size[1] * (out.rank == 3 ? out.size[2] : 1) * a.size[a.rank - 1];
}

inline void matmul(const View& out, const View& a, const View& b, const View* bias, float alpha, float beta) {
  int64_t batches = out.rank == 3 ? out.size[0] : 1;
  for_each(batches, matmul_work(out, a) > (1 << 17) && batches >= at::get_num_threads(), [&](int64_t i) {
    auto offset = [&](const View& v) { return v.rank == 3 && v.size[0] > 1 ? i * v.stride[0] : 0; };
    Matrix c = last_two(out, offset(out));
    bool add = bias && beta != 0;
    if (add) assign(c, last_two(*bias, offset(*bias), c.rows, c.columns), beta);
    product(c, last_two(a, offset(a)), last_two(b, offset(b)), alpha, add);
  });
}

}  // namespace aotmod
