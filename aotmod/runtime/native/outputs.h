// Memory for small outputs. torch asks for 64-byte alignment, and for that glibc skips its per-thread cache, which
// would be a tenth of a small call.
namespace aotmod {

template <size_t kBytes>
class Blocks {
  // Any thread may end a tensor. A slot needs no lock, so a fork cannot leave one held.
  static inline std::atomic<void*> slots_[8];

  static void give_back(void* block) {
    for (auto& slot : slots_) {
      if (!slot.load(std::memory_order_relaxed) && !(block = slot.exchange(block))) return;
    }
    c10::free_cpu(block);
  }

 public:
  static c10::DataPtr take() {
    void* block = nullptr;
    for (auto& slot : slots_) {
      if (slot.load(std::memory_order_relaxed) && (block = slot.exchange(nullptr))) break;
    }
    if (!block) block = c10::alloc_cpu(kBytes);
    return {block, block, give_back, c10::Device(c10::kCPU)};
  }
};

// A program's own allocator, and the profiler, must see every allocation.
inline c10::DataPtr allocate(c10::Allocator* allocator, size_t extent) {
  if (!extent || extent > 1024 || allocator != c10::GetDefaultCPUAllocator() || c10::memoryProfilingEnabled()) return allocator->allocate(extent);
  return extent <= 64 ? Blocks<64>::take() : extent <= 256 ? Blocks<256>::take() : Blocks<1024>::take();
}

inline at::TensorBase new_tensor(const View& v, c10::ScalarType dtype) {
  c10::IntArrayRef size(v.size, v.rank), stride(v.stride, v.rank);
  const size_t extent = bytes(v);
  c10::Allocator* allocator = c10::GetCPUAllocator();
  c10::Storage storage(c10::Storage::use_byte_size_t(), extent, allocate(allocator, extent), allocator, true);
  auto t = at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::fromScalarType(dtype));
  t.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
  return t;
}

}  // namespace aotmod
