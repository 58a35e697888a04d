#include "storage/disk/buffer_pool.h"

#include "storage/disk/format.h"

namespace tiffin::disk {

BufferPool::Buffer BufferPool::acquire(std::size_t size) {
  const memory::ExtentId extent = allocator_.find_hole(round_up(size, kPageBytes));
  if (extent == memory::kNoExtent) return {};
  if (memory_.bytes().empty()) memory_ = PageBuffer(allocator_.capacity());
  allocator_.allocate(extent, round_up(size, kPageBytes));
  Buffer buffer;
  buffer.data_ = {&memory_.bytes()[allocator_[extent].offset], {&allocator_, extent}};
  buffer.size_ = size;
  return buffer;
}

}  // namespace tiffin::disk
