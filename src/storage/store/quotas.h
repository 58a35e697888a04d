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
    // Created on first use. It tracks indices into `slots`, which keeps its tables small.
    std::unique_ptr<eviction::EvictionPolicy> policy;
    Slab<shm::Slot> slots;
  };
  using Accounts = std::map<std::string, Account, std::less<>>;

  explicit Quotas(eviction::PolicyFactory make_policy) : make_policy_(std::move(make_policy)) {}

  // Call it before the namespace has objects.
  void set(const std::string& ns, std::uint64_t bytes) { accounts_[ns].limit = bytes; }
  const Accounts& accounts() const { return accounts_; }
  const Account* find(std::string_view ns) const;
  // Returns kNoSlot if none of the account's objects is evictable.
  static shm::Slot victim(const Account& account);

  // All of these do nothing for a namespace that has no quota.
  void charge(shm::Slot slot, std::string_view ns, std::uint64_t bytes);
  void release(shm::Slot slot, std::uint64_t bytes);
  bool covers(shm::Slot slot) const {
    return charges_.covers(slot) && charges_[slot].account != nullptr;
  }

  // These require covers(slot).
  void admit(eviction::Item item);
  void remove(eviction::Item item, bool evicted);
  void touch(shm::Slot slot) { charges_[slot].account->policy->touch(charges_[slot].id); }
  void set_evictability(shm::Slot slot, eviction::Evictability evictability);
  void count_as_unevictable(shm::Slot slot, std::uint64_t bytes, bool is_unevictable);

 private:
  struct Charge {
    Account* account = nullptr;
    std::uint32_t id = 0;
    bool is_unevictable = false;
  };

  eviction::PolicyFactory make_policy_;
  Accounts accounts_;
  ChunkedArray<Charge> charges_;
};

}  // namespace tiffin::store
