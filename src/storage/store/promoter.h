// Promotes objects from disk to memory. Concurrent requests for an object share one read. A failed
// read is retried, and an object is dropped only if its checksum is wrong twice.
#pragma once

#include <deque>
#include <span>
#include <unordered_map>

#include "storage/store/compressed_reads.h"
#include "storage/store/disk_index.h"
#include "storage/store/evictor.h"
#include "util/log.h"

namespace tiffin::store {

enum class FetchStatus : std::uint8_t { kInMemory, kLoading, kNotStarted, kLost };

// The error for the calls that waited for a failed read.
Error read_failure();

class Promoter {
 public:
  Promoter(Catalog& catalog, DiskIndex& disk_index, Evictor& evictor, Placement& placement,
           const Drives& drives, disk::CodecThreads& codec_threads, std::uint64_t memory_bytes)
      : catalog_(catalog),
        disk_index_(disk_index),
        evictor_(evictor),
        placement_(placement),
        drives_(drives),
        compressed_reads_(objects_, disk_index, drives, codec_threads),
        memory_bytes_(memory_bytes) {}

  // Making space is limited in each turn of the event loop. If a read has not started for that
  // reason, is_making_space() is true, and the next turn should come at once.
  void begin_turn() {
    budget_ = {};
    is_making_space_ = false;
  }
  bool is_making_space() const { return is_making_space_; }

  // `slot` may be any number. If `start` is set, begins the read when there is memory for it.
  //
  // Without a NUMA preference, the object goes to the node that its last client preferred. That
  // suits read-ahead, which a scheduler requests for shards that their own ranks then read.
  FetchStatus fetch(Slot slot, bool start, NumaNodeId preferred = kAnyNumaNode);
  // Queues a read, unless read-ahead already accounts for half of the memory.
  void read_ahead(Slot slot);
  void on_read(const disk::IoCompletion& completion);
  void on_decompressed(const disk::CodecResult& result);
  // Whether a read of the object has failed all attempts since `since`. A new fetch() retries.
  bool has_failed_since(Slot slot, Time since) const;
  // Whether the object is stored, but has not been read since a restart.
  bool is_unverified(Slot slot) const {
    return disk_index_[slot].unverified && objects_.is_stored(slot);
  }
  // Starts retries and read-ahead, and returns when to call again.
  Time advance(Time now);

  std::uint64_t errors() const { return errors_; }
  std::uint64_t promotions() const { return promotions_; }
  // Counts failed loads too.
  std::uint64_t ended_loads() const { return ended_loads_; }
  // The number of objects that were found corrupt before they had been synced.
  std::uint64_t unsynced_losses() const { return unsynced_losses_; }

 private:
  struct ReadAhead {
    Slot slot;
    std::uint64_t version;
    std::uint64_t size;
  };

  struct ReadErrors {
    unsigned failed_reads = 0;
    unsigned checksum_mismatches = 0;
  };
  struct TimedSlot {
    Slot slot;
    Time time;
  };

  void start_read(Slot slot, bool no_merge);
  void end_attempt(Slot slot, disk::ValueState state);
  // Returns nullopt if the read should be retried.
  std::optional<LoadOutcome> outcome_of(Slot slot, disk::ValueState state);
  void log_failure(Slot slot, LoadOutcome outcome);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  DiskIndex& disk_index_;
  Evictor& evictor_;
  Placement& placement_;
  const Drives& drives_;
  CompressedReads compressed_reads_;
  std::uint64_t memory_bytes_;
  WorkBudget budget_;
  bool is_making_space_ = false;
  std::deque<ReadAhead> read_ahead_;
  std::unordered_map<Slot, ReadErrors> read_errors_;  // For loads in progress.
  std::deque<TimedSlot> retries_;                     // Ordered by due time.
  std::unordered_map<Slot, Time> failed_at_;
  std::deque<TimedSlot> failures_;  // The entries of `failed_at_`, oldest first.
  std::uint64_t read_ahead_bytes_ = 0;
  std::uint64_t reading_bytes_ = 0;
  std::uint64_t errors_ = 0;
  std::uint64_t promotions_ = 0;
  std::uint64_t ended_loads_ = 0;
  std::uint64_t unsynced_losses_ = 0;
  LogThrottle corruption_log_throttle_{std::chrono::seconds(1)};
  LogThrottle failure_log_throttle_{std::chrono::seconds(1)};
};

}  // namespace tiffin::store
