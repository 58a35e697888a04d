// One member of a cluster: its parts, tied together. docs/cluster.md tells how they work as one.
#pragma once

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
  // `me` lacks its name and incarnation.
  Pool(LockedStore& desk, net::Terms terms, std::unique_ptr<roster::Roster> roster,
       roster::Member me, const NetworkOptions& options);

  // The node's thread and its listener must be running. `on_found` ends a wait for a key.
  Status join(std::function<void(Vigil::Id)> on_found);
  // Before the desk stops: moves the hard pins that no disk here can keep. Gives why some stayed.
  Status hand_over();
  // After the desk has stopped. Returns when no work of the pool's own is running.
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
  void on_view(const View* before, const View& now);

  LockedStore& desk_;
  std::chrono::seconds liveness_;
  std::mutex mutex_;  // Guards the next two.
  std::condition_variable task_ended_;
  std::size_t tasks_ = 0;
  bool has_recorded_start_ = false;

  // The parts refer to each other, and none calls another before join().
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
