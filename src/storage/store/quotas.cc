#include "storage/store/quotas.h"

#include <utility>

namespace tiffin::store {

using shm::Slot;

const Quotas::Account* Quotas::find(std::string_view ns) const {
  const auto found = accounts_.find(ns);
  return found != accounts_.end() ? &found->second : nullptr;
}

Slot Quotas::victim(const Account& account) {
  const std::uint32_t id = account.policy ? account.policy->victim() : shm::kNoSlot;
  return id != shm::kNoSlot ? account.slots[id] : shm::kNoSlot;
}

void Quotas::charge(Slot slot, std::string_view ns, std::uint64_t bytes) {
  const auto found = accounts_.find(ns);
  if (found == accounts_.end()) return;
  Account& account = found->second;
  if (!account.policy) {
    account.policy = make_policy_();
    account.policy->set_capacity_hint(account.limit);
  }
  account.used += bytes;
  charges_.extend_to(slot) = {&account, account.slots.add(slot)};
  count_as_unevictable(slot, bytes, true);
}

void Quotas::release(Slot slot, std::uint64_t bytes) {
  if (!covers(slot)) return;
  count_as_unevictable(slot, bytes, false);
  const Charge charged = charges_[slot];
  charges_.erase(slot);
  charged.account->used -= bytes;
  charged.account->slots.erase(charged.id);
}

void Quotas::admit(eviction::Item item) {
  const Charge& charged = charges_[item.slot];
  item.slot = charged.id;
  // A parent is in its child's namespace.
  item.parent = covers(item.parent) ? charges_[item.parent].id : shm::kNoSlot;
  charged.account->policy->admit(item);
}

void Quotas::remove(eviction::Item item, bool evicted) {
  const Charge& charged = charges_[item.slot];
  count_as_unevictable(item.slot, item.bytes, true);
  item.slot = charged.id;
  charged.account->policy->remove(item, evicted);
}

void Quotas::set_evictability(Slot slot, eviction::Evictability evictability) {
  charges_[slot].account->policy->set_evictability(charges_[slot].id, evictability);
}

void Quotas::count_as_unevictable(Slot slot, std::uint64_t bytes, bool is_unevictable) {
  Charge& charged = charges_[slot];
  if (std::exchange(charged.is_unevictable, is_unevictable) == is_unevictable) return;
  std::uint64_t& total = charged.account->unevictable_bytes;
  total = is_unevictable ? total + bytes : total - bytes;
}

}  // namespace tiffin::store
