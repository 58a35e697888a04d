// KeyBatches copies keys so that they stay valid without the store's lock, and groups them by scope
// (namespace and kind), because each request covers one scope.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "protocol/wire/messages.h"
#include "storage/store/object_table.h"

namespace tiffin::cluster {

class KeyBatches {
 public:
  void add(const Scope& scope, std::string key) {
    by_scope_[{std::string(scope.namespace_name), scope.kind}].push_back(std::move(key));
    ++count_;
  }
  // `slot` must be live.
  void add(const store::ObjectTable& objects, store::Slot slot) {
    add({objects.namespace_of(slot), objects[slot].kind}, objects.key_of(slot));
    bytes_ += footprint(objects.size_of(slot));
  }

  std::size_t count() const { return count_; }
  // Counts only the keys that were added by slot.
  std::uint64_t bytes() const { return bytes_; }

  // Each batch fits in one frame, and points into this object.
  std::vector<wire::Keys> to_requests() const {
    std::vector<wire::Keys> all;
    for (const auto& [scope, keys] : by_scope_) {
      for (std::size_t i = 0; i < keys.size(); ++i) {
        if (i % wire::kMaxListItems == 0) all.push_back({{scope.first, scope.second}, {}});
        all.back().keys.emplace_back(keys[i]);
      }
    }
    return all;
  }

 private:
  std::map<std::pair<std::string, KeyKind>, std::vector<std::string>> by_scope_;
  std::size_t count_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace tiffin::cluster
