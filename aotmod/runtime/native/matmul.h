// Matrix products: chooses between the kernels of tiles.h and torch's libraries, and shares the work among threads.
extern "C" __attribute__((weak)) void sgemm_(const char*, const char*, const int*, const int*, const int*, const float*,
                                             const float*, const int*, const float*, const int*, const float*, float*,
                                             const int*);

namespace aotmod {

inline bool is_row_major(const Matrix& m) { return m.has_dense_rows() && (m.rows == 1 || m.row_step >= m.columns); }

inline bool fits_blas(const Matrix& m) {
  return (is_row_major(m) || is_row_major(m.transposed())) && std::max({m.rows, m.columns, m.row_step, m.column_step}) < (1LL << 31);
}

inline void by_blas(const Product& p) {
  if (!is_row_major(p.c)) return by_blas(p.transposed());
  auto leading = [](Matrix m) { return m = is_row_major(m) ? m : m.transposed(), m.rows == 1 ? m.columns : m.row_step; };
  int m = p.c.rows, n = p.c.columns, k = p.a.columns, lda = leading(p.a), ldb = leading(p.b), ldc = leading(p.c);
  if (p.beta != 0 && p.start.data != p.c.data) assign(p.c, p.start);
  sgemm_(is_row_major(p.b) ? "N" : "T", is_row_major(p.a) ? "N" : "T", &n, &m, &k, &p.alpha, p.b.at(0), &ldb, p.a.at(0), &lda,
         &p.beta, p.c.at(0), &ldc);
}

inline void by_aten(const Product& p) {
  auto borrow = [](const Matrix& m) {
    const int64_t size[] = {m.rows, m.columns}, stride[] = {m.row_step, m.column_step};
    AtenTensorHandle made = nullptr;
    aoti_torch_create_tensor_from_blob(m.data, 2, size, stride, 0, int(m.type), aoti_torch_device_type_cpu(), 0, &made);
    return std::unique_ptr<AtenTensorOpaque, decltype(&aoti_torch_delete_tensor_object)>(made, aoti_torch_delete_tensor_object);
  };
  auto c = borrow(p.c), a = borrow(p.a), b = borrow(p.b), start = borrow(p.start);
  if (!c || !a || !b || !start || aoti_torch_cpu_addmm_out(c.get(), start.get(), a.get(), b.get(), p.beta, p.alpha)) {
    refuse("ATen could not multiply two matrices");
  }
}

// Whether the CPU may have instructions for products of 16-bit floats, which oneDNN uses and tiles.h does not.
inline bool multiplies_natively(Type type) {
#ifdef __x86_64__
#ifdef __AVX512BF16__
  if (type == Type::BFloat16) return W == 16;
#endif
#ifdef __AMX_FP16__
  if (type == Type::Half) return W == 16;
#endif
  return false;
#else
  return true;
#endif
}

// For weights with few rows of activations, BLAS spends its time on packing the weights. Otherwise tiles.h is only
// ahead on x86 CPUs that are not Intel's, and with AVX2 only for linear layers.
inline bool blas_is_faster(const Product& p) {
  int64_t rows = std::min(p.c.rows, p.c.columns), depth = p.a.columns;
  bool is_linear = p.a.column_step == 1 && p.b.row_step == 1 && p.work() / rows >= (1 << 16) && depth > 64;
  if (rows <= kDotRows || p.work() < (1 << 16)) return false;
  if (std::min<int64_t>(rows, 3 * W) * depth * 4 > (1152 << 10)) return true;  // a panel would leave the cache
  if (is_linear && rows <= 256) return false;
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  return __builtin_cpu_is("intel") || p.work() > 1e10 || (W < 16 && !is_linear);
#else
  return true;
#endif
}

// The kernel for a product, which may be transposed to suit it.
inline void (*choose(Product& p))(Product) {
  if (p.c.rows > p.c.columns && p.c.columns <= kDotRows && p.a.row_step != 1) p = p.transposed();
  int64_t m = p.c.rows, n = p.c.columns, k = p.a.columns;
  bool dense_columns = p.b.row_step == 1;
  if (m <= kDotRows) return dense_columns && (n == 1 || p.b.column_step != 1) ? by_dots : by_rows;
  if (p.b.has_dense_rows() && p.work() <= (1 << 18)) return by_rows;
  // What has to be transposed, if a is packed and if b is.
  double packing_a = (p.a.row_step != 1) * m * k + (p.b.row_step != 1) * n * k + (p.c.row_step != 1) * m * n;
  double packing_b = (p.b.column_step != 1) * n * k + (p.a.column_step != 1) * m * k + (p.c.column_step != 1) * m * n;
  if (packing_b < packing_a) p = p.transposed();
  return [](Product p) { by_panels(p); };
}

// Calls kernel(part, its first row) on each thread. Each packs the rows that it needs, so the longer side is shared out.
inline void share(const Product& p, bool worth_threads, c10::function_ref<void(const Product&, int64_t)> kernel) {
  if (!worth_threads) return kernel(p, 0);
  bool across = p.c.columns >= p.c.rows;
  int64_t length = across ? p.c.columns : p.c.rows, unit = across && W < 16 ? kGroup : W;
  for_ranges((length + unit - 1) / unit, true, [&](int64_t begin, int64_t end) {
    int64_t first = begin * unit, count = std::min(end * unit, length) - first;
    across ? kernel(p.column_range(first, count), 0) : kernel(p.row_range(first, count), first);
  });
}

inline void multiply(Product p) {
  if (p.c.rows == 0 || p.c.columns == 0) return;
  double work = p.work(), weights = work / std::min(p.c.rows, p.c.columns);
  bool is_vector = p.c.rows == 1 || p.c.columns == 1;
  // For one row, BLAS starts threads on some CPUs only. So leave that choice to it, or do without.
  bool alone = is_vector && p.c.is_float() && weights >= (1 << 16) && at::get_num_threads() > 1 && !has_team();
  if (p.a.type == p.c.type && p.b.type == p.c.type) {
    bool blas = p.c.is_float() && sgemm_ && (alone ? weights >= (1 << 20) : blas_is_faster(p));
    if (blas && fits_blas(p.a) && fits_blas(p.b) && fits_blas(p.c)) {
      if (!alone && work > (1 << 17)) has_team() = true;
      return by_blas(p);
    }
    if (!p.c.is_float() && work >= (1 << 20) && std::min(p.c.rows, p.c.columns) > 16 && multiplies_natively(p.c.type)) {
      return has_team() = true, by_aten(p);
    }
  }
  auto kernel = choose(p);
  share(p, !alone && (weights >= (1 << 16) || work > (1 << 18)), [&](const Product& part, int64_t) { kernel(part); });
}

inline double matmul_work(const View& out, const View& a) {
  return double(out.size[0]) * out.size[1] * (out.rank == 3 ? out.size[2] : 1) * a.size[a.rank - 1];
}

inline void matmul(Type type, const View& out, const View& a, const View& b, const View* bias, float alpha, float beta) {
  int64_t batches = out.rank == 3 ? out.size[0] : 1;
  for_each(batches, batches > 1 && matmul_work(out, a) > (1 << 17) && batches >= at::get_num_threads(), [&](int64_t i) {
    auto offset = [&](const View& v) { return v.rank == 3 && v.size[0] > 1 ? i * v.stride[0] : 0; };
    Matrix c = last_two(out, type, offset(out)), start = bias ? last_two(*bias, type, offset(*bias), c.rows, c.columns) : c;
    multiply({c, last_two(a, type, offset(a)), last_two(b, type, offset(b)), start, alpha, bias ? beta : 0});
  });
}

}  // namespace aotmod
