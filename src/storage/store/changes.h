// What happens to stored objects, for those who count, publish or record it.
#pragma once

#include <cstdint>
#include <string_view>

#include "protocol/shm/layout.h"

namespace tiffin::store {

enum class Tier : std::uint8_t { kMemory, kDisk };

enum class Entrance : std::uint8_t {
  kPut,
  kWritten,   // To the disk.
  kLoaded,    // From the disk.
  kRestored,  // Found on the disk at a start.
};

enum class Exit : std::uint8_t {
  kMemoryFull,
  kDiskFull,
  kIndexFull,
  kQuota,
  kDemoted,  // A client asked for it.
  kRemoved,
  kReplaced,
  kInvalidated,  // Follows on_invalidate(), later. The namespace has no name by then.
  kDamaged,
  kMoved,  // To another node.
  kStale,  // The cluster does not vouch for it.
};

// Whether it was to make room.
constexpr bool is_eviction(Exit exit) { return exit <= Exit::kQuota; }

// Called under the store's lock, while the slot still has its key, size, namespace and parent. A
// watcher may only read the ObjectTable.
class Watcher {
 public:
  virtual ~Watcher() = default;
  virtual void on_enter(index::Slot /*slot*/, Tier /*tier*/, Entrance /*entrance*/) {}
  // `gone` is set for the last tier that had the object.
  virtual void on_exit(index::Slot /*slot*/, Tier /*tier*/, Exit /*exit*/, bool /*gone*/) {}
  // A read, a lease, or a put of a key that is there.
  virtual void on_use(index::Slot /*slot*/) {}
  virtual void on_invalidate(std::string_view /*space*/) {}
  virtual void add_stats(Stats& /*stats*/) const {}
};

}  // namespace tiffin::store
