// KeyBatches copies keys so that they stay valid without the store's lock, and groups them by scope
// (namespace and kind), because each request covers one scope.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "protocol/wire/messages.h"
#include "storage/store/object_table.h"

namespace tiffin::cluster {

class Lots {
 public:
  void add(const Scope& scope, std::string key) {
    lots_[{std::string(scope.space), scope.kind}].push_back(std::move(key));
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
  std::vector<wire::Keys> batches() const {
    std::vector<wire::Keys> all;
    for (const auto& [scope, keys] : lots_) {
      for (std::size_t at = 0; at < keys.size(); ++at) {
        if (at % wire::kMaxListItems == 0) all.push_back({{scope.first, scope.second}, {}});
        all.back().keys.emplace_back(keys[at]);
      }
    }
    return all;
  }

 private:
  std::map<std::pair<std::string, KeyKind>, std::vector<std::string>> lots_;
  std::size_t count_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace tiffin::cluster
