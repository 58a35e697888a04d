// Writes every committed object to a drive in the background, oldest first.
//
// An object whose write or sync fails is written again. It is skipped if it keeps failing, if there
// is no space, or if the drives' daily write budgets (--disk-write-budget) are spent. It then stays
// in memory only, until a flush or a demotion retries it.
//
// A hard pin, a member of an atomic put and a value that overwrites a durable one stay in memory
// until they are synced. Any other object may leave memory once it is written. If its sync then
// fails, the drive may have the only copy, so the object is "read back": it is loaded, verified by
// its checksum and written again. If the checksum is wrong, it is lost.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "storage/store/overwrites.h"
#include "storage/store/promoter.h"

namespace tiffin::store {

class WriteBehind {
 public:
  WriteBehind(Catalog& catalog, DiskIndex& disk_index, Evictor& evictor, Promoter& promoter,
              const Overwrites& overwrites, Durability& durability, const Drives& drives,
              std::uint64_t memory_bytes);

  // Does nothing if the object is already queued or written.
  void add(Slot slot);
  void remove(Slot slot);
  void retry_skipped();
  void on_written(const disk::IoCompletion& completion);
  // Called after every sync, whether or not it succeeded.
  void on_sync_end(std::uint64_t sequence);
  // Starts writes, and returns when to call again. If `may_start` is false, as it is while free
  // space is being zeroed or the syncs are stalled, it only reads back and notifies waiters.
  Time advance(Time now, bool may_start);

  // Calls back once all objects added so far are written or skipped, with an error for a skip.
  void after_writes(std::function<void(Status)> callback);
  std::size_t waiters() const { return waiters_.size(); }

  // Allocates space for the object on any drive, or on `only_drive`, evicting from disk as needed.
  Status allocate_on_disk(Slot slot, std::optional<std::size_t> only_drive = std::nullopt);

  std::uint64_t backlog_bytes() const { return backlog_bytes_; }
  // While the backlog is full puts wait, so that unwritten objects cannot displace all others.
  bool is_backlog_full() const { return backlog_bytes_ >= max_backlog_bytes_; }
  const Error& last_skip() const { return last_skip_; }
  std::uint64_t skips() const { return skips_; }
  std::uint64_t errors() const { return errors_; }

 private:
  struct Writing {
    std::uint8_t drive;
    bool may_be_lost = false;  // A sync of its drive failed during the write, which may be lost.
  };
  struct Unsynced {
    Slot slot;
    std::uint64_t version;
    std::uint64_t sequence;  // The first sync that covers it.
  };

  void enqueue(Slot slot);
  Time start_writes(Time now);
  bool start_next();
  // Applies a sync's result to the object. Returns false if the object needs a later sync.
  bool apply_sync_result(const Unsynced& written, std::uint64_t sequence);
  void read_back();
  void write_again(Slot slot);
  void skip(Slot slot, const Error& reason);
  void notify_waiters();

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  DiskIndex& disk_index_;
  Evictor& evictor_;
  Promoter& promoter_;
  const Overwrites& overwrites_;
  Durability& durability_;
  const Drives& drives_;
  std::uint64_t max_backlog_bytes_;
  // The next five and `waiters_` are keyed by DiskIndex::Copy::version, which numbers this node's
  // objects in the order in which they were first queued. It is not the key's cluster version.
  SlotHeap queued_;
  SlotHeap skipped_;
  std::map<std::uint64_t, Writing> writing_;
  std::set<std::uint64_t> awaiting_sync_;  // Those of `unsynced_` that must stay in memory.
  std::map<std::uint64_t, Slot> to_read_back_;
  std::vector<Unsynced> unsynced_;      // All objects that are written but not yet synced.
  std::uint64_t awaited_sequence_ = 0;  // The sync that covers all of `awaiting_sync_`.
  Time reading_back_since_;
  bool reading_back_failed_ = false;
  std::multimap<std::uint64_t, std::function<void(Status)>> waiters_;
  std::uint64_t backlog_bytes_ = 0;
  std::uint64_t writing_bytes_ = 0;
  // A small backlog waits until this time, so that its objects can share a page or an I/O.
  Time batch_deadline_ = Time::max();
  std::uint64_t placed_bytes_ = 0;  // A running total, which moves on to the next drive each MiB.
  Error last_skip_{Code::kUnavailable, "a drive has failed; check it"};
  std::uint64_t skips_ = 0;
  std::uint64_t errors_ = 0;
};

}  // namespace tiffin::store
