// This node's index of the bucket: the packs that it knows of, and the blocks in them. It may be
// out of date, so it only says where to look. Thread-safe.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "server/object_store/pack_format.h"
#include "tiffin/types.h"
#include "util/clock.h"

namespace tiffin::object_store {

struct ListedPack {
  PackName name;
  std::uint64_t bytes = 0;
};

struct RecordLocation {
  std::shared_ptr<const std::string> pack;  // Its name. Null for a miss.
  std::uint32_t offset = 0;
  std::uint32_t record_bytes = 0;
  std::uint32_t size = 0;
  bool is_expiring = false;  // The pack is among the next that the size limit deletes.
};

class PackIndex {
 public:
  // The private memory for each block, at most.
  static constexpr std::uint64_t kBytesPerBlock = 96;
  // A small pack counts as this fraction of the size limit, which bounds the number of packs.
  static constexpr std::uint64_t kMaxPacks = std::uint64_t{1} << 21U;

  // Beyond `max_blocks`, the oldest packs' blocks are not indexed.
  explicit PackIndex(std::uint64_t max_blocks) : max_blocks_(max_blocks) {}

  // Of several copies of a block, this returns the newest.
  std::vector<RecordLocation> find(const NamespaceEpoch& scope,
                                   std::span<const BlockKey> keys) const;

  // `packs` are all that had names after `after` and up to `last` at `listed_at`, or later. Adds
  // them, and erases the others that were known by then. An empty `last` stands for the end.
  void apply_listing(std::span<const ListedPack> packs, const std::string& after,
                     const std::string& last, Time listed_at);
  void add_uploaded(const ListedPack& pack, const std::string& namespace_name,
                    std::span<const TableEntry> table);
  // Returns the newest pack whose table is unread. Each call of it needs a call of
  // end_table_read().
  std::optional<ListedPack> begin_table_read();
  // Without a table, the pack is offered again. A corrupt pack has an empty one.
  void end_table_read(const PackName& name, std::optional<std::span<const TableEntry>> table,
                      std::optional<std::string> namespace_name = {});
  void erase_pack(const std::string& name);
  void erase_block(const std::string& pack, std::uint64_t fingerprint);

  // The namespace's name is known once a pack of the epoch has been read.
  using HasEnded =
      std::function<bool(const NamespaceEpoch&, const std::optional<std::string>& name)>;
  // Erases the packs that were known at `known_at` and whose epoch has ended. Returns their names.
  std::vector<std::string> erase_invalidated(const HasEnded& has_ended, Time known_at);
  // Erases the oldest packs until the rest fit. If there were any, returns the name after which all
  // packs are over the limit.
  std::optional<std::string> enforce_limit(std::uint64_t limit);

  struct Usage {
    std::uint64_t packs = 0;
    std::uint64_t unread_packs = 0;
    std::uint64_t blocks = 0;
    std::uint64_t bytes = 0;
    bool is_full = false;
  };
  // Takes no lock that is held for long, so the event loop may call it.
  Usage usage() const;

 private:
  struct Record {
    std::uint64_t fingerprint;
    std::uint32_t end;  // The offset of the next record.
    std::uint32_t size;
  };
  struct Pack {
    std::shared_ptr<const std::string> key;
    ListedPack listed;
    Time known_since;
    std::vector<Record> records;
  };
  struct Position {
    const Pack* pack;
    std::uint32_t record;
  };
  struct EpochPacks {
    std::optional<std::string> namespace_name;
    std::set<std::string_view> names;
  };
  using Packs = std::map<std::string_view, Pack>;  // Newest first. The keys point into the packs.
  // Sharded, so that growing the table never takes long.
  using Shard = std::unordered_map<std::uint64_t, Position>;
  static constexpr std::size_t kShards = 4096;
  static std::size_t shard_of(std::uint64_t fingerprint) { return (fingerprint >> 32U) % kShards; }

  Pack& add(const ListedPack& listed);
  void index_blocks(Pack& pack, std::span<const TableEntry> table);
  void unindex_blocks(Pack& pack);
  Packs::iterator erase(Packs::iterator pack);
  std::uint64_t charge_of(const Pack& pack) const {
    return std::max(pack.listed.bytes, limit_ / kMaxPacks);
  }
  void publish_usage();

  const std::uint64_t max_blocks_;
  mutable std::mutex mutex_;  // Guards all but `usage_`.
  Packs packs_;
  std::map<NamespaceEpoch, EpochPacks> packs_by_epoch_;
  std::set<std::string_view> unread_;
  std::set<std::string_view> indexed_;
  std::vector<Shard> shards_ = std::vector<Shard>(kShards);
  std::uint64_t table_reads_ = 0;
  std::uint64_t records_ = 0;
  std::uint64_t bytes_ = 0;
  std::uint64_t limit_ = 0;
  std::uint64_t charged_bytes_ = 0;
  std::string first_expiring_;  // Empty if no pack is.
  mutable std::mutex usage_mutex_;
  Usage usage_;
};

}  // namespace tiffin::object_store
