// The nodes that make up the pool, as one client reaches them. Any of them can serve any call.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "apps/mooncake/settings.h"
#include "server/membership/roster.h"
#include "util/chore.h"

namespace tiffin::mooncake {

// For any thread.
class Segment {
 public:
  // Tries shared memory at once. A connection over the network is made on first use.
  Segment(roster::Member member, const Settings& settings);

  const roster::Member& member() const { return member_; }
  bool is_near() const { return near_.has_value(); }
  // For one that is near.
  const Client& near() const { return near_.value(); }
  Result<Client> client();
  void close();

 private:
  Result<Client> connect(const std::string& address) const;

  const roster::Member member_;
  const ClientOptions options_;
  const std::string space_;
  std::optional<Client> near_;
  std::mutex mutex_;
  std::optional<Client> far_;
};

struct Pool {
  // Where a batch of so many bytes goes: first the one to try, and then the rest that its largest
  // value fits. `holder` is the address of the one that has the keys already, if one does.
  std::vector<Segment*> choose(const Config& config, std::string_view holder, std::uint64_t bytes,
                               std::uint64_t largest) const;
  std::uint64_t largest_segment() const;
  bool has(std::string_view name) const;

  std::vector<std::shared_ptr<Segment>> segments;  // The near ones first.
  std::size_t near_count = 0;
  std::size_t node_count = 0;
  bool has_absent_disk = false;  // One whose client has stopped, and whose keys may come back.
};

// Follows the roster, for one process. For any thread.
class Segments {
 public:
  // `settings` must outlive it.
  explicit Segments(const Settings& settings) : settings_(settings) {}

  // Up to a second old, unless it is empty.
  Result<std::shared_ptr<const Pool>> current();
  Result<std::shared_ptr<const Pool>> refresh();
  // As refresh(), but it does not wait for a master that has just failed to answer.
  Result<std::shared_ptr<const Pool>> fresh() { return is_cut_off_ ? current() : refresh(); }
  // Before a removal of keys that are found by listing, which misses the disks that are away. When
  // those return, they empty the namespace if `removes_all`, and otherwise serve none of their
  // keys.
  Status warn_absent_disks(bool removes_all);
  void close();

 private:
  Status start();
  Result<std::shared_ptr<const Pool>> read_roster();
  Result<std::shared_ptr<const Pool>> reach_attached();
  std::shared_ptr<const Pool> known() const;

  const Settings& settings_;
  std::timed_mutex refreshing_;  // Guards the next three.
  std::unique_ptr<roster::Roster> roster_;
  std::int64_t revision_ = 0;
  bool closed_ = false;
  std::atomic<bool> is_cut_off_ = false;
  mutable std::mutex mutex_;
  std::shared_ptr<const Pool> pool_;
  Chore follower_;
};

}  // namespace tiffin::mooncake
