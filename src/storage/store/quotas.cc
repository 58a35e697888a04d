#include "storage/store/quotas.h"

#include <utility>

namespace tiffin::store {

using index::Slot;

const Quotas::Account* Quotas::find(std::string_view space) const {
  const auto found = accounts_.find(space);
  return found != accounts_.end() ? &found->second : nullptr;
}

Slot Quotas::victim(const Account& account) {
  const std::uint32_t id = account.policy ? account.policy->victim() : index::kNoSlot;
  return id != index::kNoSlot ? account.slots[id] : index::kNoSlot;
}

void Quotas::charge(Slot slot, std::string_view space, std::uint64_t bytes) {
  const auto found = accounts_.find(space);
  if (found == accounts_.end()) return;
  Account& account = found->second;
  if (!account.policy) {
    account.policy = make_policy_();
    account.policy->expect(account.limit);
  }
  account.used += bytes;
  tenants_.extend_to(slot) = {&account, account.slots.add(slot)};
  set_firm(slot, bytes, true);
}

void Quotas::release(Slot slot, std::uint64_t bytes) {
  if (!covers(slot)) return;
  set_firm(slot, bytes, false);
  const Tenant tenant = std::exchange(tenants_[slot], {});
  tenant.account->used -= bytes;
  tenant.account->slots.erase(tenant.id);
}

void Quotas::admit(eviction::Item item) {
  const Tenant& tenant = tenants_[item.slot];
  item.slot = tenant.id;
  // A parent is in its child's namespace.
  item.parent = covers(item.parent) ? tenants_[item.parent].id : index::kNoSlot;
  tenant.account->policy->admit(item);
}

void Quotas::forget(eviction::Item item, bool evicted) {
  const Tenant& tenant = tenants_[item.slot];
  set_firm(item.slot, item.bytes, true);
  item.slot = tenant.id;
  tenant.account->policy->forget(item, evicted);
}

void Quotas::set_rank(Slot slot, eviction::Rank rank) {
  tenants_[slot].account->policy->set_rank(tenants_[slot].id, rank);
}

void Quotas::set_firm(Slot slot, std::uint64_t bytes, bool firm) {
  Tenant& tenant = tenants_[slot];
  if (std::exchange(tenant.firm, firm) == firm) return;
  std::uint64_t& total = tenant.account->unevictable_bytes;
  total = firm ? total + bytes : total - bytes;
}

}  // namespace tiffin::store
