// ClusterLeases lets clients lease keys on any node. It leases one replica of each key, in this
// node's name, so that the lease also ends if this node leaves the cluster.
#pragma once

#include <set>

#include "server/cluster/site.h"

namespace tiffin::cluster {

class Leasing {
 public:
  using Origin = store::Leases::Origin;

  explicit Leasing(const Site& site);

  Status start() {
    return chore_.start("tiffin-release", [this] { return send_endings(); });
  }
  void stop() { chore_.stop(); }

  Result<wire::Outcomes> take(LeaseId id, const wire::Lease& request, const Time& until);
  // Returns when the releases so far have been sent or have timed out, or at the deadline.
  void await_endings(const Time& until);

  Result<LeaseId> open(Origin origin, std::uint64_t ttl_ms) TIFFIN_REQUIRES(store_mutex);
  // With no keys, ends the whole lease. Returns true if releases were queued for other nodes.
  bool end(LeaseId id, const wire::Keys& keys) TIFFIN_REQUIRES(store_mutex);
  void end(Origin origin) TIFFIN_REQUIRES(store_mutex);
  void end_all_of(std::uint64_t session) TIFFIN_REQUIRES(store_mutex);

 private:
  // With more queued releases for one node, keys stay leased until their whole lease ends.
  static constexpr std::size_t kMaxEndings = 4096;

  struct Lease {
    Origin origin;
    Time until;
    std::set<std::uint64_t> holders;  // The other nodes, by incarnation.
  };
  struct Ending {
    LeaseId id;
    Time until;
    std::string space;
    KeyKind kind = KeyKind::kNamed;
    std::vector<std::string> keys;
  };

  Status take_here(LeaseId id, const wire::Lease& request, std::span<Outcome> outcomes);
  Status take_elsewhere(const View& view, LeaseId id, const wire::Lease& request,
                        std::span<Outcome> outcomes, const Time& until);
  Status ask_to_hold(const View& view, Seat seat, const Hold& request,
                     std::vector<Outcome>& outcomes, const Time& until);
  Time send_endings();
  Result<wire::Outcomes> hold(const Hold& request) const;
  Result<wire::Number> unhold(const Unhold& request) const;

  Site site_;
  std::uint64_t last_id_ TIFFIN_GUARDED_BY(store_mutex);
  std::map<LeaseId, Lease> leases_ TIFFIN_GUARDED_BY(store_mutex);
  std::map<Origin, LeaseId> by_origin_ TIFFIN_GUARDED_BY(store_mutex);
  // The queued releases, by the incarnation that they go to.
  std::map<std::uint64_t, std::vector<Ending>> endings_ TIFFIN_GUARDED_BY(store_mutex);
  std::uint64_t endings_queued_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  std::uint64_t endings_sent_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  Chore chore_;
};

}  // namespace tiffin::cluster
