// AntiEntropy repairs in the background what failures leave behind: missing replicas, surplus
// replicas, and the old versions of unfinished writes. Its thread also runs rejoin recovery.
#pragma once

#include "server/cluster/directory/directory.h"
#include "server/cluster/directory/location_query.h"
#include "server/cluster/replication/rejoin_recovery.h"
#include "server/cluster/replication/replica_sender.h"

namespace tiffin::cluster {

class AntiEntropy {
 public:
  AntiEntropy(const ClusterContext& context, Directory& directory)
      : context_(context), directory_(directory) {}

  Status start() {
    return thread_.start("tiffin-repair", [this] { return run(); });
  }
  void stop() { thread_.stop(); }
  // Schedules a full scan. A view change also causes one, after wake().
  void request_full_scan();
  void wake() { thread_.wake(); }
  std::uint64_t repaired() const { return repaired_; }

 private:
  struct RepairPlan {
    std::vector<ReplicationTask> repairs;
    KeyIndices superseding;
    std::vector<std::uint64_t> version_limits;
    KeyIndices surplus;
  };

  Time run();
  Time run_recovery(const MembershipManager::Recovery& recovery);
  Time scan_step();
  Status repair_batch(const wire::Keys& keys);
  Status drop_superseded(const wire::Keys& keys, std::span<const Digest> digests,
                         const RepairPlan& plan, const Time& deadline);
  void plan_repair(const LocationQuery::KeyLocations& found, std::size_t index,
                   std::string_view key, RepairPlan& plan) const;

  ClusterContext context_;
  Directory& directory_;
  std::atomic<bool> scan_requested_ = false;
  std::atomic<std::uint64_t> repaired_ = 0;
  RecoveryCounts recovery_counts_;
  ViewPtr view_;
  Time view_since_;
  Time due_;
  Clock::duration retry_after_{};
  Slot cursor_ = 0;
  bool is_full_scan_ = false;  // If false, only replicated hard pins are checked.
  bool is_unfinished_ = false;
  PeriodicThread thread_;
};

}  // namespace tiffin::cluster
