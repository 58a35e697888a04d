// The arena is the shared memory that holds the payloads of the memory tier, and nothing else.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "storage/memory/prefaulter.h"
#include "storage/memory/segments.h"
#include "util/shared_memory.h"

namespace tiffin::memory {

struct ArenaOptions {
  // If set, the whole arena is bound to this NUMA node. Otherwise each NUMA node gets a segment.
  std::optional<unsigned> numa_node;
  const NumaSystem* numa = nullptr;  // Null selects host_numa(). It must outlive the arena.
};

class Arena {
 public:
  // The arena is usable at once. Background threads fault it in, on huge pages if possible.
  static Result<std::unique_ptr<Arena>> create(std::uint64_t size,
                                               const ArenaOptions& options = {});
  Arena(SharedMemory memory, Segments segments, const NumaSystem& numa);

  // Waits until the arena is faulted in, unless that would take longer than `limit`.
  void prefault_within(Clock::duration limit) const { prefaulter_.finish_within(limit); }

  const Fd& file() const { return memory_.file; }
  std::byte* data() const { return memory_.mapping.data(); }
  std::uint64_t size() const { return memory_.mapping.size(); }
  const Segments& segments() const { return segments_; }
  std::uint64_t prefaulted_bytes() const { return prefaulter_.faulted_bytes(); }
  std::uint64_t huge_page_bytes() const { return prefaulter_.huge_page_bytes(); }
  std::uint64_t misplaced_bytes() const { return prefaulter_.misplaced_bytes(); }

 private:
  SharedMemory memory_;
  Segments segments_;
  mutable Prefaulter prefaulter_;  // Last, so that its threads end before the memory is unmapped.
};

}  // namespace tiffin::memory
