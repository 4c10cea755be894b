// Vectors of floats, as wide as the instructions that torch has chosen, and their ways to and from memory.
#include <algorithm>
#include <cstring>
#include <utility>

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#include <immintrin.h>
#endif
#pragma GCC optimize("fp-contract=fast")

namespace aotmod {

#if defined(CPU_CAPABILITY_AVX512)
constexpr int W = 16;
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(CPU_CAPABILITY_AVX2)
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
#define INLINE __attribute__((always_inline)) inline

typedef float Floats __attribute__((vector_size(4 * W)));
typedef int Ints __attribute__((vector_size(4 * W)));
typedef unsigned Bits __attribute__((vector_size(4 * W)));
typedef uint16_t Shorts __attribute__((vector_size(2 * W)));

INLINE Ints first_lanes(int64_t n) { return (Ints{EVEN_LANES} >> 1) < static_cast<int>(std::min<int64_t>(n, W)); }

// The first n numbers, then zeros.
INLINE Floats load(const float* from, int64_t n = W) {
  Floats v = {};
#if defined(CPU_CAPABILITY_AVX512)
  if (n < W) return _mm512_maskz_loadu_ps((1u << n) - 1, from);
#elif defined(CPU_CAPABILITY_AVX2)
  if (n < W) return _mm256_maskload_ps(from, (__m256i)first_lanes(n));
#endif
  n < W ? std::memcpy(&v, from, 4 * n) : std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE Floats load_every_other(const float* from, int64_t n) {
  return SHUFFLE(load(from, 2 * n - 1), 2 * n > W ? load(from + W, 2 * n - 1 - W) : Floats{}, EVEN_LANES);
}

// For a vector with several uses. Short of registers, GCC would load it for each, and the loads would set the pace.
INLINE Floats in_register(Floats v) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  asm("" : "+v"(v));
#endif
  return v;
}

INLINE void store(float* to, Floats v, int64_t n = W) {
#if defined(CPU_CAPABILITY_AVX512)
  if (n < W) return _mm512_mask_storeu_ps(to, (1u << n) - 1, v);
#elif defined(CPU_CAPABILITY_AVX2)
  if (n < W) {  // a masked store takes some twenty cycles on AMD's CPUs
    __m128 rest = _mm256_castps256_ps128(v);
    if (n & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(v, 1);
    if (n & 2) _mm_storeu_si64(to + (n & 4), (__m128i)rest), rest = _mm_movehl_ps(rest, rest);
    if (n & 1) _mm_store_ss(to + (n & 6), rest);
    return;
  }
#endif
  n < W ? std::memcpy(to, &v, 4 * n) : std::memcpy(to, &v, sizeof v);
}

INLINE Shorts load_shorts(const void* from, int64_t n) {
  Shorts v = {};
  n < W ? std::memcpy(&v, from, 2 * n) : std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE void store_shorts(void* to, Shorts v, int64_t n) { n < W ? std::memcpy(to, &v, 2 * n) : std::memcpy(to, &v, sizeof v); }

INLINE Floats load(const c10::BFloat16* from, int64_t n = W) {
  Shorts v = load_shorts(from, n);
#if defined(CPU_CAPABILITY_AVX512)
  return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)v) << 16);
#elif defined(CPU_CAPABILITY_AVX2)
  return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)v) << 16);
#else
  return (Floats)(__builtin_convertvector(v, Bits) << 16);
#endif
}

INLINE void store(c10::BFloat16* to, Floats v, int64_t n = W) {
  Bits nearest = ((Bits)v + 0x7FFF + ((Bits)v >> 16 & 1)) >> 16;  // a tie goes to the even one
  store_shorts(to, __builtin_convertvector(v == v ? nearest : Bits{} + 0x7FC0, Shorts), n);
}

INLINE Floats load(const c10::Half* from, int64_t n = W) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_cvtph_ps((__m256i)load_shorts(from, n));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_cvtph_ps((__m128i)load_shorts(from, n));
#else
  Floats v = {};
  for (int lane = 0; lane < W && lane < n; lane++) v[lane] = from[lane];
  return v;
#endif
}

INLINE void store(c10::Half* to, Floats v, int64_t n = W) {
#if defined(CPU_CAPABILITY_AVX512)
  store_shorts(to, (Shorts)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT), n);
#elif defined(CPU_CAPABILITY_AVX2)
  store_shorts(to, (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT), n);
#else
  for (int lane = 0; lane < W && lane < n; lane++) to[lane] = float(v[lane]);
#endif
}

using Lanes = std::make_index_sequence<W>;
constexpr int kBlock = W == 4 ? 1 : 4;  // lanes in 128 bits, where a vector has several such blocks

// The even or the odd units of a and then of b, within each run of Span lanes. Moves within 128 bits, and moves of whole
// blocks, take one instruction each.
template <int Unit, int Span, bool Odd, size_t... Lane>
INLINE Floats pick(Floats a, Floats b, std::index_sequence<Lane...>) {
  return SHUFFLE(a, b, int(Lane / Span * Span + Lane % Span / (Span / 2) * W + (Lane % (Span / 2) / Unit * 2 + Odd) * Unit + Lane % Unit)...);
}

template <int Unit, int Span>
INLINE Floats fold(Floats a, Floats b) { return pick<Unit, Span, false>(a, b, Lanes()) + pick<Unit, Span, true>(a, b, Lanes()); }

// A lane for each vector.
INLINE Floats totals(Floats (&v)[W]) {
  UNROLLED for (int count = W / 2; count > 0; count /= 2) {
    UNROLLED for (int n = 0; n < count; n++) v[n] = count >= W / 4 ? fold<1, 4>(v[2 * n], v[2 * n + 1]) : fold<kBlock, W>(v[2 * n], v[2 * n + 1]);
  }
  return v[0];
}

INLINE float total(Floats v) {
  UNROLLED for (int count = W / 2; count > 0; count /= 2) v = count >= W / 4 ? fold<1, 4>(v, v) : fold<kBlock, W>(v, v);
  return v[0];
}

// Transposes squares of Span / Unit units. Each round rotates the bits of a unit's place by one.
template <int Unit, int Span>
INLINE void transpose_units(Floats (&square)[W]) {
  UNROLLED for (int count = Span / Unit; count > 1; count /= 2) {
    Floats next[W];
    UNROLLED for (int pair = 0; pair < W / 2; pair++) {
      int inner = pair % (Span / 2), to = pair / (Span / 2) * Span + inner, from = to + inner / Unit * Unit;
      next[to] = pick<Unit, Span, false>(square[from], square[from + Unit], Lanes());
      next[to + Span / 2] = pick<Unit, Span, true>(square[from], square[from + Unit], Lanes());
    }
    UNROLLED for (int i = 0; i < W; i++) square[i] = next[i];
  }
}

INLINE void transpose(Floats (&square)[W]) {
  transpose_units<1, 4>(square);
  if constexpr (W > 4) transpose_units<kBlock, W>(square);
}

}  // namespace aotmod
