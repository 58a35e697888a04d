// Zeroes the payload bytes that belong to no value, when a flush follows a removal.
//
// The locations of a key's earlier copies are not recorded, so a pass zeroes all such bytes. Until
// a flush requests a pass, a removal causes no I/O on the payload file.
#pragma once

#include <functional>
#include <vector>

#include "storage/store/durability.h"
#include "storage/store/evictor.h"

namespace tiffin::store {

class Scrubber {
 public:
  using Callback = std::function<void(Status)>;

  Scrubber(const Catalog& catalog, Evictor& evictor, Durability& durability, const Drives& drives)
      : catalog_(catalog), evictor_(evictor), durability_(durability), drives_(drives) {}

  void record_removal() { needs_pass_ = !drives_.empty(); }
  bool has_work() const { return needs_pass_ || !running_.empty(); }
  // Calls back after the next pass that starts.
  void after_pass(Callback callback) { next_.push_back(std::move(callback)); }
  std::size_t waiters() const { return next_.size() + running_.size(); }

  // While this is true no disk space may be allocated, because the space could be getting zeroed.
  bool is_zeroing() const { return !batches_.empty(); }
  // Starts the next batch, and returns when to call again.
  Time advance(Time now);

 private:
  // Returns false if the pass has reached the end of every drive.
  bool start_batches();
  void end_batches();

  const Catalog& catalog_;
  Evictor& evictor_;
  Durability& durability_;
  const Drives& drives_;
  bool needs_pass_ = false;
  std::vector<Callback> next_;
  std::vector<Callback> running_;
  Status outcome_;
  std::vector<std::uint64_t> cursors_;             // By drive.
  std::vector<std::vector<disk::Piece>> batches_;  // By drive. Empty between batches.
};

}  // namespace tiffin::store
