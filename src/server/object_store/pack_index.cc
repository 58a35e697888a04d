#include "server/object_store/pack_index.h"

namespace tiffin::object_store {

std::vector<RecordLocation> PackIndex::find(const NamespaceEpoch& scope,
                                            std::span<const BlockKey> keys) const {
  const Fingerprinter fingerprint_of(scope);
  std::vector<RecordLocation> locations(keys.size());
  const std::scoped_lock lock(mutex_);
  if (!packs_by_epoch_.contains(scope)) return locations;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const std::uint64_t fingerprint = fingerprint_of(keys[i]);
    const Shard& shard = shards_[shard_of(fingerprint)];
    const auto found = shard.find(fingerprint);
    if (found == shard.end()) continue;
    const auto& [pack, number] = found->second;
    const Record& record = pack->records[number];
    const std::uint32_t offset = number > 0
                                     ? pack->records[number - 1].end
                                     : static_cast<std::uint32_t>(pack->listed.name.head_bytes());
    locations[i] = {pack->key, offset, record.end - offset, record.size,
                    !first_expiring_.empty() && *pack->key >= first_expiring_};
  }
  return locations;
}

void PackIndex::apply_listing(std::span<const ListedPack> packs, const std::string& after,
                              const std::string& last, Time listed_at) {
  const std::scoped_lock lock(mutex_);
  std::set<const Pack*> listed;
  for (const ListedPack& pack : packs) listed.insert(&add(pack));
  for (auto next = packs_.upper_bound(after);
       next != packs_.end() && (last.empty() || next->first <= last);) {
    const bool is_gone = !listed.contains(&next->second) && next->second.known_since < listed_at;
    next = is_gone ? erase(next) : std::next(next);
  }
  publish_usage();
}

void PackIndex::add_uploaded(const ListedPack& pack, const std::string& namespace_name,
                             std::span<const TableEntry> table) {
  const std::scoped_lock lock(mutex_);
  index_blocks(add(pack), table);
  packs_by_epoch_[pack.name.scope].namespace_name = namespace_name;
  publish_usage();
}

std::optional<ListedPack> PackIndex::begin_table_read() {
  const std::scoped_lock lock(mutex_);
  while (!unread_.empty()) {
    const std::string_view name = unread_.extract(unread_.begin()).value();
    const ListedPack& pack = packs_.at(name).listed;
    // Even a pack that is too old to index is read for its namespace, which an invalidation needs.
    if (records_ + pack.name.blocks > max_blocks_ && !indexed_.empty() &&
        name > *indexed_.rbegin() && packs_by_epoch_.at(pack.name.scope).namespace_name)
      continue;
    ++table_reads_;
    return pack;
  }
  publish_usage();
  return std::nullopt;
}

void PackIndex::end_table_read(const PackName& name,
                               std::optional<std::span<const TableEntry>> table,
                               std::optional<std::string> namespace_name) {
  const std::scoped_lock lock(mutex_);
  --table_reads_;
  if (const auto found = packs_.find(name.format()); found != packs_.end()) {
    if (namespace_name) packs_by_epoch_.at(name.scope).namespace_name = std::move(namespace_name);
    if (table) {
      index_blocks(found->second, *table);
    } else {
      unread_.insert(found->first);
    }
  }
  publish_usage();
}

void PackIndex::erase_pack(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = packs_.find(name); found != packs_.end()) erase(found);
  publish_usage();
}

void PackIndex::erase_block(const std::string& pack, std::uint64_t fingerprint) {
  const std::scoped_lock lock(mutex_);
  Shard& shard = shards_[shard_of(fingerprint)];
  const auto found = shard.find(fingerprint);
  if (found != shard.end() && *found->second.pack->key == pack) shard.erase(found);
}

std::vector<std::string> PackIndex::erase_invalidated(const HasEnded& has_ended, Time known_at) {
  std::vector<std::string> names;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [scope, packs] : packs_by_epoch_) {
      if (!has_ended(scope, packs.namespace_name)) continue;
      for (const std::string_view name : packs.names) {
        if (packs_.at(name).known_since < known_at) names.emplace_back(name);
      }
    }
  }
  // One at a time, so that lookups need not wait for all of a large namespace.
  for (const std::string& name : names) erase_pack(name);
  return names;
}

std::optional<std::string> PackIndex::enforce_limit(std::uint64_t limit) {
  std::unique_lock lock(mutex_);
  if (std::exchange(limit_, limit) != limit) {
    charged_bytes_ = 0;
    for (const auto& [name, pack] : packs_) charged_bytes_ += charge_of(pack);
  }
  bool has_erased = false;
  for (; charged_bytes_ > limit_; has_erased = true) {
    erase(std::prev(packs_.end()));
    lock.unlock();
    lock.lock();
  }
  first_expiring_.clear();
  std::uint64_t newer_bytes = charged_bytes_;
  for (auto next = packs_.rbegin(); newer_bytes > limit_ / 8 * 7; ++next) {
    first_expiring_ = next->first;
    newer_bytes -= charge_of(next->second);
  }
  publish_usage();
  if (!has_erased) return std::nullopt;
  return packs_.empty() ? std::string() : std::string(packs_.rbegin()->first);
}

PackIndex::Usage PackIndex::usage() const {
  const std::scoped_lock lock(usage_mutex_);
  return usage_;
}

PackIndex::Pack& PackIndex::add(const ListedPack& listed) {
  auto key = std::make_shared<const std::string>(listed.name.format());
  const std::string_view name = *key;
  const auto [pack, is_new] = packs_.try_emplace(name, Pack{key, listed, Clock::now(), {}});
  if (is_new) {
    packs_by_epoch_[listed.name.scope].names.insert(name);
    unread_.insert(name);
    bytes_ += listed.bytes;
    charged_bytes_ += charge_of(pack->second);
  }
  return pack->second;
}

void PackIndex::index_blocks(Pack& pack, std::span<const TableEntry> table) {
  unread_.erase(*pack.key);
  if (table.empty() || !indexed_.insert(*pack.key).second) return;
  const Fingerprinter fingerprint_of(pack.listed.name.scope);
  auto end = static_cast<std::uint32_t>(pack.listed.name.head_bytes());
  pack.records.reserve(table.size());
  for (const TableEntry& entry : table) {
    const std::uint64_t fingerprint = fingerprint_of(entry.key);
    const Position position{&pack, static_cast<std::uint32_t>(pack.records.size())};
    pack.records.push_back({fingerprint, end += entry.record_bytes, entry.size});
    Position& known =
        shards_[shard_of(fingerprint)].try_emplace(fingerprint, position).first->second;
    if (*pack.key < *known.pack->key) known = position;
  }
  records_ += table.size();
  while (records_ > max_blocks_) unindex_blocks(packs_.at(*indexed_.rbegin()));
}

void PackIndex::unindex_blocks(Pack& pack) {
  for (const Record& record : pack.records) {
    Shard& shard = shards_[shard_of(record.fingerprint)];
    const auto found = shard.find(record.fingerprint);
    if (found != shard.end() && found->second.pack == &pack) shard.erase(found);
  }
  records_ -= std::exchange(pack.records, {}).size();
  indexed_.erase(*pack.key);
}

PackIndex::Packs::iterator PackIndex::erase(Packs::iterator pack) {
  unindex_blocks(pack->second);
  unread_.erase(pack->first);
  const auto epoch = packs_by_epoch_.find(pack->second.listed.name.scope);
  epoch->second.names.erase(pack->first);
  if (epoch->second.names.empty()) packs_by_epoch_.erase(epoch);
  bytes_ -= pack->second.listed.bytes;
  charged_bytes_ -= charge_of(pack->second);
  return packs_.erase(pack);
}

void PackIndex::publish_usage() {
  const std::scoped_lock lock(usage_mutex_);
  usage_ = {packs_.size(), unread_.size() + table_reads_, records_, bytes_,
            !first_expiring_.empty()};
}

}  // namespace tiffin::object_store
