// Spiller frees space for puts by moving values to other nodes.
#pragma once

#include "server/cluster/common/key_batches.h"
#include "server/cluster/replication/replica_sender.h"

namespace tiffin::cluster {

class Spiller {
 public:
  // How long a put waits for a spill that makes no progress.
  static constexpr std::chrono::milliseconds kStallTimeout{250};

  explicit Spiller(const ClusterContext& context) : context_(context) {}

  Status start() {
    return thread_.start("tiffin-spill", [this] { return run(); });
  }
  void stop() { thread_.stop(); }

  // Starts a spill if needed, and returns whether a value of `size` should wait for it instead of
  // evicting. `upcoming` more bytes of the same put follow.
  bool should_wait(std::uint64_t size, std::uint64_t upcoming) TIFFIN_REQUIRES(store_mutex);
  // Starts moving hard pins, because eviction freed no space. Returns whether the put should wait.
  // A failed attempt that began before the put arrived does not count, since other nodes may have
  // freed space since.
  bool request_pin_spill(std::uint64_t size, std::uint64_t upcoming, Time arrived_at)
      TIFFIN_REQUIRES(store_mutex) {
    return request_spill(pinned_demand_, size, upcoming, arrived_at);
  }
  const MoveResult& moved() const TIFFIN_REQUIRES(store_mutex) { return moved_; }

 private:
  struct Demand {
    std::uint64_t bytes = 0;
    Time wait_deadline;
    Time backoff_until;  // Set after an attempt that moved nothing.
    Time tried_at;       // When that attempt began.
  };

  bool request_spill(Demand& demand, std::uint64_t size, std::uint64_t upcoming,
                     Time arrived_at = {}) TIFFIN_REQUIRES(store_mutex);
  std::uint64_t disk_excess() const TIFFIN_REQUIRES(store_mutex);
  Time run();
  bool spill_coldest();
  void spill_pinned();
  KeyBatches coldest(std::uint64_t bytes) const TIFFIN_REQUIRES(store_mutex);
  KeyBatches next_pinned(std::uint64_t bytes);
  // With `evict` it serves `pinned_demand_`, and otherwise `cold_demand_`.
  bool spill(const KeyBatches& batches, bool evict);

  ClusterContext context_;
  Demand cold_demand_ TIFFIN_GUARDED_BY(store_mutex);
  Demand pinned_demand_ TIFFIN_GUARDED_BY(store_mutex);
  Slot cursor_ = 0;
  MoveResult moved_ TIFFIN_GUARDED_BY(store_mutex);
  PeriodicThread thread_;
};

}  // namespace tiffin::cluster
