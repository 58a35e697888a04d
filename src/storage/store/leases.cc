#include "storage/store/leases.h"

namespace tiffin::store {

Time Leases::expiry_after(std::uint64_t ttl_ms) {
  const auto longest = static_cast<std::uint64_t>(std::chrono::milliseconds(kMaxLeaseTtl).count());
  return Clock::now() + std::chrono::milliseconds(std::min(ttl_ms, longest));
}

Error Leases::limit_error() {
  return fail(Code::kUnavailable,
              "the node is at its limit of {} leases or {} leased keys; release some", kMaxLeases,
              kMaxLeasedKeys);
}

LeaseId Leases::open(Origin origin, Time until, std::size_t keys) {
  if (leased_keys_ + ended_keys_ + keys > kMaxLeasedKeys) return LeaseId::kNone;
  if (const LeaseId known = find(origin); known != LeaseId::kNone) return known;
  if (leases_.size() >= kMaxLeases) return LeaseId::kNone;
  const LeaseId id = new_id();
  leases_.emplace(id, Lease{origin, until, {}});
  by_origin_.emplace(origin, id);
  by_expiry_.emplace(until, id);
  return id;
}

void Leases::add(LeaseId id, Slot slot) {
  IdSet& key_states = leases_.at(id).key_states;
  if (key_states.contains(objects_[slot].key_state)) return;
  key_states.insert(catalog_.add_lease(slot));
  ++leased_keys_;
}

void Leases::end_key(LeaseId id, Slot slot) {
  const auto lease = leases_.find(id);
  const KeyStateId key_state = objects_[slot].key_state;
  if (lease == leases_.end() || !lease->second.key_states.erase(key_state)) return;
  catalog_.remove_lease(key_state);
  --leased_keys_;
}

void Leases::end_if_empty(LeaseId id) {
  const auto lease = leases_.find(id);
  if (lease != leases_.end() && lease->second.key_states.size() == 0) end(id);
}

void Leases::end(LeaseId id) {
  WorkBudget budget;
  end(id, budget);
}

void Leases::end(LeaseId id, WorkBudget& budget) {
  const auto ended = leases_.extract(id);
  if (ended.empty()) return;
  Lease& lease = ended.mapped();
  leased_keys_ -= lease.key_states.size();
  by_origin_.erase(lease.origin);
  by_expiry_.erase({lease.until, id});
  budget.spend();
  if (lease.key_states.size() > WorkBudget::kSliceSteps) {
    ended_keys_ += lease.key_states.size();
    ended_.push_back(std::move(lease.key_states));
    return;
  }
  budget.spend(lease.key_states.size());
  while (lease.key_states.size() > 0) catalog_.remove_lease(lease.key_states.pop());
}

void Leases::end_all_of(std::uint64_t owner) {
  WorkBudget budget;
  if (!end_some_of(owner, budget)) ended_owners_.push_back(owner);
}

bool Leases::end_some_of(std::uint64_t owner, WorkBudget& budget) {
  for (auto next = by_origin_.lower_bound({owner, 0});
       next != by_origin_.end() && next->first.first == owner;) {
    if (budget.is_spent()) return false;
    end((next++)->second, budget);
  }
  return true;
}

Time Leases::maintain(Time now, WorkBudget& budget) {
  while (next_expiry() <= now && !budget.is_spent()) end(by_expiry_.begin()->second, budget);
  while (!ended_owners_.empty() && end_some_of(ended_owners_.front(), budget))
    ended_owners_.pop_front();
  for (; !ended_.empty() && !budget.is_spent(); budget.spend(), --ended_keys_) {
    catalog_.remove_lease(ended_.front().pop());
    if (ended_.front().size() == 0) ended_.pop_front();
  }
  return is_releasing() ? now : next_expiry();
}

bool Leases::protects(Slot slot) const {
  if (!objects_.is_leased(slot)) return false;
  const KeyStateId id = objects_[slot].key_state;
  const auto ended =
      std::ranges::count_if(ended_, [&](const IdSet& keys) { return keys.contains(id); });
  return std::cmp_greater(catalog_.leases_on(id), ended);
}

}  // namespace tiffin::store
