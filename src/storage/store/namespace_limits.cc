#include "storage/store/namespace_limits.h"

#include "util/namespaces.h"

namespace tiffin::store {
namespace {

using std::chrono::seconds;

// A copy from another node may be about to expire, so passes are never further apart than this.
constexpr seconds kMaxPassInterval{60};
// A pass visits every slot. Pausing this long for each keeps it to about 1% of the node's time.
constexpr std::chrono::microseconds kPausePerSlot{3};

}  // namespace

void NamespaceLimits::set_quotas(const Quotas::Limits& limits) {
  if (quotas_.set(limits)) charge_cursor_ = 1;
  may_exceed_shares_ = true;
}

void NamespaceLimits::set_share(std::string_view name, std::uint64_t share,
                                std::uint64_t bytes_elsewhere) {
  quotas_.set_share(name, share, bytes_elsewhere);
  may_exceed_shares_ = true;
}

void NamespaceLimits::set_max_ages(MaxAges max_ages) {
  max_ages_ = std::move(max_ages);
  age_cursor_ = kNoSlot;
  next_age_pass_ = max_ages_.empty() ? Time::max() : Time();
}

std::optional<seconds> NamespaceLimits::max_age_of(std::string_view ns) const {
  std::optional<seconds> lowest;
  for (auto found = find_enclosing(max_ages_, ns); found != max_ages_.end();) {
    lowest = std::min(lowest.value_or(found->second), found->second);
    const std::size_t slash = found->first.rfind('/');
    found = slash != std::string::npos ? find_enclosing(max_ages_, ns.substr(0, slash))
                                       : max_ages_.end();
  }
  return lowest;
}

Time NamespaceLimits::maintain(Time now) {
  if (charge_cursor_ == kNoSlot && !may_exceed_shares_ && now < next_age_pass_)
    return next_age_pass_;
  WorkBudget for_quotas = WorkBudget::timed();
  const bool has_applied_quotas = move_charges(for_quotas) && trim_to_shares(for_quotas);
  WorkBudget for_ages = WorkBudget::timed();
  const bool has_applied_ages = now < next_age_pass_ || remove_expired(now, for_ages);
  return has_applied_quotas && has_applied_ages ? next_age_pass_ : now;
}

bool NamespaceLimits::move_charges(WorkBudget& budget) {
  if (charge_cursor_ == kNoSlot) return true;
  for (; charge_cursor_ <= objects_.highest_slot(); ++charge_cursor_, budget.spend()) {
    if (budget.is_spent()) return false;
    catalog_.update_charge(charge_cursor_);
  }
  charge_cursor_ = kNoSlot;
  quotas_.prune();
  return true;
}

bool NamespaceLimits::trim_to_shares(WorkBudget& budget) {
  if (!may_exceed_shares_) return true;
  for (const auto& [name, account] : quotas_.accounts()) {
    for (; account.limit != 0 && account.total.bytes > account.share; budget.spend()) {
      const Progress evicted =
          budget.is_spent() ? Progress::kPending : evictor_.evict_from(account);
      if (evicted == Progress::kPending) return false;
      if (evicted == Progress::kFailed) break;
    }
  }
  may_exceed_shares_ = false;
  return true;
}

// A hard pin is deleted only on request, so it does not expire.
bool NamespaceLimits::remove_expired(Time now, WorkBudget& budget) {
  if (age_cursor_ == kNoSlot) {
    age_cursor_ = 1;
    until_next_expiry_ = kMaxPassInterval;
    for (const auto& [name, age] : max_ages_)
      until_next_expiry_ = std::min(until_next_expiry_, age);
  }
  const PutTime present = put_time_now();
  NamespaceId ns = kNoNamespace;
  std::optional<seconds> max_age;
  for (; age_cursor_ <= objects_.highest_slot(); ++age_cursor_, budget.spend()) {
    if (budget.is_spent()) return false;
    if (!objects_.is_live(age_cursor_) || objects_[age_cursor_].pin == Pin::kHard) continue;
    if (std::exchange(ns, objects_[age_cursor_].namespace_id) != objects_[age_cursor_].namespace_id)
      max_age = max_age_of(objects_.namespace_of(age_cursor_));
    if (!max_age) continue;
    // Times are whole seconds, so the extra one keeps a value from expiring early.
    const seconds left =
        seconds(objects_.put_time_of(age_cursor_)) + *max_age + seconds(1) - seconds(present);
    if (left > seconds(0)) {
      until_next_expiry_ = std::min(until_next_expiry_, left);
    } else {
      catalog_.unlink(age_cursor_, RemovalReason::kRemoved);
      ++expired_objects_;
    }
  }
  next_age_pass_ = now + std::clamp<Clock::duration>(age_cursor_ * kPausePerSlot,
                                                     until_next_expiry_, kMaxPassInterval);
  age_cursor_ = kNoSlot;
  return true;
}

}  // namespace tiffin::store
