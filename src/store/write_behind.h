// Writes every committed object to a drive, oldest first.
//
// An object that finds no room or budget, or whose write fails, is skipped: it lives in memory as
// if there were no disk, until a flush or a demotion tries it again.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "store/evictor.h"
#include "store/ledger.h"

namespace tiffin::store {

class WriteBehind {
 public:
  WriteBehind(Catalog& catalog, Ledger& ledger, Evictor& evictor, const Drives& drives,
              std::uint64_t memory_bytes);

  // Does nothing if the object is written or on its way.
  void add(Slot slot);
  void remove(Slot slot);
  void retry_skipped();
  void on_written(const disk::Moved& moved);
  // Starts writes, and returns when to call again.
  Time advance(Time now);

  // Runs `then` once all that was added so far has been written or skipped. It is told of a skip.
  void after_writes(std::function<void(Status)> then);
  std::size_t waiters() const { return waiters_.size(); }

  // Finds the object a place on any drive, or on `only_drive`, evicting from the disk for it.
  Status find_place(Slot slot, std::optional<std::size_t> only_drive = std::nullopt);

  std::uint64_t backlog_bytes() const { return backlog_bytes_; }
  // Puts wait then, so that they cannot crowd out all that is being read.
  bool is_backlog_full() const { return backlog_bytes_ >= max_backlog_bytes_; }
  std::uint64_t skips() const { return skips_; }
  std::uint64_t errors() const { return errors_; }

 private:
  void enqueue(Slot slot);
  bool start_next();
  void skip(Slot slot, const Error& reason);
  void tell_waiters();

  Catalog& catalog_;
  Ledger& ledger_;
  Evictor& evictor_;
  const Drives& drives_;
  std::uint64_t max_backlog_bytes_;
  SlotHeap queued_;  // By version, as are the next two.
  SlotHeap skipped_;
  std::set<std::uint64_t> writing_;
  std::multimap<std::uint64_t, std::function<void(Status)>> waiters_;
  std::uint64_t backlog_bytes_ = 0;
  std::uint64_t writing_bytes_ = 0;
  Time gather_until_ = Time::max();
  std::uint64_t placed_bytes_ = 0;
  Error last_skip_{Code::kStoreFull, {}};
  std::uint64_t skips_ = 0;
  std::uint64_t errors_ = 0;
};

}  // namespace tiffin::store
