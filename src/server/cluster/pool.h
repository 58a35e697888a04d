// ClusterMember owns the components that make a node a member of a cluster. Start reading here.
//
// There is no master. A value stays on the node that it was put through, and on any further replica
// nodes. Two directory nodes, chosen by hashing the key, record where it is. Each folder uses only
// those above it in this list:
// - common/: views, key placement, and the RPCs between members.
// - membership/: registration in etcd, the membership lease, and the writes that offline nodes
//   miss.
// - directory/: location records, and the queries that find a key's replicas.
// - replication/: the local replicas, and how they are published, copied, moved and repaired.
// - operations/: the clients' calls, such as put, remove, locate, lease and wait.
// docs/consistency.md states the guarantees.
#pragma once

#include "server/cluster/directory.h"
#include "server/cluster/drainer.h"
#include "server/cluster/finder.h"
#include "server/cluster/keeper.h"
#include "server/cluster/leasing.h"
#include "server/cluster/putting.h"
#include "server/cluster/spiller.h"
#include "server/cluster/vigil.h"

namespace tiffin::cluster {

class Pool {
 public:
  // The name and the incarnation of `self` are filled in here.
  Pool(LockedStore& desk, net::Terms terms, std::unique_ptr<roster::Roster> roster,
       roster::Member me, const NetworkOptions& options);

  // Requires a running event loop and listener. `on_found` is called when an awaited key appears.
  Status join(std::function<void(Vigil::Id)> on_found);
  // Call this before the store stops. Moves the hard pins that no local disk can keep to other
  // nodes, and returns the reason if some remain.
  Status hand_over();
  // Call this after the store has stopped. Returns when all cluster threads and tasks have ended.
  void leave();

  // Runs `task` on a thread of its own, which leave() waits for.
  Status spawn(std::function<void()> task);

  Status serve(net::Link& link, const net::Letter& letter) { return peers_.serve(link, letter); }
  Result<wire::Outcomes> commit(const Put& put, Budget& budget);

  const Site& site() const { return site_; }
  Finder& finder() { return finder_; }
  Vigil& vigil() { return vigil_; }
  Leasing& leasing() { return leasing_; }
  Keeper& keeper() { return keeper_; }
  Spiller& spiller() { return spiller_; }
  Drainer& drainer() { return drainer_; }
  Stats stats() TIFFIN_REQUIRES(store_mutex);

 private:
  Status on_enrolment(const roster::Note& note, const std::string& cluster);
  void on_view(const View* before, const ViewPtr& now);
  void on_members_changed(const View& before, const View& now);

  LockedStore& desk_;
  std::chrono::seconds liveness_;
  std::mutex mutex_;  // Guards the next two members.
  std::condition_variable task_ended_;
  std::size_t tasks_ = 0;
  bool has_recorded_start_ = false;

  // The components refer to each other, but none calls another before join().
  Site site_{desk_, peers_, membership_, absentees_, holdings_, publisher_};
  Peers peers_;
  Directory directory_;
  Membership membership_;
  Absentees absentees_{peers_, membership_};
  Holdings holdings_{desk_, peers_, membership_, [this] { publisher_.wake(); }};
  Publisher publisher_{desk_, peers_, membership_, holdings_};
  Finder finder_{site_};
  Vigil vigil_{site_};
  Leasing leasing_{site_};
  Keeper keeper_{site_, directory_};
  Spiller spiller_{site_};
  Drainer drainer_{site_};
};

}  // namespace tiffin::cluster
