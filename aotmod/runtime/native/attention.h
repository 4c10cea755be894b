// Attention in float32, for a block of queries and a block of keys at a time. The forward also reads and writes 16 bits.
#include <cmath>

namespace aotmod {

constexpr int64_t kQueryBlock = 64, kKeyBlock = 1024;

// 2^n * e^r with |r| <= ln(2) / 2, by Taylor's series. For x <= 0 or nearly so. NaN stays NaN.
inline Floats exponential(Floats x) {
  constexpr float kRound = 12582912;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  Floats shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats sum = r * (1 / 5040.f) + 1 / 720.f;
  for (float term : {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f}) sum = sum * r + term;
  Floats power = (Floats)(((Ints)shifted + 127) << 23);
  return x < -87.f ? Floats{} : sum * power;
}

inline float largest(const float* row, int64_t n) {
  Floats best = Floats{} - INFINITY;
  auto keep = [&](Floats v) { best = v > best ? v : best; };
  for (int64_t j = 0; j < n; j += W) keep(first_lanes(n - j) ? load(row + j, n - j) : best);
  UNROLLED for (int count = W; count > 1; count /= 2) {
    Floats odd = SHUFFLE(best, best, ODD_LANES);
    best = SHUFFLE(best, best, EVEN_LANES);
    keep(odd);
  }
  return best[0];
}

// Replaces the first n scores by exp(score - shift), and the rest by zeros. Returns their sum.
inline float exponentiate(float* row, int64_t n, int64_t width, float shift) {
  Floats sum = {};
  for (int64_t j = 0; j < width; j += W) {
    Floats v = j < n ? exponential(load(row + j, width - j) - shift) : Floats{};
    v = first_lanes(n - j) ? v : Floats{};
    store(row + j, v, width - j);
    sum += v;
  }
  return total(sum);
}

// One query head of one batch entry.
struct Head {
  const Attention& problem;
  int64_t batch, head;

  int64_t offset(const View& v) const {  // keys and values may have fewer heads, and a mask may have only one
    return (v.size[0] == 1 ? 0 : batch * v.stride[0]) + head * v.size[1] / problem.query.size[1] * v.stride[1];
  }
  Matrix of(const View& v) const { return last_two(v, Type(problem.dtype), offset(v)); }
  float& per_row(const View& v, int64_t i) const { return v.floats()[offset(v) + i * v.stride[2]]; }
  int64_t visible(int64_t i) const { return problem.causal ? std::min(i + 1, problem.key.size[2]) : problem.key.size[2]; }
};

// Some queries of a head against some of the keys that they see.
struct Tile {
  const Head& head;
  int64_t first, rows, first_key, columns;

  Tile(const Head& head, int64_t first, int64_t first_key)
      : head(head), first(first), rows(std::min(kQueryBlock, head.problem.query.size[2] - first)), first_key(first_key),
        columns(std::min(kKeyBlock, head.visible(first + rows - 1) - first_key)) {}

  bool is_last() const { return first_key + columns == head.visible(first + rows - 1); }
  Matrix by_query(const View& v) const { return head.of(v).row_range(first, rows); }
  Matrix by_key(const View& v) const { return head.of(v).row_range(first_key, columns); }
  int64_t visible(int64_t i) const { return std::min(columns, head.visible(first + i) - first_key); }

  Matrix scores(Memory& memory) const {
    const Attention& p = head.problem;
    Matrix result = memory.matrix(rows, columns);
    Matrix mask = result;
    if (const View* v = p.mask) {
      mask = last_two(*v, Type(p.dtype), v->rank == 4 ? head.offset(*v) : 0, p.query.size[2], p.key.size[2]);
      mask = mask.row_range(first, rows).column_range(first_key, columns);
    }
    multiply({result, by_query(p.query), by_key(p.key).transposed(), mask, float(p.scale), p.mask ? 1.f : 0.f});
    return result;
  }
};

inline double attention_work(const Attention& p) {
  return double(p.query.size[0]) * p.query.size[1] * p.query.size[2] * p.query.size[3] * p.key.size[2];
}

// Each row keeps its largest score so far, and the sum of its weights relative to that score.
inline void attend(const Head& head, int64_t first, Memory& memory, const View& out, const View* logsumexp) {
  float peaks[kQueryBlock], sums[kQueryBlock];
  Memory partial;
  for (int64_t first_key = 0;; first_key += kKeyBlock) {
    Tile tile(head, first, first_key);
    Matrix weights = tile.scores(memory), mixed = tile.by_query(out);
    bool last = tile.is_last();
    if (!mixed.is_float() && (first_key || !last)) mixed = partial.matrix(mixed.rows, mixed.columns);
    for (int64_t i = 0; i < tile.rows; i++) {
      float peak = std::max(first_key ? peaks[i] : -INFINITY, largest(weights.at(i), tile.visible(i)));
      float shift = peak == -INFINITY ? 0 : peak;  // a row that is masked out whole gives zeros, as in ATen
      float sum = exponentiate(weights.at(i), tile.visible(i), tile.columns, shift), earlier = 0;
      if (first_key) earlier = std::exp(peaks[i] - shift), sum += earlier * sums[i];
      peaks[i] = peak, sums[i] = sum;
      if (last) {
        if (sum == 0) sum = 1;
        assign(weights.row_range(i, 1), weights.row_range(i, 1), 1 / sum);
        earlier /= sum;
        if (logsumexp) head.per_row(*logsumexp, first + i) = shift + std::log(sum);
      }
      if (first_key) assign(mixed.row_range(i, 1), mixed.row_range(i, 1), earlier);
    }
    multiply({last ? tile.by_query(out) : mixed, weights, tile.by_key(head.problem.value), mixed, 1, first_key ? 1.f : 0.f});
    if (last) return;
  }
}

inline void check_sizes(const Attention& p) {
  const int64_t *q = p.query.size, *k = p.key.size, *v = p.value.size;
  bool fit = q[0] == k[0] && k[0] == v[0] && k[1] == v[1] && k[1] > 0 && q[1] % k[1] == 0 && k[2] == v[2];
  const int64_t scores[] = {q[0], q[1], q[2], k[2]};
  for (int dim = 0; p.mask && dim < p.mask->rank; dim++) {
    fit = fit && (p.mask->size[dim] == 1 || p.mask->size[dim] == scores[4 - p.mask->rank + dim]);
  }
  if (!fit || q[3] != k[3] || k[3] != v[3]) refuse("the sizes of attention's operands do not match");
}

inline void attention(const Attention& p, const View& out, const View* logsumexp) {
  check_sizes(p);
  int64_t heads = p.query.size[1];
  for_each(p.query.size[0] * heads, attention_work(p) > (1 << 14), [&](int64_t index) {
    Head head{p, index / heads, index % heads};
    Memory memory;
    for (int64_t first = 0; first < p.query.size[2]; first += kQueryBlock) attend(head, first, memory, out, logsumexp);
  });
}

inline float dot(const Matrix& a, const Matrix& b, int64_t i) {
  Floats sums = {};
  if (a.column_step == 1 && b.column_step == 1) {
    for (int64_t j = 0; j < a.columns; j += W) sums += load(a.at(i) + j, a.columns - j) * load(b.at(i) + j, a.columns - j);
  } else {
    for (int64_t j = 0; j < a.columns; j++) sums[0] += a.at(i)[j * a.column_step] * b.at(i)[j * b.column_step];
  }
  return total(sums);
}

inline void attention_backward(const Attention& p, const View& out, const View& logsumexp, const View& grad_out,
                               const View* grad_query, const View* grad_key, const View* grad_value) {
  check_sizes(p);
  for (const View* sum : {grad_key, grad_value}) {
    if (sum && bytes(*sum)) std::memset(sum->data, 0, bytes(*sum));
  }
  auto add_gradients = [&](const Tile& tile, Memory& weight_memory, Memory& slope_memory) {
    Matrix weights = tile.scores(weight_memory), slopes = slope_memory.matrix(tile.rows, tile.columns);
    multiply(slopes, tile.by_query(grad_out), tile.by_key(p.value).transposed(), 1, false);
    for (int64_t i = 0; i < tile.rows; i++) {
      exponentiate(weights.at(i), tile.visible(i), tile.columns, tile.head.per_row(logsumexp, tile.first + i));
      float mean = dot(tile.by_query(grad_out), tile.by_query(out), i);
      for (int64_t j = 0, n = tile.columns; j < n; j += W) {
        store(slopes.at(i) + j, load(weights.at(i) + j, n - j) * (load(slopes.at(i) + j, n - j) - mean), n - j);
      }
    }
    if (grad_value) multiply(tile.by_key(*grad_value), weights.transposed(), tile.by_query(grad_out), 1, true);
    if (grad_query) multiply(tile.by_query(*grad_query), slopes, tile.by_key(p.key), p.scale, tile.first_key > 0);
    if (grad_key) multiply(tile.by_key(*grad_key), slopes.transposed(), tile.by_query(p.query), p.scale, true);
  };
  // One thread takes all the query heads that share a key head, since they add to the same gradients.
  int64_t groups = p.key.size[1];
  for_each(p.query.size[0] * groups, attention_work(p) > (1 << 14), [&](int64_t index) {
    Memory weight_memory, slope_memory;
    for (int64_t member = 0, group = p.query.size[1] / groups; member < group; member++) {
      Head head{p, index / groups, index % groups * group + member};
      for (int64_t first = 0; first < p.query.size[2]; first += kQueryBlock) {
        for (int64_t first_key = 0;; first_key += kKeyBlock) {
          Tile tile(head, first, first_key);
          add_gradients(tile, weight_memory, slope_memory);
          if (tile.is_last()) break;
        }
      }
    }
  });
}

}  // namespace aotmod
