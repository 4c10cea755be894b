// Loops on torch's own threads, whichever OpenMP runtime this compiler would bring.
#include <atomic>
#include <exception>

extern "C" int32_t torch_parallel_for(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);

namespace at {
int get_num_threads();
}

namespace aotmod {

// Whether this thread has done work for which eager starts threads. Once they exist, using them costs nobody anything,
// but a forked child hangs on threads that its parent started.
inline bool& has_team() {
  thread_local bool started = false;
  return started;
}

// The body gets a range of indices.
template <typename Body>
inline void for_ranges(int64_t count, bool worth_threads, Body body) {
  if (!worth_threads || count < 2) return body(0, count);
  has_team() = true;
  struct Job {
    Body& body;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } job{body};
  auto work = [](int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      job.body(begin, end);
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
  };
  if (torch_parallel_for(0, count, 1, work, &job)) refuse("torch's threads could not be used");
  if (job.error) std::rethrow_exception(job.error);
}

template <typename Body>
inline void for_each(int64_t count, bool worth_threads, Body body) {
  for_ranges(count, worth_threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++) body(i);
  });
}

}  // namespace aotmod
