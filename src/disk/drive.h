// One folder on one drive. It moves bytes and keeps records, and decides nothing. For one thread.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "disk/io_queue.h"
#include "disk/scribe.h"
#include "disk/space.h"
#include "disk/survey.h"
#include "tiffin/node.h"

namespace tiffin::disk {

class Drive {
 public:
  static Status check_size(std::uint64_t bytes);
  // Locks the folder and reads its records. It writes to no file that exists.
  static Result<std::unique_ptr<Drive>> open(const DiskOptions& options, FileSystem& files,
                                             Survey& survey);
  Drive(DiskOptions options, Fd lock, std::unique_ptr<File> records, std::unique_ptr<File> payloads,
        const Header& header);
  Drive(const Drive&) = delete;
  Drive& operator=(const Drive&) = delete;
  ~Drive();

  // The steps of a start, which block. A failure in any of them only counts as an error.
  void stamp(std::uint32_t identity, std::uint64_t run_count, std::uint64_t run,
             std::uint64_t next_run);
  bool copy_payload(std::span<const Piece> from, std::span<const Piece> to);
  // False if the file system has not set the space aside.
  bool set_file_sizes();
  Status start(const Bell& done);

  const DiskOptions& options() const { return options_; }
  // "io_uring, O_DIRECT", or what stands in for either and why.
  const std::string& io_method() const { return io_method_; }
  Space& space() { return space_; }
  const Space& space() const { return space_; }
  Scribe& scribe() { return *scribe_; }
  const Scribe& scribe() const { return *scribe_; }
  bool is_sound() const { return scribe_->health() == Health::kSound; }

  // Moves collect until send(), so that neighbours can be merged.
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
  std::unique_ptr<File> records_;
  std::unique_ptr<File> payloads_;
  Header header_;
  Space space_;
  std::string io_method_;
  std::vector<Move> reads_;
  std::vector<Move> writes_;
  std::uint64_t operations_ = 0;
  std::uint64_t read_bytes_ = 0;
  std::uint64_t written_bytes_ = 0;
  std::uint64_t charged_bytes_ = 0;  // The part of written_bytes() that the header has counted.
  std::uint64_t unsent_bytes_ = 0;
  std::uint64_t start_errors_ = 0;
  std::unique_ptr<Scribe> scribe_;
  std::unique_ptr<IoQueue> queue_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace tiffin::disk
