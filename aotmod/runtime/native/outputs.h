// Pools the memory of small tensors. torch asks for 64-byte alignment, for which glibc skips its per-thread cache,
// and that would cost a tenth of a small call.
#include <sys/mman.h>

namespace aotmod {

// Block sizes go up to 64 KB. Past 256 bytes, each is at most a quarter larger than the one before.
class BlockPool {
  static constexpr int kSizes = 36;
  // Any thread may free a tensor. A slot needs no lock, so a fork cannot leave one held.
  static inline std::atomic<void*> slots_[kSizes][8];

  static constexpr size_t size(int index) { return index < 4 ? 64 * (index + 1) : size_t(index % 4 + 5) << (index / 4 + 5); }

  [[gnu::noinline]] static void keep(void* block, int index) {
    for (auto& slot : slots_[index]) {
      if (!slot.load(std::memory_order_relaxed) && !(block = slot.exchange(block))) return;
    }
    c10::free_cpu(block);
  }

  template <int... Index>
  static c10::DeleterFnPtr keeper(int index, std::integer_sequence<int, Index...>) {
    static constexpr c10::DeleterFnPtr all[] = {+[](void* block) { keep(block, Index); }...};
    return all[index];
  }

 public:
  static bool serve(size_t extent) { return extent && extent <= size(kSizes - 1); }

  static c10::DataPtr take(size_t extent) {
    int index = 0;
    while (size(index) < extent) index++;
    void* block = nullptr;
    for (auto& slot : slots_[index]) {
      if (slot.load(std::memory_order_relaxed) && (block = slot.exchange(nullptr))) break;
    }
    if (!block) block = c10::alloc_cpu(size(index));
    return {block, block, keeper(index, std::make_integer_sequence<int, kSizes>()), c10::Device(c10::kCPU)};
  }
};

// glibc maps a block of 32 MB afresh each time, and with small pages its faults cost more than most kernels do.
inline c10::DataPtr with_huge_pages(c10::DataPtr block, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  uintptr_t start = (uintptr_t(block.get()) + kPage - 1) / kPage * kPage;
  if (bytes >= 16 * kPage) madvise(reinterpret_cast<void*>(start), (uintptr_t(block.get()) + bytes - start) / kPage * kPage, MADV_HUGEPAGE);
#endif
  return block;
}

// A program's own allocator, and the profiler, must see every allocation.
inline c10::Storage new_storage(size_t bytes) {
  c10::Allocator* allocator = c10::GetCPUAllocator();
  bool is_ours = BlockPool::serve(bytes) && allocator == c10::GetDefaultCPUAllocator() && !c10::memoryProfilingEnabled();
  return {c10::Storage::use_byte_size_t(), bytes, is_ours ? BlockPool::take(bytes) : with_huge_pages(allocator->allocate(bytes), bytes), allocator, true};
}

inline at::TensorBase new_tensor(c10::Storage storage, caffe2::TypeMeta dtype, c10::IntArrayRef size, c10::IntArrayRef stride, int64_t offset) {
  auto t = at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
  t.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return t;
}

}  // namespace aotmod
