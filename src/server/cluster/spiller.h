// Spiller frees space for puts by moving values to other nodes.
#pragma once

#include "server/cluster/lots.h"
#include "server/cluster/shipping.h"

namespace tiffin::cluster {

class Spiller {
 public:
  // How long a put waits for a spill that makes no progress.
  static constexpr std::chrono::milliseconds kPatience{250};

  explicit Spiller(const Site& site) : site_(site) {}

  Status start() {
    return chore_.start("tiffin-spill", [this] { return run(); });
  }
  void stop() { chore_.stop(); }

  // Starts a spill if needed, and returns whether a value of `size` should wait for it instead of
  // evicting. `upcoming` more bytes of the same put follow.
  bool holds_back(std::uint64_t size, std::uint64_t ahead) TIFFIN_REQUIRES(store_mutex);
  // Starts moving hard pins, because eviction freed no space. Returns whether the put should wait.
  // A failed attempt that began before the put arrived does not count, since other nodes may have
  // freed space since.
  bool make_way(std::uint64_t size, std::uint64_t ahead, Time came) TIFFIN_REQUIRES(store_mutex) {
    return ask(pinned_, size, ahead, came);
  }
  const Moved& moved() const TIFFIN_REQUIRES(store_mutex) { return moved_; }

 private:
  struct Demand {
    std::uint64_t bytes = 0;
    Time patient_until;
    Time resting_until;  // Set after an attempt that moved nothing.
    Time tried_at;       // When that attempt began.
  };

  bool ask(Demand& demand, std::uint64_t size, std::uint64_t ahead, Time came = {})
      TIFFIN_REQUIRES(store_mutex);
  std::uint64_t disk_excess() const TIFFIN_REQUIRES(store_mutex);
  Time run();
  bool spill_coldest();
  void spill_pinned();
  Lots coldest(std::uint64_t bytes) const TIFFIN_REQUIRES(store_mutex);
  Lots next_pinned(std::uint64_t bytes);
  // With `evict` it serves `pinned_demand_`, and otherwise `cold_demand_`.
  bool spill(const Lots& lots, bool evict);

  Site site_;
  Demand spare_ TIFFIN_GUARDED_BY(store_mutex);
  Demand pinned_ TIFFIN_GUARDED_BY(store_mutex);
  Slot cursor_ = 0;
  Moved moved_ TIFFIN_GUARDED_BY(store_mutex);
  Chore chore_;
};

}  // namespace tiffin::cluster
