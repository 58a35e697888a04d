#include "memory/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "base/thread.h"
#include "memory/numa.h"

namespace tiffin::memory {
namespace {

// MADV_COLLAPSE, from Linux 6.1; older C libraries lack the name.
constexpr int kCollapse = 25;
constexpr int kBackgroundNiceness = 10;

}  // namespace

Result<std::unique_ptr<Arena>> Arena::create(std::uint64_t size,
                                             std::optional<unsigned> numa_node) {
  TIFFIN_LET(memory, SharedMemory::create("tiffin-arena", size, Access::kReadWrite));
  if (numa_node) TIFFIN_TRY(bind_to_numa_node(memory.mapping, *numa_node));
  ::madvise(memory.mapping.data(), size, MADV_HUGEPAGE);
  auto arena = std::make_unique<Arena>(std::move(memory));
  TIFFIN_LET(thread, start_thread("tiffin-prefault", [self = arena.get()] { self->prefault(); }));
  arena->prefaulter_ = std::move(thread);
  return arena;
}

Arena::~Arena() {
  stopping_ = true;
  if (prefaulter_.joinable()) prefaulter_.join();
}

// Clients may be writing already, so this never stores a byte itself.
void Arena::prefault() {
  ::setpriority(PRIO_PROCESS, static_cast<id_t>(::gettid()), kBackgroundNiceness);
  for (std::uint64_t at = 0; at < size() && !stopping_; at += kHugePageBytes) {
    const std::uint64_t length = std::min(kHugePageBytes, size() - at);
    // A range must have one page before it can be collapsed.
    ::madvise(data() + at, 1, MADV_POPULATE_WRITE);
    if (length == kHugePageBytes && ::madvise(data() + at, length, kCollapse) == 0) {
      huge_page_bytes_ += length;
    } else if (::madvise(data() + at, length, MADV_POPULATE_WRITE) != 0) {
      ::fallocate(file().get(), 0, static_cast<off_t>(at), static_cast<off_t>(length));
    }
    prefaulted_bytes_ += length;
  }
}

}  // namespace tiffin::memory
