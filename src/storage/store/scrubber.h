// Zeroes the bytes on the drives that belong to no value, when a flush follows a removal.
//
// Nothing records where a key's earlier copies were, so a pass takes all such bytes. Until a flush
// asks for one, a removal costs no I/O on the payloads.
#pragma once

#include <functional>
#include <vector>

#include "storage/store/durability.h"
#include "storage/store/evictor.h"

namespace tiffin::store {

class Scrubber {
 public:
  using Then = std::function<void(Status)>;

  Scrubber(const Catalog& catalog, Evictor& evictor, Durability& durability, const Drives& drives)
      : catalog_(catalog), evictor_(evictor), durability_(durability), drives_(drives) {}

  void note_removal() { is_owed_ = !drives_.empty(); }
  bool has_work() const { return is_owed_ || !running_.empty(); }
  // Runs `then` after a pass that begins from now on.
  void after_pass(Then then) { next_.push_back(std::move(then)); }
  std::size_t waiters() const { return next_.size() + running_.size(); }

  // No write may be given a place meanwhile, since that could be one that is being zeroed.
  bool is_zeroing() const { return !batches_.empty(); }
  // Returns when to call again.
  Time advance(Time now);

 private:
  // False if the pass has reached the end of every drive.
  bool start_batches();
  void end_batches();

  const Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  Evictor& evictor_;
  Durability& durability_;
  const Drives& drives_;
  bool is_owed_ = false;
  std::vector<Then> next_;
  std::vector<Then> running_;
  Status outcome_;
  std::vector<std::uint64_t> cursors_;             // For each drive, as is the next.
  std::vector<std::vector<disk::Piece>> batches_;  // Empty between two batches.
};

}  // namespace tiffin::store
