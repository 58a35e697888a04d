// Accounts for the byte quotas of namespaces. Each quota has its own eviction policy.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "storage/eviction/policy.h"
#include "util/chunked_array.h"

namespace tiffin::store {

// An object is charged from its reservation until its slot is freed, once for all tiers.
class Quotas {
 public:
  struct Account {
    std::uint64_t limit = 0;
    std::uint64_t used = 0;
    std::uint64_t unevictable_bytes = 0;
    // Created on first use. It is given ids from `slots` rather than slots, to keep its tables
    // small.
    std::unique_ptr<eviction::EvictionPolicy> policy;
    Slab<index::Slot> slots;
  };
  using Accounts = std::map<std::string, Account, std::less<>>;

  explicit Quotas(eviction::MakePolicy make_policy) : make_policy_(std::move(make_policy)) {}

  // Call it before the namespace has objects.
  void set(const std::string& space, std::uint64_t bytes) { accounts_[space].limit = bytes; }
  const Accounts& accounts() const { return accounts_; }
  const Account* find(std::string_view space) const;
  // Returns kNoSlot if none of the account's objects is evictable.
  static index::Slot victim(const Account& account);

  // All of these do nothing for a namespace that has no quota.
  void charge(index::Slot slot, std::string_view space, std::uint64_t bytes);
  void release(index::Slot slot, std::uint64_t bytes);
  bool covers(index::Slot slot) const {
    return tenants_.covers(slot) && tenants_[slot].account != nullptr;
  }

  // These require covers(slot).
  void admit(eviction::Item item);
  void forget(eviction::Item item, bool evicted);
  void touch(index::Slot slot) { tenants_[slot].account->policy->touch(tenants_[slot].id); }
  void set_rank(index::Slot slot, eviction::Rank rank);
  void set_firm(index::Slot slot, std::uint64_t bytes, bool firm);

 private:
  struct Tenant {
    Account* account = nullptr;
    std::uint32_t id = 0;
    bool firm = false;
  };

  eviction::MakePolicy make_policy_;
  Accounts accounts_;
  ChunkedArray<Tenant> tenants_;
};

}  // namespace tiffin::store
