#include "storage/store/quotas.h"

#include <algorithm>
#include <utility>

#include "util/namespaces.h"

namespace tiffin::store {
namespace {

using shm::Slot;

void adjust(Quotas::Account& account, std::uint64_t Quotas::Usage::* field, std::uint64_t bytes,
            bool adds) {
  const std::uint64_t change = adds ? bytes : -bytes;
  account.own.*field += change;
  for (Quotas::Account* each = &account; each != nullptr; each = each->parent)
    each->total.*field += change;
}

}  // namespace

bool Quotas::set(const Limits& limits) {
  const bool has_same_names = std::ranges::equal(
      limits, active_, [](const auto& one, const auto& other) { return one.first == other.first; });
  for (auto& [name, account] : accounts_) {
    if (!limits.contains(name)) account.limit = 0;
  }
  for (const auto& [name, limit] : limits) {
    Account& account = accounts_[name];
    if (std::exchange(account.limit, limit) != limit) account.share = limit;
  }
  link();
  return !has_same_names;
}

void Quotas::prune() {
  std::erase_if(accounts_, [](const auto& entry) {
    return entry.second.limit == 0 && entry.second.own.bytes == 0;
  });
  link();
}

void Quotas::link() {
  active_.clear();
  for (auto& [name, account] : accounts_) {
    if (account.limit != 0) active_[name] = &account;
    account.total = {};
    account.members.clear();
  }
  for (auto& [name, account] : accounts_) {
    const std::size_t slash = name.rfind('/');
    account.parent =
        slash != std::string::npos ? innermost(std::string_view(name).substr(0, slash)) : nullptr;
  }
  for (auto& [name, account] : accounts_) {
    for (Account* each = &account; each != nullptr; each = each->parent) {
      each->total.bytes += account.own.bytes;
      each->total.unevictable_bytes += account.own.unevictable_bytes;
      each->members.push_back(&account);
    }
  }
}

void Quotas::set_share(std::string_view name, std::uint64_t share, std::uint64_t bytes_elsewhere) {
  const auto found = active_.find(name);
  if (found == active_.end()) return;
  found->second->share = std::min(share, found->second->limit);
  found->second->bytes_elsewhere = bytes_elsewhere;
}

Quotas::Account* Quotas::innermost(std::string_view ns) const {
  const auto found = find_enclosing(active_, ns);
  return found != active_.end() ? found->second : nullptr;
}

// The policies' orders cannot be compared, so the member with the most bytes gives one up.
Slot Quotas::victim(const Account& account) {
  Slot chosen = shm::kNoSlot;
  std::uint64_t most_bytes = 0;
  for (const Account* const member : account.members) {
    const std::uint32_t id =
        member->own.bytes > most_bytes ? member->policy->victim() : shm::kNoSlot;
    if (id == shm::kNoSlot) continue;
    chosen = member->slots[id];
    most_bytes = member->own.bytes;
  }
  return chosen;
}

void Quotas::charge(Slot slot, std::string_view ns, std::uint64_t bytes) {
  Account* const account = innermost(ns);
  if (account == nullptr) return;
  if (!account->policy) {
    account->policy = make_policy_();
    account->policy->set_capacity_hint(account->limit);
  }
  adjust(*account, &Usage::bytes, bytes, true);
  charges_.extend_to(slot) = {account, account->slots.add(slot)};
  count_as_unevictable(slot, bytes, true);
}

void Quotas::release(Slot slot, std::uint64_t bytes) {
  if (!covers(slot)) return;
  count_as_unevictable(slot, bytes, false);
  const Charge charged = charges_[slot];
  charges_.erase(slot);
  adjust(*charged.account, &Usage::bytes, bytes, false);
  charged.account->slots.erase(charged.id);
}

void Quotas::admit(eviction::Item item) {
  const Charge& charged = charges_[item.slot];
  item.slot = charged.id;
  // A parent is in its child's namespace, but may not have moved to a new quota yet.
  item.parent =
      account_of(item.parent) == charged.account ? charges_[item.parent].id : shm::kNoSlot;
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
  adjust(*charged.account, &Usage::unevictable_bytes, bytes, is_unevictable);
}

}  // namespace tiffin::store
