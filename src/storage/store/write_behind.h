// Writes committed objects to the drives in the background, in the order of the WriteBacklog.
//
// With compression, an object passes through the CompressionQueue first, because its disk space
// depends on its compressed size. It counts as being written from then on.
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

#include "storage/store/compression_queue.h"
#include "storage/store/overwrites.h"
#include "storage/store/promoter.h"
#include "storage/store/write_backlog.h"
#include "storage/store/write_speed.h"

namespace tiffin::store {

class WriteBehind {
 public:
  WriteBehind(Catalog& catalog, DiskIndex& disk_index, Evictor& evictor, Promoter& promoter,
              const Overwrites& overwrites, Durability& durability, const Drives& drives,
              disk::CodecThreads& codec_threads, std::uint64_t memory_bytes);

  WriteBacklog& backlog() { return backlog_; }
  // See NodeOptions::disk_min_speed.
  void set_min_speed(std::uint64_t bytes_per_second) { speed_.set_minimum(bytes_per_second); }
  void enable_compression(disk::BufferPool& buffers) { compression_.enable(buffers); }

  // Queues the object and the rest of its commit group, however long the queue is. Does nothing if
  // it is already queued or written.
  void add(Slot slot);
  // Calls back once all objects that are in memory only have been queued, or are gone.
  void after_queueing_all(std::function<void()> callback);
  void on_compressed(const disk::CodecResult& result) { compression_.on_compressed(result); }
  void on_written(const disk::IoCompletion& completion);
  // Called after every sync, whether or not it succeeded.
  void on_sync_end(std::uint64_t sequence);
  // Starts writes, and returns when to call again. If `may_start` is false, as it is while free
  // space is being zeroed or the syncs are stalled, it only reads back and notifies waiters.
  Time advance(Time now, bool may_start);

  // Calls back once all objects added so far are written or skipped, with an error for a skip.
  void after_writes(std::function<void(Status)> callback);
  std::size_t waiters() const { return waiters_.size() + backlog_.waiters(); }

  // Allocates space for the object on any drive, or on `only_drive`. Each eviction from disk takes
  // one of `steps`. Returns false if they run out, or if a drive must first grow its records file.
  Result<bool> allocate_on_disk(Slot slot, unsigned& steps,
                                std::optional<std::size_t> only_drive = std::nullopt);

  std::uint64_t backlog_bytes() const { return backlog_.bytes(); }
  // The bytes that a flush would write, apart from skipped objects.
  std::uint64_t unwritten_bytes() const { return backlog_.bytes() + backlog_.rejected_bytes(); }
  bool is_compressing() const { return compression_.is_busy(); }
  bool is_slow() const { return speed_.is_slow(); }
  // Whether such a put must wait for the drives before it may reserve memory. One of blocks without
  // a hard pin never does.
  bool must_wait(KeyKind kind, Pin pin) const {
    return backlog_.is_full(kind) && (pin == Pin::kHard || (kind == KeyKind::kNamed && !is_slow()));
  }
  const Error& last_skip() const { return last_skip_; }
  std::uint64_t skips() const { return skips_; }
  std::uint64_t errors() const { return errors_; }
  void add_stats(Stats& stats) const;

 private:
  struct Writing {
    std::uint8_t drive;
    disk::BufferPool::Buffer compressed;  // Empty if the value is written as it is.
    bool may_be_lost = false;  // A sync of its drive failed during the write, which may be lost.
  };
  struct Unsynced {
    Slot slot;
    std::uint64_t version;
    std::uint64_t sequence;  // The first sync that covers it.
  };

  Time update_speed(Time now);
  Time start_writes(Time now);
  // These two return false if they can do nothing now.
  bool start_next(unsigned& steps);
  bool start_next_compressed(unsigned& steps);
  bool has_room_to_write() const;
  bool has_room_to_compress() const;
  // Like allocate_on_disk(), but an error means that the object is to be skipped.
  Result<bool> place(Slot slot, unsigned& steps);
  void write(Slot slot, disk::BufferPool::Buffer compressed);
  // Applies a sync's result to the object. Returns false if the object needs a later sync.
  bool apply_sync_result(const Unsynced& written, std::uint64_t sequence);
  bool read_back();  // Returns true if it has more work that needs no I/O.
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
  WriteBacklog backlog_;
  CompressionQueue compression_;
  WriteSpeed speed_;
  Time next_slow_warning_;
  std::uint64_t last_added_group_ = 0;
  // The next three and `waiters_` are keyed by DiskIndex::Copy::version.
  std::map<std::uint64_t, Writing> writing_;
  std::set<std::uint64_t> awaiting_sync_;  // Those of `unsynced_` that must stay in memory.
  std::map<std::uint64_t, Slot> to_read_back_;
  std::vector<Unsynced> unsynced_;      // All objects that are written but not yet synced.
  std::uint64_t awaited_sequence_ = 0;  // The sync that covers all of `awaiting_sync_`.
  Time reading_back_since_;
  bool reading_back_failed_ = false;
  std::multimap<std::uint64_t, std::function<void(Status)>> waiters_;
  std::uint64_t writing_bytes_ = 0;
  // A small backlog waits until this time, so that its objects can share a page or an I/O.
  Time batch_deadline_ = Time::max();
  std::uint64_t placed_bytes_ = 0;  // A running total, which moves on to the next drive each MiB.
  Error last_skip_{Code::kUnavailable, "a drive has failed; check it"};
  std::uint64_t skips_ = 0;
  std::uint64_t skipped_bytes_ = 0;
  std::uint64_t errors_ = 0;
  LogThrottle error_log_throttle_;
};

}  // namespace tiffin::store
