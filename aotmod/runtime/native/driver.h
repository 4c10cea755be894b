// The start of each generated library: Inductor's kernels follow, and then the driver that calls them.
#include <torch/csrc/inductor/cpp_prefix.h>

#include <exception>
#include <utility>

#include "api.h"

// Kernels run one at a time, under Python's lock.
static std::exception_ptr failure;

static void keep_failure() {
#pragma omp critical
  failure = std::current_exception();
}

static void raise_failure() {
  if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
}
