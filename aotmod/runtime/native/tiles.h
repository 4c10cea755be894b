// Three ways to multiply matrices on one thread, with sums in float32. matmul.h chooses among them.
// Weights may change at any time, so they are read on every call: there is no packed copy to go stale.
namespace aotmod {

// c = alpha * a @ b + beta * start. With a beta of 0, start is not read.
struct Product {
  Matrix c, a, b, start;
  float alpha, beta;

  Product transposed() const { return {c.transposed(), b.transposed(), a.transposed(), start.transposed(), alpha, beta}; }
  Product row_range(int64_t i, int64_t n) const { return {c.row_range(i, n), a.row_range(i, n), b, start.row_range(i, n), alpha, beta}; }
  Product column_range(int64_t j, int64_t n) const { return transposed().row_range(j, n).transposed(); }
  double work() const { return double(c.rows) * c.columns * a.columns; }

  INLINE void finish(int64_t i, int64_t j, Floats sums, int64_t n) const {
    if (beta == 0) return c.put(i, j, alpha * sums, n);
    c.put(i, j, alpha * sums + beta * (start.column_step ? start.get(i, j, n) : Floats{} + start.get(i, 0, 1)[0]), n);
  }
};

// By dots: for a few rows, where the columns of b are dense, as in a linear layer.

constexpr int kDotRows = 8;
constexpr int kBytesAhead = W == 16 ? 2048 : 256;  // of each stream, to prefetch: measured on Zen 5 and Zen 3

// Of two vectors. A bfloat16 is the upper half of a float, so its even or odd elements need no move between lanes.
template <int Half, typename T>
INLINE Floats load_half(const T* from) {
  if constexpr (!std::is_same_v<T, c10::BFloat16>) return load(from + Half * W);
  Bits pairs = (Bits)load(reinterpret_cast<const float*>(from));
  return (Floats)(Half ? pairs & 0xFFFF0000 : pairs << 16);
}

// A copy in the order in which `load_half` gives the elements of a bfloat16.
inline Matrix evens_first(const Matrix& m, Memory& memory) {
  const Matrix copy = memory.matrix(m.rows, m.columns);
  assign(copy, m);
  for (int64_t i = 0; i < m.rows; i++) {
    for (float* at = copy.at(i); at + 2 * W <= copy.at(i + 1); at += 2 * W) {
      Floats low = load(at), high = load(at + W);
      store(at, SHUFFLE(low, high, EVEN_LANES)), store(at + W, SHUFFLE(low, high, ODD_LANES));
    }
  }
  return copy;
}

// Adds R rows by C columns, which are `gap` apart, to every (W / R / C)th of the sums. Edges repeat their last line.
template <typename T, int R, int C>
INLINE void dots(Floats (&sums)[W], int offset, const Matrix& a, const Matrix& b, int64_t i, int64_t j, int64_t gap) {
  const float* left[R];
  const T* right[C];
  UNROLLED for (int r = 0; r < R; r++) left[r] = a.at(std::min(i + r, a.rows - 1));
  UNROLLED for (int n = 0; n < C; n++) right[n] = b.at<T>(0, std::min(j + n * gap, b.columns - 1));
  auto sum = [&](int r, int n) -> Floats& { return sums[(r * C + n) * (W / R / C) + offset]; };
  auto step = [&](int64_t k, int64_t count, auto weights) __attribute__((always_inline)) {
    Floats w[C];
    UNROLLED for (int n = 0; n < C; n++) w[n] = weights(right[n]);
    UNROLLED for (int r = 0; r < R; r++) {
      Floats x = in_register(load(left[r] + k, count));
      UNROLLED for (int n = 0; n < C; n++) sum(r, n) += x * w[n];
    }
  };
  int64_t k = 0;
  for (; k + 2 * W <= a.columns; k += 2 * W) {
    UNROLLED for (int n = 0; n < C; n++) __builtin_prefetch(right[n] + k + kBytesAhead / sizeof(T));
    step(k, W, [&](const T* column) { return load_half<0>(column + k); });
    step(k + W, W, [&](const T* column) { return load_half<1>(column + k); });
  }
  for (; k < a.columns; k += W) step(k, a.columns - k, [&](const T* column) { return load(column + k, a.columns - k); });
}

// For each of R rows and C streams: the sums of the W / R / C columns that come next in that stream.
template <typename T, int R, int C>
INLINE Floats dot_tile(const Matrix& a, const Matrix& b, int64_t i, int64_t j, int64_t gap) {
  Floats sums[W] = {};
  UNROLLED for (int offset = 0; offset < W / R / C; offset++) dots<T, R, C>(sums, offset, a, b, i, j + offset, gap);
  return totals(sums);
}

// The columns are read in C streams that lie far apart. The CPU's prefetcher follows each, which makes memory up to
// half as fast again as for neighbouring columns.
template <typename T, int R>
void by_dots_of(const Product p) {
  constexpr int C = std::min(W / R, 4), G = W / R / C;
  // `length` columns of each stream. Their sums lie side by side, and each vector of those is `spacing` columns on.
  auto round = [&](int64_t first, int64_t length, int64_t gap, int64_t spacing) {
    float sums[kDotRows][C * W];
    for (int64_t j = 0; j < length; j += G) {
      for (int i = 0; i < p.c.rows; i += R) {
        Floats tile = dot_tile<T, R, C>(p.a, p.b, i, first + j, gap);
        UNROLLED for (int n = 0; n < R * C; n++) std::memcpy(sums[i + n / C] + n % C * length + j, reinterpret_cast<char*>(&tile) + 4 * G * n, 4 * G);
      }
    }
    for (int i = 0; i < p.c.rows; i++) {
      for (int64_t n = 0, j = first; n < C && j < p.c.columns; n++, j += spacing) p.finish(i, j, load(sums[i] + n * W, p.c.columns - j), p.c.columns - j);
    }
  };
  const int64_t gap = p.c.columns / (C * W) * W, rest = (p.c.columns - C * gap + C * G - 1) / (C * G) * G;
  for (int64_t first = 0; first < gap; first += W) round(first, W, gap, gap);
  if (rest) round(C * gap, rest, rest, W);
}

// One row by a small matrix, whose streams would end before they gain speed. It is fetched in order, a page ahead.
inline void by_neighbours(const Product p) {
  const char* ahead = p.b.data + 4096;
  for (int64_t j = 0; j < p.c.columns; j += W) {
    Floats sums[W] = {};
    for (int64_t k = 0; k < p.a.columns; k += W) {
      UNROLLED for (int line = 0; line < W * W / 16; line++, ahead += 64) __builtin_prefetch(ahead);
      UNROLLED for (int n = 0; n < W; n++) sums[n] += load(p.a.at(0) + k) * load(p.b.at(0, j + n) + k);
    }
    p.finish(0, j, totals(sums), W);
  }
}

inline void by_dots(Product p) {
  Memory memory;
  p.a = (p.b.type == Type::BFloat16 ? evens_first : float_rows)(p.a, memory);
  const bool is_whole = p.b.is_float() && p.b.rows % W == 0 && p.b.columns % W == 0 && p.b.column_step == p.b.rows;
  if (is_whole && p.c.rows == 1 && p.work() <= (1 << 16)) return by_neighbours(p);
  p.b.with_type([&](auto zero) {
    using T = decltype(zero);
    const bool by_twos = p.c.rows == 2 || (p.b.is_float() && p.c.rows > 4 && p.c.rows <= 6);  // each pass converts b again
    (p.c.rows == 1 ? by_dots_of<T, 1> : by_twos ? by_dots_of<T, 2> : by_dots_of<T, 4>)(p);
  });
}

// By rows: for a few rows, or a small product, as sums of scaled rows of b.

// R rows at a time from `i` up to `end`, V vectors wide. Only a sole vector may be partial, and only four rows.
template <int R, int V>
inline void row_tiles(const Product& p, const Matrix a, const Matrix b, int64_t first, int64_t i, int64_t end) {
  const Matrix c = p.c, start = p.start;
  const float alpha = p.alpha, beta = p.beta;
  const int64_t last = V == 1 ? b.columns : W;
  const bool is_plain = c.is_float() && c.column_step == 1 && last == W && (beta == 0 || (start.is_float() && start.column_step == 1));
  for (; i < end; i += R) {
    const float* left[R];
    UNROLLED for (int r = 0; r < R; r++) left[r] = r ? left[r - 1] + (R > 4 || i + r < end ? a.row_step : 0) : a.at(i);
    Floats sums[R][V] = {};
    for (int64_t k = 0; k < a.columns; k++) {
      Floats w[V];
      UNROLLED for (int v = 0; v < V; v++) w[v] = in_register(load(b.at(k) + v * W, last));
      UNROLLED for (int r = 0; r < R; r++) {
        UNROLLED for (int v = 0; v < V; v++) sums[r][v] += left[r][k * a.column_step] * w[v];
      }
    }
    if (is_plain && (R > 4 || i + R <= end)) {  // with a depth of a few tokens, `finish` would take longer than the sums
      float* to = c.at(i) + first;
      const float* from = start.at(i) + first;
      UNROLLED for (int r = 0; r < R; r++, to += c.row_step, from += start.row_step) {
        UNROLLED for (int v = 0; v < V; v++) store(to + v * W, beta == 0 ? alpha * sums[r][v] : alpha * sums[r][v] + beta * load(from + v * W));
      }
      continue;
    }
    Floats kept[R][V];  // indexing `sums` in a loop would take it out of the registers
    UNROLLED for (int n = 0; n < R * V; n++) kept[n / V][n % V] = sums[n / V][n % V];
    for (int r = 0; r < R && i + r < end; r++) {
      for (int v = 0; v < V; v++) p.finish(i + r, first + v * W, kept[r][v], last);
    }
  }
}

inline void by_rows(const Product p) {
  Memory memory_a, memory_b;
  const Matrix a = p.a.is_float() ? p.a : float_rows(p.a, memory_a);
  const int64_t by_sixes = a.rows / 6 * 6 - (a.rows > 6 && (a.rows - 1) % 6 < 2 ? 6 : 0);  // the rest go by fours
  for (int64_t j = 0, n; j < p.c.columns; j += n) {
    int64_t left = p.c.columns - j;
    n = left >= 4 * W && (W == 16 || a.rows == 1) ? 4 * W : left >= 2 * W ? 2 * W : std::min<int64_t>(left, W);
    Matrix b = float_rows(p.b.column_range(j, n), memory_b);
    if (n == 4 * W) {
      (a.rows == 1 ? row_tiles<1, 4> : row_tiles<4, W == 16 ? 4 : 2>)(p, a, b, j, 0, a.rows);
    } else if (n == 2 * W) {
      if (by_sixes) row_tiles<6, 2>(p, a, b, j, 0, by_sixes);
      row_tiles<4, 2>(p, a, b, j, by_sixes, a.rows);
    } else {
      row_tiles<4, 1>(p, a, b, j, 0, a.rows);
    }
  }
}

// By panels: a is copied, so that each of its columns is up to three vectors. Elements of b are broadcast against them.

constexpr int kGroup = W == 16 ? 16 : 24;  // columns
constexpr int64_t kPanelBytes = (W == 16 ? 384 : 192) << 10;  // of all that are in use at a time, which should stay in the second cache

// Memory that will soon be needed, fetched at a steady pace.
struct Prefetch {
  const char* next;
  int64_t pace;
};

// The rows of `lines` are a group of columns of b. Those of `out` get the sums for each, plus those of any `start`.
template <int V>
void panel_tiles(const Matrix out, const Matrix* start, const float* panel, const Matrix& lines, Prefetch& prefetch) {
  constexpr int N = W == 16 ? 8 : V == 3 ? 4 : 6;  // as many sums as there are registers for
  for (int first = 0; first < lines.rows; first += N) {
    const float* right[N];
    UNROLLED for (int n = 0; n < N; n++) right[n] = lines.at(std::min<int64_t>(first + n, lines.rows - 1));
    Floats sums[N][V] = {};
    auto [ahead, pace] = prefetch;
    for (int64_t k = 0; k < lines.columns; k++, ahead += pace) {
      __builtin_prefetch(ahead, 0, 2);
      Floats x[V];
      UNROLLED for (int v = 0; v < V; v++) x[v] = in_register(load(panel + (k * V + v) * W));
      UNROLLED for (int n = 0; n < N; n++) {
        UNROLLED for (int v = 0; v < V; v++) sums[n][v] += x[v] * right[n][k];
      }
    }
    prefetch.next = ahead;
    UNROLLED for (int n = 0; n < N; n++) {
      if (first + n >= lines.rows) break;
      if (const float* from = start ? start->at(first + n) : nullptr) {
        UNROLLED for (int v = 0; v < V; v++) sums[n][v] += start->column_step ? load(from + v * W) : Floats{} + *from;
      }
      UNROLLED for (int v = 0; v < V; v++) store(out.at(first + n) + v * W, sums[n][v]);
    }
  }
}

// How many rows the next panel takes. One that is a single vector wide would keep the multipliers waiting.
inline int64_t panel_rows(int64_t left) { return left > 3 * W && left <= 4 * W ? 2 * W : std::min<int64_t>(left, 3 * W); }
inline int64_t whole_vectors(int64_t n) { return (n + W - 1) / W * W; }

[[gnu::noinline]] inline void finish_all(const Product p, const Matrix& sums) {
  if (p.c.column_step != 1 && p.c.row_step == 1) return finish_all(p.transposed(), sums.transposed());
  for_vectors(sums, [&](int64_t i, int64_t j, Floats v, int64_t n) { p.finish(i, j, v, n); });
}

inline void by_one_panel(const Product& p, const float* panel, const Matrix& lines, Prefetch& prefetch) {
  const auto tiles = p.c.rows > 2 * W ? panel_tiles<3> : p.c.rows > W ? panel_tiles<2> : panel_tiles<1>;
  const Matrix start = p.start.transposed();
  const bool adds = p.beta == 1 && start.is_float() && start.column_step <= 1;
  if (p.c.is_float() && p.c.row_step == 1 && p.c.rows % W == 0 && p.alpha == 1 && (p.beta == 0 || adds)) {
    return tiles(p.c.transposed(), adds ? &start : nullptr, panel, lines, prefetch);
  }
  alignas(Floats) float memory[kGroup][3 * W];
  const Matrix sums{reinterpret_cast<char*>(memory), Type::Float, p.c.columns, p.c.rows, 3 * W, 1};
  for (int64_t row = 0; p.c.column_step == 1 && row < p.c.rows; row++) __builtin_prefetch(p.c.address(row, 0), 1, 2);
  tiles(sums, nullptr, panel, lines, prefetch);
  finish_all(p, sums.transposed());
}

// pack(to, first) copies the rows of a from the first on. It may have them from elsewhere than p.a, and may put
// anything in the rest of each column's last vector.
inline void by_panels(const Product& p, c10::function_ref<void(const Matrix&, int64_t)> pack) {
  const int64_t depth = p.b.rows, block = std::max<int64_t>(kPanelBytes / 4 / std::max<int64_t>(depth, 1) / (3 * W), 1) * 3 * W;
  // A few rows that would fill little of a last vector go by dots, while their columns are in the cache.
  const int64_t spare = p.c.rows > W && p.c.rows % W <= W / 4 && depth >= 8 * W ? p.c.rows % W : 0, end = p.c.rows - spare;
  Memory panel_memory, line_memory, spare_memory;
  Product last = p.row_range(end, spare);
  if (spare) {
    last.a = panel_memory.matrix(depth, W).column_range(0, spare).transposed();
    pack(last.a, end);
    Matrix packed = std::exchange(last.a, spare_memory.matrix(spare, depth));
    assign(last.a, packed);
  }
  for (int64_t first = 0, rows; first < end; first += rows) {
    rows = end - first <= block + W ? end - first : block;
    float* panels = panel_memory.matrix(whole_vectors(rows), depth).at(0);
    for (int64_t i = 0, n; i < rows; i += n) {
      n = panel_rows(rows - i);
      if (n % W) std::memset(panels + i * depth, 0, 4 * whole_vectors(n) * depth);
      pack({reinterpret_cast<char*>(panels + i * depth), Type::Float, n, depth, 1, whole_vectors(n)}, first + i);
    }
    for (int64_t j = 0; j < p.c.columns; j += kGroup) {
      int64_t columns = std::min<int64_t>(kGroup, p.c.columns - j), passes = (rows + 3 * W - 1) / (3 * W);
      Matrix lines = float_rows(p.b.column_range(j, columns).transposed(), line_memory);
      Prefetch prefetch{p.b.address(0, j + kGroup), p.b.column_step == depth ? ((W == 16 ? 8 : 6) * p.b.itemsize() + passes - 1) / passes : 0};
      for (int64_t i = 0, n; i < rows; i += n) {
        n = panel_rows(rows - i);
        by_one_panel(p.row_range(first + i, n).column_range(j, columns), panels + i * depth, lines, prefetch);
      }
      if (spare && first == 0) {
        Product part = last.column_range(j, columns);
        part.b = lines.transposed();
        by_dots(part);
      }
    }
  }
}

inline void by_panels(const Product& p) {
  by_panels(p, [&](const Matrix& to, int64_t first) { assign(to, p.a.row_range(first, to.rows)); });
}

}  // namespace aotmod
