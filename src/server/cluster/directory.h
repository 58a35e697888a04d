// The records that this node keeps as a home. For any thread.
//
// - A record may outlast its value, so it is only a hint. But a member that is settled has a record
//   of every named key that it holds or is about to store.
// - The records of named keys stay when their holder leaves, until someone writes the key. They are
//   what lets a node that returns keep a value.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "server/cluster/record_table.h"
#include "server/cluster/view.h"
#include "util/clock.h"

namespace tiffin::cluster {

class Directory {
 public:
  static constexpr std::size_t kMaxWatches = std::size_t{1} << 18U;
  static constexpr std::chrono::seconds kWatchLife{5};
  static constexpr std::chrono::hours kAwayLife{24};
  // Called with the lock held.
  using OnWatched = std::function<void(std::uint64_t watcher, const Digest&)>;

  // Beyond `max_records`, holders become unsettled.
  Directory(std::size_t max_records, OnWatched on_watched)
      : max_records_(max_records), on_watched_(std::move(on_watched)) {}

  // For one thread, which must sweep between any two views.
  void set_view(ViewPtr view);
  void sweep();

  Result<Sightings> look(const Look& look);
  Result<wire::Number> begin(const Begin& begin);
  Result<wire::Number> publish(const Publish& publish);
  Result<wire::Outcomes> confirm(const Confirm& confirm);

  std::size_t record_count();
  std::size_t unsettled_count();

 private:
  using Record = RecordTable::Record;
  struct Standing {
    bool settled = false;
    bool was_settled = false;  // In the previous view.
    bool overflowed = false;
  };
  struct Watch {
    std::uint64_t watcher;
    Time until;
  };

  Result<Seat> sender_of(const Envelope& envelope) const;
  void apply(Seat holder, std::span<const Entry> entries);
  void apply(Seat holder, const Entry& entry);
  void watch(std::uint64_t watcher, const Digest& digest, Time now);
  bool is_obsolete(const Record& record) const;

  const std::size_t max_records_;
  const OnWatched on_watched_;
  std::mutex mutex_;  // Guards all below.
  ViewPtr view_;
  std::uint64_t previous_fingerprint_ = 0;
  std::vector<Standing> standings_;  // By seat.
  // The incarnations that have left, with their names, for as long as their records are of use.
  std::map<std::uint64_t, std::pair<std::string, Time>> away_;
  RecordTable records_;
  std::unordered_multimap<Digest, Watch, Digest::Hash> watches_;
  Time watches_tidied_;
};

Error other_view();

}  // namespace tiffin::cluster
