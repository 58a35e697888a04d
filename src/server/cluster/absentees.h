// Keeps account, for the nodes that are away, of what this one writes. For any thread.
//
// The writes go into a log in memory. An absent node's note says only where in that log to start
// reading, so etcd is asked before the first write and not for the others. A flush or a stop copies
// the writes into the note, where they outlast this node.
#pragma once

#include <deque>

#include "server/cluster/membership.h"

namespace tiffin::cluster {

class Absentees {
 public:
  static constexpr std::size_t kMaxLoggedWrites = std::size_t{1} << 19U;
  // For one note.
  static constexpr std::size_t kMaxVoidSpaces = 64;
  static constexpr std::size_t kMaxWriters = 64;
  static constexpr std::size_t kMaxSavedKeys = 2048;

  Absentees(Peers& peers, Membership& membership);

  // Before each attempt to write named keys.
  Status warn(const View& view);
  // Just before the writes take effect. If it fails, the attempt must be repeated.
  Status log(const View& view, std::span<const LoggedWrite> writes);
  Status warn_of_invalidation(const View& view, std::string_view space);
  // Does what it can. A write that stays in the log only is in doubt once this node has stopped.
  void save_log();

 private:
  // Changes the note, and says whether it did.
  using Change = std::function<bool(roster::Note&)>;

  Status amend_all(const View& view, const Change& change);
  bool add_writer(const View& view, roster::Note& note);
  bool move_log_into(const View& view, roster::Note& note);
  Result<LogPage> read(const ReadLog& request);

  // These two need `mutex_`. Each incarnation has a log of its own.
  Status open_log(const View& view);
  void append(std::span<const LoggedWrite> writes);

  Peers& peers_;
  Membership& membership_;
  std::timed_mutex amending_;
  std::atomic<bool> is_worth_saving_ = false;

  std::mutex mutex_;  // Guards all below.
  std::uint64_t incarnation_ = 0;
  std::uint64_t first_position_ = 0;
  std::deque<LoggedWrite> log_;
};

}  // namespace tiffin::cluster
