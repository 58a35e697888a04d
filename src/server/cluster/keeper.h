// Puts right, in the background, what a failure left behind: missing copies, copies too many, and
// the old values of a write that did not finish.
#pragma once

#include "server/cluster/probation.h"
#include "server/cluster/shipping.h"
#include "server/cluster/survey.h"

namespace tiffin::cluster {

class Keeper {
 public:
  Keeper(const Site& site, Directory& directory) : site_(site), directory_(directory) {}

  Status start() {
    return chore_.start("tiffin-keeper", [this] { return run(); });
  }
  void stop() { chore_.stop(); }
  // Looks at all keys soon. A new view has the same effect, after wake().
  void ask_for_audit();
  void wake() { chore_.wake(); }
  std::uint64_t repaired() const { return repaired_; }

 private:
  // What one batch needs.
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
  bool is_thorough_ = false;  // Or else only hard-pinned replicas are looked at.
  bool is_unfinished_ = false;
  Chore chore_;
};

}  // namespace tiffin::cluster
