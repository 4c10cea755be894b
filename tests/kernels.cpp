// Drivers that hand their inputs straight to the support extension's kernels, so that a test can pick any layout.
// The first input is the code of the dtype.
#include "api.h"
using namespace aotmod;

constexpr int kFloat = 6;

// dtype, alpha, beta, out, a, b, and a bias unless beta is 0
extern "C" void matmul(Call& call) {
  int dtype = call.integer(0);
  float alpha = call.integer(1), beta = call.integer(2);
  auto input = [&](int index) { return call.input(index, dtype, false); };
  View out = input(3), a = input(4), b = input(5), bias = input(beta ? 6 : 3);
  call.matmul(dtype, out, a, b, beta ? &bias : nullptr, alpha, beta);
}

// dtype, two each of step, padding and dilation, whether there is a bias, out, image, weight, bias
extern "C" void convolution(Call& call) {
  auto number = [&](int index) { return call.integer(index); };
  Convolution problem{int(number(0)), {number(1), number(2)}, {number(3), number(4)}, {number(5), number(6)}};
  bool has_bias = number(7);
  auto input = [&](int index) { return call.input(index, problem.dtype, false); };
  View out = input(8), image = input(9), weight = input(10), bias = input(11);
  call.convolution(problem, out, image, weight, has_bias ? &bias : nullptr);
}

// dtype, causal, masked, query, key, value, mask, out, logsumexp, and in float32 the gradients of out, query, key and value
extern "C" void attention(Call& call) {
  int dtype = call.integer(0);
  bool causal = call.integer(1), masked = call.integer(2);
  auto input = [&](int index) { return call.input(index, dtype, false); };
  View query = input(3), key = input(4), value = input(5), mask = input(6), out = input(7), logsumexp = call.input(8, kFloat, false);
  Attention problem{dtype, query, key, value, masked ? &mask : nullptr, causal, 0.25};
  if (dtype != kFloat) return call.attention(problem, out, &logsumexp);
  View given = input(9), gradients[] = {input(10), input(11), input(12)};
  call.attention(problem, out, &logsumexp);
  call.attention_backward(problem, out, logsumexp, given, &gradients[0], &gradients[1], &gradients[2]);
}
