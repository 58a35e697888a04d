// Brings objects from the drives back into memory. All who want one share its one read.
#pragma once

#include <deque>
#include <span>

#include "store/evictor.h"
#include "store/ledger.h"

namespace tiffin::store {

enum class Presence : std::uint8_t { kInMemory, kComing, kNoRoom, kLost };

class Loader {
 public:
  Loader(Catalog& catalog, Ledger& ledger, Evictor& evictor, Placement& placement,
         const Drives& drives, std::uint64_t memory_bytes)
      : catalog_(catalog),
        ledger_(ledger),
        evictor_(evictor),
        placement_(placement),
        drives_(drives),
        memory_bytes_(memory_bytes) {}

  // `slot` may be any number. With `start`, begins the read if there is room for it.
  //
  // Without a preference, the object goes where its last client wanted it. A read-ahead is asked
  // for by an engine's scheduler, but each shard is then read by the rank that wrote it.
  Presence fetch(Slot slot, bool start, NumaNodeId preferred = kAnyNumaNode);
  // Queues the object, unless half of the memory is queued already.
  void read_ahead(Slot slot);
  void on_read(const disk::Moved& moved);
  void advance();

  std::uint64_t errors() const { return errors_; }
  std::uint64_t promotions() const { return promotions_; }

 private:
  struct Ahead {
    Slot slot;
    std::uint64_t version;
    std::uint64_t size;
  };

  Catalog& catalog_;
  Ledger& ledger_;
  Evictor& evictor_;
  Placement& placement_;
  const Drives& drives_;
  std::uint64_t memory_bytes_;
  std::deque<Ahead> ahead_;
  std::uint64_t ahead_bytes_ = 0;
  std::uint64_t reading_bytes_ = 0;
  std::uint64_t errors_ = 0;
  std::uint64_t promotions_ = 0;
};

}  // namespace tiffin::store
