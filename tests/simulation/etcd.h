// A simulated etcd, with the revisions, leases and transactions that the membership uses. A request
// whose caller has timed out or died may still be applied.
#pragma once

#include <map>

#include "network.h"
#include "server/membership/membership_store.h"

namespace tiffin::simulation {

class SimulatedEtcd {
 public:
  struct State {
    struct Lease {
      Duration ttl;
      Time expiry;
    };
    struct Registration {
      membership::Member member;
      std::uint64_t lease;
    };

    std::uint64_t cluster_id = 1;
    std::int64_t revision = 1;
    std::int64_t last_write = 0;
    std::map<std::uint64_t, Lease> leases;
    std::map<std::string, Registration> members;
    std::map<std::string, membership::NodeRecord> records;
  };

  SimulatedEtcd(Scheduler& scheduler, std::size_t hosts)
      : links(hosts), scheduler_(scheduler), last_read_(hosts), registered_at_(hosts) {}

  std::shared_ptr<membership::MembershipStore> connect(HostId host);

  const State& state();
  // Stops answering. As after an election, every lease then starts anew.
  void go_down(Time until);
  // Replaces all data, as a restore from a backup does.
  void restore(State backup);
  // Another program's write.
  void advance_revision() { ++state_.revision; }

  // Whether a host is registered that `host` saw in etcd with the same incarnation.
  bool has_member_known_to(HostId host);
  Time registered_at(HostId host) const { return registered_at_[host]; }

  // By host. `drops_until` stops its requests, and `refuses_until` only their responses.
  std::vector<Link> links;
  Time is_full_until;  // Reads, renewals and revocations still work.
  std::uint64_t requests = 0;
  std::uint64_t full_reads = 0;

 private:
  class Store;

  void expire_leases();
  void revoke(std::uint64_t lease);

  Scheduler& scheduler_;
  State state_;
  std::vector<std::vector<membership::Member>> last_read_;  // By host.
  std::vector<Time> registered_at_;
  Time down_until_;
  Time next_expiry_;  // No lease expires sooner.
};

}  // namespace tiffin::simulation
