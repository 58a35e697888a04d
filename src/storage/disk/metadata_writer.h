// Writes changes to a drive's records file in order, on its own thread, and syncs both files.
//
// Each change is kept until a sync has made it durable. After any failure all unsynced changes are
// written again, because the kernel may have dropped the dirty pages that it could not write.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "storage/disk/extent_allocator.h"
#include "storage/disk/file.h"
#include "storage/disk/format.h"
#include "util/fd.h"
#include "util/thread.h"

namespace tiffin::disk {

class MetadataWriter {
 public:
  MetadataWriter(File& records, File& payloads, const EventFd& completion_event)
      : records_(records), payloads_(payloads), completion_event_(completion_event) {}
  MetadataWriter(const MetadataWriter&) = delete;
  MetadataWriter& operator=(const MetadataWriter&) = delete;
  ~MetadataWriter();
  Status start();

  // The public functions are for the node's thread. Changes are buffered until submit().
  void write(std::uint64_t offset, std::string_view bytes);
  void erase(std::uint64_t offset, std::size_t bytes);
  // Zeroes these byte ranges of the payload file in the next sync, replacing any ranges not yet
  // submitted. They must meet the conditions of zero_ranges() in zeroing.h.
  void zero_payloads(std::vector<Piece> ranges) { buffered_zeroing_ = std::move(ranges); }
  // A `sequence` above 0 also requests a sync. Even if that fails, it ends by setting
  // synced_sequence() to that number and notifying `completion_event`, so check the results below.
  void submit(std::uint64_t sequence = 0);
  bool has_unsynced_changes() const { return has_unsynced_ || records_failed_; }

  // Starts at once, and notifies `completion_event` at its end. Only one may be under way.
  void grow_records(const RecordsGrowth& growth);
  // Returns, once, whether the growth that has ended has reserved its range.
  std::optional<bool> take_growth_result();

  // Records the files' current sizes. If one is later shorter, has_lost_files() becomes true. The
  // writer must be idle.
  void record_file_sizes();

  std::uint64_t synced_sequence() const { return synced_sequence_; }
  // The results of the last sync. The next sync retries failed records, but not failed payloads.
  bool records_failed() const { return records_failed_; }
  bool payloads_failed() const { return payloads_failed_; }
  bool zeroing_failed() const { return zeroing_failed_; }
  // Whether another process has truncated or deleted a file, which loses data that was durable.
  bool has_lost_files() const { return has_lost_files_; }
  // Whether zeroing has succeeded by punching holes, without writes.
  bool zeroes_by_holes() const { return zeroes_by_holes_; }
  std::uint64_t errors() const { return errors_; }
  std::uint64_t written_bytes() const { return written_bytes_; }

 private:
  struct Change {
    std::uint64_t offset;
    std::uint64_t size;
    // Empty for an erasure. Zeros past the file's end are skipped when changes are written again.
    std::string bytes;
  };

  static void append(std::vector<Change>& changes, Change change);
  void run();
  void check_files();
  void grow(const RecordsGrowth& growth);
  bool apply(std::span<const Change> changes);
  void sync_payloads(std::span<const Piece> to_zero);
  void sync_records();
  void compact_unsynced();  // Keeps only the last change to each cell.

  File& records_;
  File& payloads_;
  const EventFd& completion_event_;
  std::vector<Change> buffered_;
  std::vector<Piece> buffered_zeroing_;
  bool has_unsynced_ = false;

  std::mutex mutex_;  // Guards the next six.
  std::vector<Change> submitted_;
  std::vector<Piece> submitted_zeroing_;
  std::uint64_t requested_sequence_ = 0;
  bool stopping_ = false;
  std::optional<RecordsGrowth> growth_;
  std::optional<bool> growth_result_;
  ConditionVariable changed_;

  // Only the writer's thread uses these three.
  std::vector<Change> unsynced_;
  bool must_rewrite_ = false;
  std::vector<std::uint64_t> dirty_pages_;  // Written since the last sync, for written_bytes().

  std::atomic<std::uint64_t> records_end_ = 0;
  std::atomic<std::uint64_t> payloads_end_ = 0;
  std::atomic<std::uint64_t> synced_sequence_ = 0;
  std::atomic<bool> records_failed_ = false;
  std::atomic<bool> payloads_failed_ = false;
  std::atomic<bool> zeroing_failed_ = false;
  std::atomic<bool> has_lost_files_ = false;
  std::atomic<bool> zeroes_by_holes_ = false;
  std::atomic<std::uint64_t> errors_ = 0;
  std::atomic<std::uint64_t> written_bytes_ = 0;
  Thread thread_;
};

}  // namespace tiffin::disk
