// Brings objects from the drives back into memory. All who want one share its one read.
//
// A read that fails is tried again. Only a checksum that is wrong twice ends an object.
#pragma once

#include <deque>
#include <span>
#include <unordered_map>

#include "storage/store/evictor.h"
#include "storage/store/ledger.h"

namespace tiffin::store {

enum class Presence : std::uint8_t { kInMemory, kComing, kNoRoom, kLost };

// For those who waited for a read that has failed.
Error read_failure();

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
  // Whether a read of it has been given up since then. The next fetch() tries again.
  bool has_failed_since(Slot slot, Time since) const;
  // Returns when to call again.
  Time advance(Time now);

  std::uint64_t errors() const { return errors_; }
  std::uint64_t promotions() const { return promotions_; }
  // Objects that were found damaged before any sync had covered them.
  std::uint64_t unsynced_losses() const { return unsynced_losses_; }

 private:
  struct Ahead {
    Slot slot;
    std::uint64_t version;
    std::uint64_t size;
  };

  struct Trouble {
    unsigned failed_reads = 0;
    unsigned wrong_sums = 0;
  };
  struct Timed {
    Slot slot;
    Time time;
  };

  void start_read(Slot slot, bool alone);
  // Nothing if it is worth another read.
  std::optional<LoadOutcome> judge(const disk::Moved& moved);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  Ledger& ledger_;
  Evictor& evictor_;
  Placement& placement_;
  const Drives& drives_;
  std::uint64_t memory_bytes_;
  std::deque<Ahead> ahead_;
  std::unordered_map<Slot, Trouble> troubles_;  // Of loads that are under way.
  std::deque<Timed> retries_;                   // By when they are due.
  std::unordered_map<Slot, Time> failed_at_;
  std::deque<Timed> failures_;  // The same, oldest first.
  std::uint64_t ahead_bytes_ = 0;
  std::uint64_t reading_bytes_ = 0;
  std::uint64_t errors_ = 0;
  std::uint64_t promotions_ = 0;
  std::uint64_t unsynced_losses_ = 0;
};

}  // namespace tiffin::store
