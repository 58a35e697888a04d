// Counts the hits and misses of each namespace, also while it has no objects. A salted namespace
// counts with its parent.
#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "protocol/shm/counts.h"
#include "util/namespaces.h"

namespace tiffin::store {

class NamespaceReads {
 public:
  // Beyond this, the counts that have gone unchanged for longest are dropped.
  static constexpr std::size_t kMaxNamespaces = 256;

  struct Entry : shm::NamespaceCounts {
    std::uint64_t last_use = 0;
  };
  using Entries = std::map<std::string, Entry, std::less<>>;

  // Returns the counts to add to.
  shm::NamespaceCounts& of(std::string_view name) {
    name = without_salt(name);
    auto found = entries_.find(name);
    if (found == entries_.end()) {
      if (entries_.size() == kMaxNamespaces) {
        entries_.erase(std::ranges::min_element(
            entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
      }
      found = entries_.try_emplace(std::string(name)).first;
    }
    found->second.last_use = ++uses_;
    return found->second;
  }
  const Entries& entries() const { return entries_; }

 private:
  Entries entries_;
  std::uint64_t uses_ = 0;
};

}  // namespace tiffin::store
