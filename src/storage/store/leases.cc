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
  if (leased_keys_ + keys > kMaxLeasedKeys) return LeaseId::kNone;
  if (const LeaseId known = find(origin); known != LeaseId::kNone) return known;
  if (leases_.size() >= kMaxLeases) return LeaseId::kNone;
  const LeaseId id{next_id_++};
  leases_.emplace(id, Lease{origin, until, {}});
  by_origin_.emplace(origin, id);
  by_expiry_.emplace(until, id);
  return id;
}

void Leases::add(LeaseId id, Slot slot) {
  std::unordered_set<KeyStateId>& key_states = leases_.at(id).key_states;
  if (key_states.contains(objects_[slot].key_state)) return;
  key_states.insert(catalog_.add_lease(slot));
  ++leased_keys_;
}

void Leases::end_key(LeaseId id, Slot slot) {
  const auto lease = leases_.find(id);
  const KeyStateId key_state = objects_[slot].key_state;
  if (lease == leases_.end() || lease->second.key_states.erase(key_state) == 0) return;
  catalog_.remove_lease(key_state);
  --leased_keys_;
}

void Leases::end_if_empty(LeaseId id) {
  const auto lease = leases_.find(id);
  if (lease != leases_.end() && lease->second.key_states.empty()) end(id);
}

void Leases::end(LeaseId id) {
  const auto ended = leases_.extract(id);
  if (ended.empty()) return;
  const Lease& lease = ended.mapped();
  for (const KeyStateId key_state : lease.key_states) catalog_.remove_lease(key_state);
  leased_keys_ -= lease.key_states.size();
  by_origin_.erase(lease.origin);
  by_expiry_.erase({lease.until, id});
}

void Leases::end_all_of(std::uint64_t owner) {
  for (auto next = by_origin_.lower_bound({owner, 0});
       next != by_origin_.end() && next->first.first == owner;) {
    end((next++)->second);
  }
}

void Leases::expire(Time now) {
  while (next_expiry() <= now) end(by_expiry_.begin()->second);
}

}  // namespace tiffin::store
