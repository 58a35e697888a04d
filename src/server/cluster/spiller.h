// Makes room for puts by moving values to other nodes. Its state is under the store's lock.
#pragma once

#include "server/cluster/lots.h"
#include "server/cluster/shipping.h"

namespace tiffin::cluster {

class Spiller {
 public:
  // The longest that a put waits for a spill that shows no progress.
  static constexpr std::chrono::milliseconds kPatience{250};

  explicit Spiller(const Site& site) : site_(site) {}

  Status start() {
    return chore_.start("tiffin-spill", [this] { return run(); });
  }
  void stop() { chore_.stop(); }

  // Whether a value of `size` should wait for room rather than evict. `ahead` more bytes follow it.
  bool holds_back(std::uint64_t size, std::uint64_t ahead) TIFFIN_REQUIRES(store_mutex);
  // Eviction found no room either, so hard-pinned values must go. True while that is worth a wait.
  // Room may have been made elsewhere, so a try that began before the put came does not refuse it.
  bool make_way(std::uint64_t size, std::uint64_t ahead, Time came) TIFFIN_REQUIRES(store_mutex) {
    return ask(pinned_, size, ahead, came);
  }
  const Moved& moved() const TIFFIN_REQUIRES(store_mutex) { return moved_; }

 private:
  struct Demand {
    std::uint64_t bytes = 0;
    Time patient_until;
    Time resting_until;  // The last try moved nothing.
    Time tried_at;       // When that began.
  };

  bool ask(Demand& demand, std::uint64_t size, std::uint64_t ahead, Time came = {})
      TIFFIN_REQUIRES(store_mutex);
  std::uint64_t disk_excess() const TIFFIN_REQUIRES(store_mutex);
  Time run();
  bool spill_coldest();
  void spill_pinned();
  Lots coldest(std::uint64_t bytes) const TIFFIN_REQUIRES(store_mutex);
  Lots next_pinned(std::uint64_t bytes);
  // With `evict` it serves the demand for moving hard pins, and otherwise the other one.
  bool spill(const Lots& lots, bool evict);

  Site site_;
  Demand spare_ TIFFIN_GUARDED_BY(store_mutex);
  Demand pinned_ TIFFIN_GUARDED_BY(store_mutex);
  Slot cursor_ = 0;
  Moved moved_ TIFFIN_GUARDED_BY(store_mutex);
  Chore chore_;
};

}  // namespace tiffin::cluster
