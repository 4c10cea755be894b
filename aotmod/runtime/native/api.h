// What a generated driver and the support extension agree on. It needs none of torch's headers, which are slow.
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

namespace aotmod {

constexpr int kMaxRank = 8;
using Sizes = std::initializer_list<int64_t>;

struct View {
  char* data;
  int64_t itemsize;
  int rank;
  int owner;  // a place in the call's table of storages, or -1 for scratch memory
  int64_t size[kMaxRank];
  int64_t stride[kMaxRank];

  float* floats() const { return reinterpret_cast<float*>(data); }
};

inline View view(char* data, int64_t itemsize, int owner, Sizes size, Sizes stride) {
  View result;
  result.data = data, result.itemsize = itemsize, result.owner = owner, result.rank = size.size();
  for (int dim = 0; dim < result.rank; dim++) {
    result.size[dim] = size.begin()[dim], result.stride[dim] = stride.begin()[dim];
  }
  return result;
}

inline View reinterpret(const View& base, Sizes size, Sizes stride, int64_t offset) {
  return view(base.data + offset * base.itemsize, base.itemsize, base.owner, size, stride);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse(const char* why) { throw std::runtime_error(why); }

// Python's arithmetic, or an error where 64 bits cannot give its answer.
inline int64_t add(int64_t a, int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) refuse("a size does not fit in 64 bits");
  return a;
}

inline int64_t multiply(int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) refuse("a size does not fit in 64 bits");
  return a;
}

inline int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0) refuse("a size is divided by zero");
  return b == -1 ? multiply(a, b) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

inline int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }

// How much memory a view stretches over.
inline int64_t bytes(const View& v) {
  int64_t span = 1;
  for (int dim = 0; dim < v.rank; dim++) {
    if (v.size[dim] == 0) return 0;
    if (v.size[dim] < 0 || v.stride[dim] < 0) refuse("a size or a stride is negative");
    span = add(span, multiply(v.size[dim] - 1, v.stride[dim]));
  }
  return multiply(span, v.itemsize);
}

struct Attention {
  int dtype;  // of all but logsumexp, and perhaps the mask, which are float32
  const View &query, &key, &value;
  const View* mask;
  bool causal;
  double scale;
};

struct Convolution {
  int dtype;
  int64_t step[2], padding[2], dilation[2];
};

// One call of a driver. The support extension implements it. A driver takes all its inputs first and gives its
// outputs last, and in between it may not hold Python's lock.
struct Call {
  virtual int64_t integer(int index) = 0;
  // A checked tensor, whose memory stays alive until it is dropped. With `take`, the caller's list lets go of it.
  virtual View input(int index, int dtype, bool take) = 0;
  virtual void check_layout(const View& input, Sizes size, Sizes stride) = 0;
  virtual void drop(int index) = 0;  // lets go of an input after its last use
  virtual char* frame(size_t size) = 0;  // memory for the length of the call
  virtual void expect(double operations) = 0;  // lets other Python threads run, once the call is a long one
  virtual int threads() = 0;  // for work on which eager starts threads: as many as it would
  virtual View tensor(Sizes size, Sizes stride, int64_t itemsize, int dtype) = 0;
  virtual View scratch(Sizes size, Sizes stride, int64_t itemsize) = 0;
  // Scratch in the memory of an input, if that is as large and nobody else can see it.
  virtual View scratch_over(const View& input, Sizes size, Sizes stride) = 0;
  virtual void release(const View& scratch) = 0;
  virtual void output(const View& value) = 0;
  virtual void output_integer(int64_t value) = 0;
  virtual void output_none() = 0;
  // out = beta * bias + alpha * a @ b, for matrices or batches of them.
  virtual void matmul(int dtype, const View& out, const View& a, const View& b, const View* bias, float alpha, float beta) = 0;
  // Of one or two dimensions, and one group. The output is contiguous.
  virtual void convolution(const Convolution&, const View& out, const View& image, const View& weight, const View* bias) = 0;
  virtual void attention(const Attention&, const View& out, const View* logsumexp) = 0;
  virtual void attention_backward(const Attention&, const View& out, const View& logsumexp, const View& grad_out,
                                  const View* grad_query, const View* grad_key, const View* grad_value) = 0;
};

}  // namespace aotmod
