// Enforces, in the background, the limits of namespaces that a put cannot enforce alone: a quota
// that has changed or that other nodes share, and a maximum age.
#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "storage/store/evictor.h"

namespace tiffin::store {

class NamespaceLimits {
 public:
  using MaxAges = std::map<std::string, std::chrono::seconds, std::less<>>;

  NamespaceLimits(Catalog& catalog, Evictor& evictor) : catalog_(catalog), evictor_(evictor) {}

  void set_quotas(const Quotas::Limits& limits);
  void set_share(std::string_view name, std::uint64_t share, std::uint64_t bytes_elsewhere);
  void set_max_ages(MaxAges max_ages);
  // The lowest of those that cover the namespace.
  std::optional<std::chrono::seconds> max_age_of(std::string_view ns) const;

  // Does a bounded part of the work, and returns when to call again.
  Time maintain(Time now);
  std::uint64_t expired_objects() const { return expired_objects_; }

 private:
  // Each returns whether it has finished.
  bool move_charges(WorkBudget& budget);
  bool trim_to_shares(WorkBudget& budget);
  bool remove_expired(Time now, WorkBudget& budget);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  Quotas& quotas_ = catalog_.tiers().quotas();
  Evictor& evictor_;
  Slot charge_cursor_ = kNoSlot;  // kNoSlot between passes.
  bool may_exceed_shares_ = false;
  MaxAges max_ages_;
  Slot age_cursor_ = kNoSlot;
  Time next_age_pass_ = Time::max();
  std::chrono::seconds until_next_expiry_{};  // Among the objects that this pass has kept.
  std::uint64_t expired_objects_ = 0;
};

}  // namespace tiffin::store
