// Tracks leases, which protect keys from eviction and from unforced removal. A lease ends key by
// key as they are read, or all at once when it is released, expires, or its owner disconnects.
//
// The keys of a large lease that has ended stay unevictable until maintain() has released them.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "storage/store/catalog.h"
#include "storage/store/id_set.h"
#include "util/random.h"

namespace tiffin::store {

class Leases {
 public:
  static constexpr std::size_t kMaxLeases = 65536;
  static constexpr std::size_t kMaxLeasedKeys = 2 * kMaxBatchKeys;

  // The ids of the owner's connection and of the request that created the lease.
  using Origin = std::pair<std::uint64_t, std::uint64_t>;

  explicit Leases(Catalog& catalog) : catalog_(catalog) {}

  // Whoever has a lease's id may end it, so ids are random. None is 0, or has the sign bit.
  static LeaseId new_id() { return LeaseId{(random_uint64() >> 2U) + 1}; }
  static Time expiry_after(std::uint64_t ttl_ms);
  static Error limit_error();

  // Finds or creates the lease of `origin`. Returns kNone if it or `keys` more would pass a limit.
  LeaseId open(Origin origin, Time until, std::size_t keys);
  LeaseId find(Origin origin) const {
    const auto known = by_origin_.find(origin);
    return known != by_origin_.end() ? known->second : LeaseId::kNone;
  }
  void add(LeaseId id, Slot slot);

  // All of these ignore a lease that has ended.
  void end_key(LeaseId id, Slot slot);
  void end_if_empty(LeaseId id);
  void end(LeaseId id);
  void end(Origin origin) { end(find(origin)); }
  void end_all_of(std::uint64_t owner);

  // Ends expired leases, and releases the keys of ended ones. Returns when to call again.
  Time maintain(Time now, WorkBudget& budget);
  bool is_releasing() const { return !ended_.empty() || !ended_owners_.empty(); }
  // Whether a lease that has not ended has the object's key.
  bool protects(Slot slot) const;

  Time next_expiry() const { return by_expiry_.empty() ? Time::max() : by_expiry_.begin()->first; }
  std::size_t count() const { return leases_.size(); }
  std::size_t leased_keys() const { return leased_keys_; }

 private:
  struct Lease {
    Origin origin;
    Time until;
    IdSet key_states;
  };

  void end(LeaseId id, WorkBudget& budget);
  // Returns false if the owner has leases left.
  bool end_some_of(std::uint64_t owner, WorkBudget& budget);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  std::map<LeaseId, Lease> leases_;
  std::map<Origin, LeaseId> by_origin_;
  std::set<std::pair<Time, LeaseId>> by_expiry_;
  std::size_t leased_keys_ = 0;
  std::deque<IdSet> ended_;
  std::size_t ended_keys_ = 0;  // They count towards kMaxLeasedKeys.
  std::deque<std::uint64_t> ended_owners_;
};

}  // namespace tiffin::store
