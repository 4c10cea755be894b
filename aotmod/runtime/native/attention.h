// Attention in float32, for a block of queries and a block of keys at a time. The forward also reads and writes 16 bits.
// Scores have a row for each key and a lane for each query. So keys and values are read in place, and a softmax needs
// no move between lanes.
#include <cmath>

namespace aotmod {

constexpr int64_t kQueryBlock = 96, kKeyBlock = 192, kKeysOfOneQuery = 1024;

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

INLINE Floats larger(Floats v, Floats best) { return v > best ? v : best; }

// In every lane.
INLINE Floats largest(Floats v) {
  UNROLLED for (int count = W; count > 1; count /= 2) v = larger(SHUFFLE(v, v, ODD_LANES), SHUFFLE(v, v, EVEN_LANES));
  return v;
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

// A block of a head's queries. Scores are `width` wide: whole vectors, or 1 if the keys of a sole query fill the lanes.
struct Queries {
  const Head& head;
  int64_t first, count, width, keys;

  Queries(const Head& head, int64_t first, bool may_be_narrow)
      : head(head), first(first), count(std::min(kQueryBlock, head.problem.query.size[2] - first)),
        width(count == 1 && may_be_narrow ? 1 : whole_vectors(count)), keys(head.visible(first + count - 1)) {}

  int64_t key_block() const { return width == 1 ? kKeysOfOneQuery : kKeyBlock; }
  Matrix rows(const View& v) const { return head.of(v).row_range(first, count); }
  Matrix by_key(const View& v, int64_t top) const { return head.of(v).row_range(top, std::min(key_block(), keys - top)); }

  // With a lane for each query.
  Matrix across(const Matrix& rows, Memory& memory) const {
    Matrix result = memory.matrix(whole_vectors(rows.columns), width).row_range(0, rows.columns);
    if (count < width) std::memset(result.data, 0, 4 * result.rows * width);
    assign(result.column_range(0, count), rows.transposed());
    return result;
  }

  // c = alpha * a @ b, or with `add`, c += alpha * a @ b.
  void multiply(const Matrix& c, const Matrix& a, const Matrix& b, float alpha, bool add) const {
    const Product p{c, a, b, c, alpha, float(add)};
    if (width == 1) return aotmod::multiply(p);
    share(p, p.work() > (1 << 18), [](const Product& part, int64_t) { by_rows(part); });
  }

  // For the keys from `top` on. Its memory has room for whole vectors of them.
  Matrix scores(const Matrix& queries, int64_t top, Memory& memory) const {
    const Attention& p = head.problem;
    const Matrix key = by_key(p.key, top);
    Matrix result;
    if (const View* v = p.mask) {
      Matrix mask = last_two(*v, Type(p.dtype), v->rank == 4 ? head.offset(*v) : 0, p.query.size[2], p.key.size[2]);
      result = across(mask.row_range(first, count).column_range(top, key.rows), memory);
    } else {
      result = memory.matrix(whole_vectors(key.rows), width).row_range(0, key.rows);
    }
    multiply(result, key, queries, p.scale, p.mask);
    for (int64_t j = std::max<int64_t>(first + 1 - top, 0); p.causal && j < key.rows; j++) {
      for (int64_t i = 0, hidden = top + j - first; i < hidden; i += W) {
        store(result.at(j) + i, first_lanes(hidden - i) ? Floats{} - INFINITY : load(result.at(j) + i));
      }
    }
    return result;
  }
};

inline double attention_work(const Attention& p) {
  return double(p.query.size[0]) * p.query.size[1] * p.query.size[2] * p.query.size[3] * p.key.size[2];
}

// Each query keeps its largest score so far, and the sum of its weights relative to that score.
inline void attend(const Queries& q, Memory (&memory)[3], const View& out, const View* logsumexp) {
  const Attention& p = q.head.problem;
  const Matrix queries = q.across(q.rows(p.query), memory[0]), mixed = memory[1].matrix(q.count, out.size[3]);
  float peaks[kQueryBlock], shifts[kQueryBlock], sums[kQueryBlock], factors[kQueryBlock];
  auto scale = [&](const Matrix to) { for_vectors(mixed, [&](int64_t i, int64_t j, Floats v, int64_t n) { to.put(i, j, factors[i] * v, n); }); };
  for (int64_t top = 0; top == 0 || top < q.keys; top += q.key_block()) {
    const Matrix weights = q.scores(queries, top, memory[2]);
    const int64_t step = whole_vectors(q.width), size = whole_vectors(weights.rows * q.width);
    std::fill(weights.at(weights.rows), weights.at(0) + size, -INFINITY);
    for (int64_t i = 0; i < q.count; i += W) {
      Floats before = top ? load(peaks + i) : Floats{} - INFINITY, peak = before, sum = {};
      float *begin = weights.at(0) + i, *end = begin + size;
      for (float* at = begin; at < end; at += step) peak = larger(load(at), peak);
      if (q.width == 1) peak = largest(peak);
      const Floats shift = peak == -INFINITY ? Floats{} : peak;  // a query that is masked out whole gives zeros, as in ATen
      for (float* at = begin; at < end; at += step) {
        Floats weight = exponential(load(at) - shift);
        store(at, weight), sum += weight;
      }
      if (top) store(factors + i, exponential(before - shift)), sum += load(factors + i) * load(sums + i);
      store(peaks + i, peak), store(shifts + i, shift), store(sums + i, sum);
    }
    if (top) scale(mixed);
    q.multiply(mixed, weights.column_range(0, q.count).transposed(), q.by_key(p.value, top), 1, top);
  }
  if (q.width == 1) sums[0] = total(load(sums));
  for (int64_t i = 0; i < q.count; i++) {
    float sum = sums[i] == 0 ? 1 : sums[i];
    factors[i] = 1 / sum;
    if (logsumexp) q.head.per_row(*logsumexp, q.first + i) = shifts[i] + std::log(sum);
  }
  scale(q.rows(out));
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
  const int64_t heads = p.query.size[1], blocks = (p.query.size[2] + kQueryBlock - 1) / kQueryBlock;
  for_ranges(p.query.size[0] * heads * blocks, attention_work(p) > (1 << 14), [&](int64_t begin, int64_t end) {
    Memory memory[3];
    for (int64_t index = begin; index < end; index++) {
      Head head{p, index / blocks / heads, index / blocks % heads};
      int64_t turn = index % blocks, block = turn % 2 ? blocks - 1 - turn / 2 : turn / 2;  // late ones may see more keys
      attend(Queries(head, block * kQueryBlock, true), memory, out, logsumexp);
    }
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
  auto add_gradients = [&](const Queries& q, Memory(&memory)[6]) {
    const Matrix query = float_rows(q.rows(p.query), memory[0]), given = float_rows(q.rows(grad_out), memory[1]);
    const Matrix queries = q.across(query, memory[2]), givens = q.across(given, memory[3]);
    float shifts[kQueryBlock], means[kQueryBlock];
    for (int64_t i = 0; i < q.width; i++) {
      shifts[i] = i < q.count ? q.head.per_row(logsumexp, q.first + i) : 0;
      means[i] = i < q.count ? dot(given, q.rows(out), i) : 0;
    }
    for (int64_t top = 0; top == 0 || top < q.keys; top += kKeyBlock) {
      Matrix weights = q.scores(queries, top, memory[4]), slopes = memory[5].matrix(weights.rows, q.width);
      q.multiply(slopes, q.by_key(p.value, top), givens, 1, false);
      for (int64_t j = 0; j < weights.rows; j++) {
        float *weight = weights.at(j), *slope = slopes.at(j);
        for (int64_t i = 0; i < q.count; i += W) {
          Floats v = exponential(load(weight + i) - load(shifts + i));
          if (p.causal) v = first_lanes(top + j - q.first - i) ? Floats{} : v;  // also where a query is NaN
          store(weight + i, v), store(slope + i, v * (load(slope + i) - load(means + i)));
        }
      }
      weights = weights.column_range(0, q.count), slopes = slopes.column_range(0, q.count);
      if (grad_value) q.multiply(q.by_key(*grad_value, top), weights, given, 1, true);
      if (grad_query) q.multiply(q.rows(*grad_query), slopes.transposed(), q.by_key(p.key, top), p.scale, top);
      if (grad_key) q.multiply(q.by_key(*grad_key, top), slopes, query, p.scale, true);
    }
  };
  // One thread takes all the query heads that share a key head, since they add to the same gradients.
  int64_t groups = p.key.size[1];
  for_each(p.query.size[0] * groups, attention_work(p) > (1 << 14), [&](int64_t index) {
    Memory memory[6];
    for (int64_t member = 0, group = p.query.size[1] / groups; member < group; member++) {
      Head head{p, index / groups, index % groups * group + member};
      for (int64_t first = 0; first < p.query.size[2]; first += kQueryBlock) add_gradients(Queries(head, first, false), memory);
    }
  });
}

}  // namespace aotmod
