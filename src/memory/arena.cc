#include "memory/arena.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "base/thread.h"
#include "memory/numa.h"

namespace tiffin::memory {
namespace {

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

void Arena::prefault() {
  ::setpriority(PRIO_PROCESS, static_cast<id_t>(::gettid()), kBackgroundNiceness);
  for (std::uint64_t at = 0; at < size() && !stopping_; at += kHugePageBytes) {
    const std::uint64_t length = std::min(kHugePageBytes, size() - at);
    if (fault_in({data() + at, length})) huge_page_bytes_ += length;
    prefaulted_bytes_ += length;
  }
}

}  // namespace tiffin::memory
