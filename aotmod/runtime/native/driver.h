// The start of each generated library: Inductor's kernels follow, and then the driver that calls them.
#include <torch/csrc/inductor/cpp_prefix.h>

#include <exception>
#include <memory>
#include <new>

#include "api.h"

#if defined(__clang__) && defined(__linux__)
// Clang's teams belong to LLVM's OpenMP runtime, but the standard function is answered by the one that torch has
// loaded, which would give every thread the number 0.
extern "C" int __kmpc_bound_thread_num(void*);
#define omp_get_thread_num() __kmpc_bound_thread_num(nullptr)
#define AOTMOD_SECOND_RUNTIME
#endif

namespace aotmod {

constexpr double kGrain = 32768;  // ATen starts no threads for this many elements or fewer

// The size of a team. A kernel has room for the partial results of as many threads as it was built for.
inline int team(Call& call, double elements, int built_for) {
  if (elements <= kGrain) return 1;
#ifdef AOTMOD_SECOND_RUNTIME
  kmp_set_blocktime(0);  // idle threads must not spin on the cores that torch's own need
#endif
  return std::min(built_for, call.threads());
}

template <typename Vector>
inline Vector tanh(const Vector& x) { return x.tanh(); }

template <typename Vector>
inline Vector erf(const Vector& x) { return x.erf(); }

#if INDUCTOR_USE_VECTOR_TYPES()
// ATen's call a library for the exponential, which costs more than all their arithmetic.
using Floats = at::vec::Vectorized<float>;

// exp(y) + offset, for |y| < 80.
inline Floats exp_plus(const Floats& y, float offset) {
  using namespace at::vec;
  using Ints = Vectorized<int32_t>;
  const Floats n = (y * Floats(1.44269504f)).round();
  const Floats rest = fmadd(n, Floats(2.12194440e-4f), fmadd(n, Floats(-0.693359375f), y));  // y - n log 2, in two parts
  Floats series(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2}) series = fmadd(series, rest, Floats(term));
  const Floats power = cast<float>((convert_to_int_of_same_size(n) + Ints(127)) << Ints(23));
  return fmadd(power, fmadd(series * rest, rest, rest), power + Floats(offset));
}

// As e / (e + 2), where e = exp(2|x|) - 1. Its relative error is under 3e-7.
inline Floats tanh(const Floats& x) {
  const Floats size = x.abs(), e = exp_plus(at::vec::minimum(size + size, Floats(20)), -1);
  return (e / (e + Floats(2))) | (x & Floats(-0.f));
}

// By formula 7.1.26 of Abramowitz and Stegun, as in ATen.
inline Floats erf(const Floats& x) {
  const Floats size = at::vec::clamp_max(x.abs(), Floats(5)), t = Floats(1) / at::vec::fmadd(size, Floats(0.3275911f), Floats(1));
  Floats series(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = at::vec::fmadd(series, t, Floats(term));
  return at::vec::fmadd(exp_plus((size * size).neg(), 0).neg() * t, series, Floats(1)) ^ (x & Floats(-0.f));
}
#endif

// An exception that leaves an OpenMP block ends the process. This keeps the first, to be raised after the block.
class Failure {
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;

 public:
  explicit operator bool() const { return failed_.load(std::memory_order_relaxed); }
  void keep() {
    if (!failed_.exchange(true)) error_ = std::current_exception();
  }
  void raise() {
    if (*this) std::rethrow_exception(error_);
  }
  template <typename Array>
  std::unique_ptr<Array> allocate(size_t count) {
    try {
      return std::make_unique<Array>(count);
    } catch (...) {
      keep();
      return nullptr;
    }
  }
};

// A frame holds a driver's small buffers. Unless it is tiny it is not on the stack, which may be small.
template <typename Frame>
inline void run_in(Call& call) {
  if constexpr (sizeof(Frame) <= 2048) {
    Frame frame;
    frame.run(call);
  } else {
    char* memory = call.frame(sizeof(Frame) + alignof(Frame));
    (new (memory + -reinterpret_cast<uintptr_t>(memory) % alignof(Frame)) Frame)->run(call);
  }
}

}  // namespace aotmod
