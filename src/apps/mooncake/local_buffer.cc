#include "apps/mooncake/local_buffer.h"

#include <sys/mman.h>

#include <algorithm>

#include "util/errors.h"

namespace tiffin::mooncake {

Result<std::shared_ptr<LocalBuffer>> LocalBuffer::create(std::uint64_t size) {
  const std::uint64_t mapped = std::max(footprint(size), kGranuleBytes);
  void* const area = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (area == MAP_FAILED) return errno_error(fmt::format("map a local buffer of {} bytes", size));
  ::madvise(area, mapped, MADV_HUGEPAGE);
  return std::make_shared<LocalBuffer>(std::span(static_cast<std::byte*>(area), mapped));
}

LocalBuffer::~LocalBuffer() { ::munmap(area_.data(), area_.size()); }

Result<BufferHandle> LocalBuffer::allocate(std::uint64_t size) {
  std::unique_lock lock(mutex_);
  const memory::ExtentId extent = allocator_.find_hole(footprint(size));
  if (extent == memory::kNoExtent) {
    return invalid(
        "the local buffer has no space for {}; drop some BufferHandles, or raise local_buffer_size",
        format_size(size));
  }
  allocator_.allocate(extent, footprint(size));
  std::byte* const start = area_.data() + allocator_[extent].offset;
  lock.unlock();
  const auto deleter = [self = shared_from_this(), extent](std::byte* /*start*/) {
    const std::scoped_lock relock(self->mutex_);
    self->allocator_.release(extent);
  };
  return BufferHandle{{start, deleter}, size};
}

}  // namespace tiffin::mooncake
