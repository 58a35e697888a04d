// One drive of the disk tier: a folder with its files, allocator and I/O threads. It executes reads
// and writes and contains no caching policy. It is not thread-safe.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "storage/disk/folder.h"
#include "storage/disk/io_queue.h"
#include "storage/disk/scribe.h"
#include "storage/disk/space.h"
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
  Status start(const Bell& done);

  const DiskOptions& options() const { return options_; }
  // Returns "io_uring, O_DIRECT", or the fallback in use for either with its reason.
  const std::string& io_method() const { return io_method_; }
  Space& space() { return space_; }
  const Space& space() const { return space_; }
  Scribe& scribe() { return *scribe_; }
  const Scribe& scribe() const { return *scribe_; }
  // Whether the drive may receive new values.
  bool is_sound() const { return !scribe_->has_lost_files() && !scribe_->records_failed(); }
  // Whether data written before the last sync may have failed to become durable.
  bool sync_failed() const { return !is_sound() || scribe_->payloads_failed(); }
  bool is_cut_off(std::span<const Piece> pieces) {
    return extends_beyond(pieces, files_.payloads->size());
  }

  // Requests are buffered until submit(), so that adjacent ones can be merged.
  void add(Direction direction, Move move);
  void send();
  void sync(std::uint64_t ticket);
  std::vector<Moved> take_moved() { return queue_->take_moved(); }

  bool budget_allows(std::uint64_t bytes);
  std::uint64_t operations() const { return operations_; }
  std::uint64_t read_bytes() const { return read_bytes_; }
  std::uint64_t written_bytes() const { return written_bytes_ + scribe_->written_bytes(); }
  std::uint64_t errors() const { return start_errors_ + scribe_->errors(); }

 private:
  DiskOptions options_;
  Fd lock_;
  DriveFiles files_;
  Space space_;
  std::string io_method_;
  std::vector<Move> reads_;
  std::vector<Move> writes_;
  std::uint64_t operations_ = 0;
  std::uint64_t read_bytes_ = 0;
  std::uint64_t written_bytes_ = 0;
  std::uint64_t charged_bytes_ = 0;  // The part of written_bytes() that is counted in the header.
  std::uint64_t unsent_bytes_ = 0;
  std::uint64_t start_errors_ = 0;
  std::unique_ptr<Scribe> scribe_;
  std::unique_ptr<IoQueue> queue_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace tiffin::disk
