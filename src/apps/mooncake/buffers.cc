#include "apps/mooncake/buffers.h"

#include <dlfcn.h>

#include <array>
#include <atomic>

#include "util/errors.h"

namespace tiffin::mooncake {
namespace {

// The CUDA driver's cuPointerGetAttributes. Unlike the runtime's, it needs no context.
using GetAttributes = int (*)(unsigned count, int* attributes, void** outputs, std::uintptr_t);

// Returns null if the process has not loaded the driver, in which case it has no GPU memory.
GetAttributes find_cuda() {
  static std::atomic<void*> cached = nullptr;
  constexpr const char* kName = "cuPointerGetAttributes";
  if (cached == nullptr) {
    void* const driver = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    cached = ::dlsym(driver != nullptr ? driver : RTLD_DEFAULT, kName);
  }
  return reinterpret_cast<GetAttributes>(cached.load());
}

int query_device(std::uintptr_t address) {
  constexpr unsigned kDeviceMemory = 2;
  std::array attributes{2, 9};  // The type of memory, and the device's ordinal.
  unsigned type = 0;
  int ordinal = 0;
  std::array<void*, 2> outputs{&type, &ordinal};
  const GetAttributes get = find_cuda();
  const bool succeeded = get != nullptr && get(2, attributes.data(), outputs.data(), address) == 0;
  return succeeded && type == kDeviceMemory ? ordinal : kHost;
}

}  // namespace

Status BufferRegistry::add(std::uintptr_t start, std::uint64_t size) {
  if (start == 0 || size == 0 || start + size < start)
    return invalid("{} bytes at {:#x} cannot be registered; give allocated memory", size, start);
  const int device = query_device(start);
  if (device != kHost) TIFFIN_TRY(Gpu::open(device));
  const std::scoped_lock lock(mutex_);
  const auto next = by_end_.upper_bound(start);
  if (next != by_end_.end() && next->second.start < start + size)
    return invalid("the buffer at {:#x} overlaps one that is registered; unregister that", start);
  if (by_end_.size() >= kMaxRegistered)
    return invalid("{} buffers are registered, the limit; unregister some", kMaxRegistered);
  by_end_.emplace(start + size, Range{start, size, device});
  return {};
}

Status BufferRegistry::remove(std::uintptr_t start) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_end_.upper_bound(start);
  if (found == by_end_.end() || found->second.start != start)
    return invalid("no buffer is registered at {:#x}; give the address of its start", start);
  by_end_.erase(found);
  return {};
}

std::optional<std::uint64_t> BufferRegistry::bytes_after(std::uintptr_t address) const {
  const std::optional<Range> range = range_at(address);
  return range ? std::optional(range->start + range->size - address) : std::nullopt;
}

std::optional<BufferRegistry::Range> BufferRegistry::range_at(std::uintptr_t address) const {
  const std::scoped_lock lock(mutex_);
  const auto found = by_end_.upper_bound(address);
  if (found == by_end_.end() || found->second.start > address) return std::nullopt;
  return found->second;
}

int BufferRegistry::DeviceFinder::device_of(const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  if (address - start_ < size_) return device_;
  if (const std::optional<Range> range = buffers_.range_at(address)) {
    start_ = range->start;
    size_ = range->size;
    return device_ = range->device;
  }
  if (!std::exchange(has_looked_for_cuda_, true)) has_cuda_ = find_cuda() != nullptr;
  return has_cuda_ ? query_device(address) : kHost;
}

}  // namespace tiffin::mooncake
