#include "storage/memory/arena.h"

#include <sys/mman.h>
#include "util/log.h"

namespace tiffin::memory {
namespace {

Result<Segments> choose_segments(const Mapping& mapping, const ArenaOptions& options,
                                 const NumaSystem& numa) {
  if (options.numa_node) {
    TIFFIN_TRY(bind_to_numa_node(mapping, *options.numa_node));
    return one_segment(mapping.size(), static_cast<NumaNodeId>(*options.numa_node));
  }
  Result<Segments> segments = place_segments({mapping.data(), mapping.size()}, numa);
  if (segments.ok()) return segments;
  // The placement was not requested and affects only speed, so the node starts without it.
  log_warning("the arena is not divided among NUMA nodes: {}", segments.error().message);
  return one_segment(mapping.size());
}

}  // namespace

Result<std::unique_ptr<Arena>> Arena::create(std::uint64_t size, const ArenaOptions& options) {
  const NumaSystem& numa = options.numa != nullptr ? *options.numa : host_numa();
  TIFFIN_LET(memory, SharedMemory::create("tiffin-arena", size, Access::kReadWrite));
  TIFFIN_LET(segments, choose_segments(memory.mapping, options, numa));
  ::madvise(memory.mapping.data(), size, MADV_HUGEPAGE);
  auto arena = std::make_unique<Arena>(std::move(memory), std::move(segments), numa);
  TIFFIN_TRY(arena->prefaulter_.start());
  return arena;
}

Arena::Arena(SharedMemory memory, Segments segments, const NumaSystem& numa)
    : memory_(std::move(memory)),
      segments_(std::move(segments)),
      prefaulter_(data(), segments_, numa) {}

}  // namespace tiffin::memory
