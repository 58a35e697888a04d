// Implements the PresenceCache's lookups in the node's object store.
#include <algorithm>

#include "client/object_store_reads.h"
#include "kv/presence_cache.h"

namespace tiffin::kv {

Status PresenceCache::find_in_object_store(const KeyBatch& batch, std::span<LookupResult> results) {
  std::vector<std::size_t> missing;
  std::vector<Digest> keys;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (shm::is_hit(results[i])) continue;
    missing.push_back(i);
    keys.push_back(batch.keys[i]);
  }
  TIFFIN_LET(sizes, client::find_in_object_store(call_, keys));
  for (std::size_t i = 0; i < missing.size(); ++i) {
    const ObjectId& id = batch.ids[missing[i]];
    if (sizes[i] != bytes_of(id.chain)) continue;
    results[missing[i]] = LookupResult::kObjectStore;
    in_object_store_.push_back({id, batch.split});
  }
  return {};
}

bool PresenceCache::is_in_reach(std::size_t group, std::uint64_t block) const {
  return groups_[group].split_of(block).blocks[block] != LookupResult::kObjectStore ||
         (block + 1) * hashes_.layout().groups()[group].block_tokens <= object_store_end_;
}

std::vector<ObjectId> PresenceCache::object_store_ids(Bounds bounds) const {
  std::vector<ObjectId> ids;
  for (const auto& [id, split] : in_object_store_) {
    const BlockRange needed = needed_blocks(hashes_.layout().groups()[id.chain.group], bounds);
    if (id.block >= needed.first && id.block < needed.end &&
        split == groups_[id.chain.group].found_in[id.block]) {
      ids.push_back(id);
    }
  }
  std::ranges::sort(ids);
  return ids;
}

std::vector<Digest> PresenceCache::object_store_keys(Bounds bounds) const {
  std::vector<ObjectId> ids = object_store_ids(bounds);
  std::ranges::stable_sort(ids, {}, [&](const ObjectId& id) {
    return id.block * std::uint64_t{hashes_.layout().groups()[id.chain.group].block_tokens};
  });
  return keys_of(hashes_, ids);
}

}  // namespace tiffin::kv
