// AntiEntropy repairs in the background what failures leave behind: missing replicas, surplus
// replicas, and the old versions of unfinished writes. Its thread also runs rejoin recovery.
#pragma once

#include "server/cluster/directory.h"
#include "server/cluster/probation.h"
#include "server/cluster/shipping.h"
#include "server/cluster/survey.h"

namespace tiffin::cluster {

class Keeper {
 public:
  Keeper(const Site& site, Directory& directory) : site_(site), directory_(directory) {}

  Status start() {
    return chore_.start("tiffin-repair", [this] { return run(); });
  }
  void stop() { chore_.stop(); }
  // Schedules a full scan. A view change also causes one, after wake().
  void ask_for_audit();
  void wake() { chore_.wake(); }
  std::uint64_t repaired() const { return repaired_; }

 private:
  // The work that one batch of keys needs.
  struct Orders {
    std::vector<Shipment> repairs;
    Rows superseding;
    std::vector<std::uint64_t> ceilings;
    Rows surplus;
  };

  Time run();
  Time probate(const Membership::Probation& probation);
  Time audit_some();
  Status audit(const wire::Keys& keys);
  Status drop_superseded(const wire::Keys& keys, std::span<const Digest> digests,
                         const Orders& orders, const Time& until);
  void judge(const Survey::Row& found, std::size_t row, std::string_view key, Orders& orders) const;

  Site site_;
  Directory& directory_;
  std::atomic<bool> asked_ = false;
  std::atomic<std::uint64_t> repaired_ = 0;
  Withdrawn withdrawn_;
  ViewPtr view_;
  Time view_since_;
  Time due_;
  Clock::duration retry_after_{};
  Slot cursor_ = 0;
  bool is_thorough_ = false;  // If false, only replicated hard pins are checked.
  bool is_unfinished_ = false;
  Chore chore_;
};

}  // namespace tiffin::cluster
