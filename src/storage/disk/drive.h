// One drive of the disk tier: a folder with its files, allocator and I/O threads. It executes reads
// and writes and contains no caching policy. It is not thread-safe.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "storage/disk/buffer_pool.h"
#include "storage/disk/extent_allocator.h"
#include "storage/disk/folder.h"
#include "storage/disk/io_queue.h"
#include "storage/disk/metadata_writer.h"
#include "tiffin/node.h"

namespace tiffin::disk {

class Drive {
 public:
  static Status check_size(std::uint64_t bytes);
  // Takes over the folder's lock and creates any missing file, but writes no data.
  static Result<std::unique_ptr<Drive>> open(DiskOptions options, FileSystem& files,
                                             Folder& folder);
  Drive(DiskOptions options, Fd lock, DriveFiles files);
  Drive(const Drive&) = delete;
  Drive& operator=(const Drive&) = delete;
  ~Drive();

  // The next five functions are for start-up, and block.
  DriveFiles& files() { return files_; }
  ValueState verify(const Record& record);
  bool copy_payload(std::span<const Piece> from, std::span<const Piece> to);
  // Returns false if the file system could not reserve the space.
  bool set_file_sizes();
  Status start(const EventFd& completion_event);

  const DiskOptions& options() const { return options_; }
  // Returns "io_uring, O_DIRECT", or the fallback in use for either with its reason.
  const std::string& io_method() const { return io_method_; }
  ExtentAllocator& allocator() { return allocator_; }
  const ExtentAllocator& allocator() const { return allocator_; }
  MetadataWriter& metadata_writer() { return *metadata_writer_; }
  const MetadataWriter& metadata_writer() const { return *metadata_writer_; }
  // For reading compressed values. The memory outlives the drive's I/O.
  BufferPool& read_buffers() { return read_buffers_; }
  // Whether the drive may receive new values.
  bool is_healthy() const {
    return !metadata_writer_->has_lost_files() && !metadata_writer_->records_failed();
  }
  // Whether data written before the last sync may have failed to become durable.
  bool sync_failed() const { return !is_healthy() || metadata_writer_->payloads_failed(); }
  bool is_truncated(std::span<const Piece> pieces) {
    return extends_beyond(pieces, files_.payloads->size());
  }

  // Requests are buffered until submit(), so that adjacent ones can be merged. If more writes
  // follow at once, a few small ones stay buffered, so that they fill their pages.
  void add(Direction direction, IoRequest request);
  void submit(bool more_writes_follow);
  // Unlike submit(), this changes no file.
  void submit_reads();
  void sync(std::uint64_t sequence);
  std::vector<IoCompletion> take_completions();
  // Whether an allocation that has failed may succeed after the next completion event.
  bool is_growing_records() const { return allocator_.growth().has_value(); }
  // Call it before a record of a hard-pinned block is written or changed.
  void note_pinned_block();

  bool budget_allows(std::uint64_t bytes);
  std::uint64_t operations() const { return operations_; }
  std::uint64_t read_bytes() const { return read_bytes_; }
  std::uint64_t written_bytes() const { return written_bytes_ + metadata_writer_->written_bytes(); }
  std::uint64_t errors() const { return start_errors_ + metadata_writer_->errors(); }

 private:
  bool reserve_payloads();
  void submit_requests(Direction direction);

  DiskOptions options_;
  Fd lock_;
  DriveFiles files_;
  ExtentAllocator allocator_;
  BufferPool read_buffers_{kMaxCompressedValueBytes};
  bool is_reserved_ = false;
  bool has_submitted_growth_ = false;
  std::string io_method_;
  std::vector<IoRequest> reads_;
  std::vector<IoRequest> writes_;
  std::uint64_t operations_ = 0;
  std::uint64_t read_bytes_ = 0;
  std::uint64_t written_bytes_ = 0;
  std::uint64_t charged_bytes_ = 0;  // The part of written_bytes() that is counted in the header.
  std::uint64_t unsubmitted_bytes_ = 0;
  std::atomic<std::uint64_t> start_errors_ = 0;  // Counted without the store's lock.
  std::unique_ptr<MetadataWriter> metadata_writer_;
  std::unique_ptr<IoQueue> queue_;
  std::unique_ptr<IoEngine> engine_;
};

}  // namespace tiffin::disk
