// Brings the homes up to date with what this node holds: its changes as they come, and after a new
// view the records whose homes are new.
#pragma once

#include <deque>

#include "server/cluster/holdings.h"

namespace tiffin::cluster {

class Publisher {
 public:
  // For one home. Beyond it the backlog is dropped, and all is published again.
  static constexpr std::size_t kMaxBacklog = std::size_t{1} << 19U;

  Publisher(LockedStore& desk, Peers& peers, Membership& membership, Holdings& holdings)
      : desk_(desk), peers_(peers), membership_(membership), holdings_(holdings) {}

  Status start() {
    return chore_.start("tiffin-publish", [this] { return run(); });
  }
  void stop() { chore_.stop(); }
  void wake() { chore_.wake(); }
  // Whether every home has all that it should, in the current view.
  bool is_settled() const { return settled_in_ == peers_.view()->fingerprint; }

  // Publishes these at once, on the caller's thread. What does not arrive is sent again later.
  void announce(const std::vector<Entry>& entries, Time until);

 private:
  enum class Stage : std::uint8_t { kNew, kNeedsAll, kNeedsNew, kScanned, kSettled };
  struct Outbox {
    std::deque<Entry> backlog;
    Stage stage = Stage::kNew;
    bool has_gaps = false;
    bool failed = false;  // In this run.
  };

  Time run();
  void switch_to(ViewPtr view);
  Status route_changes();
  void begin_with_homes();
  void scan();
  void send(std::size_t at_least);

  LockedStore& desk_;
  Peers& peers_;
  Membership& membership_;
  Holdings& holdings_;
  std::atomic<std::uint64_t> settled_in_ = 0;
  ViewPtr view_;
  ViewPtr previous_;
  std::vector<Outbox> outboxes_;  // By seat.
  Time last_run_;
  Clock::duration retry_after_{};
  Chore chore_;
};

}  // namespace tiffin::cluster
